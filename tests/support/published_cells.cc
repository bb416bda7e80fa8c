#include "tests/support/published_cells.h"

#include <array>

namespace lodflow::test {
namespace {

// What a cell is written with: its input x, and its number of units d.
struct Step {
  Term State() const { return loop.State(d, start); }
  Term Vector() const { return loop.Weight({d}); }
  // x W + h U + b, for so many gates.
  Term Gates(const Term& h, int count) const { return Gates(x, h, count); }
  Term Gates(const Term& input, const Term& h, int count) const {
    return Product(input, count * d) + Product(h, count * d) + loop.Weight({count * d});
  }
  // Sets a state, which is also an output.
  void Emit(const Term& state, const Term& next) const {
    loop.Update(state, next);
    loop.Output(next);
  }

  LoopWriter& loop;
  LoopWriter::Start start;
  Term x;
  int64_t d;
};

template <int kParts>
std::array<Term, kParts> Split(const Term& x) {
  std::array<Term, kParts> parts;
  std::ranges::copy(x.loop->Call(std::vector<int64_t>(kParts, x.width / kParts),
                                 Format("split({}, axis=1, num={})", x, kParts)),
                    parts.begin());
  return parts;
}

Term Affine(const Term& x, int64_t width) { return Product(x, width) + x.loop->Weight({1, width}); }

Term Norm(const Term& x) {
  const Term gain = x.loop->Weight({x.width});
  return Apply("layer_norm", x, Format("{}, {}", gain, x.loop->Weight({x.width})));
}

Term CrossUnitOp(const Term& gate, const Term& open, const Term& shut) {
  return gate * open + Scaled(gate, -1, 1) * shut;
}

// Adds the cell state of an LSTM, and returns its output.
Term Memory(const Step& s, const Term& gates, Term (*squash)(const Term&) = Tanh) {
  const Term c = s.State();
  const auto [i, f, g, o] = Split<4>(gates);
  const Term next = Sigmoid(f) * c + Sigmoid(i) * Tanh(g);
  s.loop.Update(c, next);
  s.loop.FinalOutput(next);
  return Sigmoid(o) * squash(next);
}

void Lstm(const Step& s) {
  const Term h = s.State();
  s.Emit(h, Memory(s, s.Gates(h, 4)));
}

void LstmOverConcat(const Step& s) {
  const Term h = s.State();
  s.Emit(h, Memory(s, Affine(Concat(s.x, h), 4 * s.d)));
}

void LstmWithOneNorm(const Step& s) {
  const Term h = s.State();
  s.Emit(h, Memory(s, Norm(Product(s.x, 4 * s.d) + Product(h, 4 * s.d))));
}

void LstmWithThreeNorms(const Step& s) {
  const Term h = s.State();
  const Term gates = Norm(Product(s.x, 4 * s.d)) + Norm(Product(h, 4 * s.d));
  s.Emit(h, Memory(s, gates, [](const Term& c) { return Tanh(Norm(c)); }));
}

void MultiplicativeLstm(const Step& s) {
  const Term h = s.State();
  s.Emit(h, Memory(s, s.Gates(Product(s.x, s.d) * Product(h, s.d), 4)));
}

void ProjectedLstm(const Step& s) {
  const Term r = s.loop.State(s.d / 2 + 1, s.start);
  s.Emit(r, Product(Memory(s, s.Gates(r, 4)), r.width));
}

// The input and the state gate each other, for three rounds.
void MogrifierLstm(const Step& s) {
  const auto gated = [](const Term& value, const Term& by) {
    return Scaled(Sigmoid(Product(by, value.width)), 2) * value;
  };
  const Term h = s.State();
  const Term x1 = gated(s.x, h);
  const Term h2 = gated(h, x1);
  s.Emit(h, Memory(s, s.Gates(gated(x1, h2), h2, 4)));
}

// With dropout on the input, the recurrent connection and the output.
void LstmWithDropout(const Step& s) {
  const auto dropped = [](const Term& x) {
    return Apply("dropout", x, "dropout_prob=0.25, dropout_implementation=upscale_in_train");
  };
  const Term h = s.State();
  const Term input = dropped(s.x);
  const Term next = Memory(s, s.Gates(input, dropped(h), 4));
  s.loop.Update(h, next);
  s.loop.Output(dropped(next));
}

void CoupledGateLstm(const Step& s) {
  const Term h = s.State(), c = s.State();
  const auto [f, g, o] = Split<3>(s.Gates(h, 3));
  const Term next_c = CrossUnitOp(Sigmoid(f), c, Tanh(g));
  s.loop.Update(c, next_c);
  s.Emit(h, Sigmoid(o) * Tanh(next_c));
}

void PeepholeLstm(const Step& s) {
  const Term h = s.State(), c = s.State();
  const auto [i, f, g, o] = Split<4>(s.Gates(h, 4));
  const Term next_c = Sigmoid(f + c * s.Vector()) * c + Sigmoid(i + c * s.Vector()) * Tanh(g);
  s.Emit(c, next_c);
  s.Emit(h, Sigmoid(o + next_c * s.Vector()) * Tanh(next_c));
}

// Exponential gates, with a normaliser n and a stabiliser m. The normaliser may start below 0 here.
void ScalarLstm(const Step& s) {
  const Term h = s.State(), c = s.State(), n = s.State(), m = s.State();
  const auto [i, f, z, o] = Split<4>(s.Gates(h, 4));
  const Term kept = Apply("logsigmoid", f) + m;
  const Term next_m = Combine("max", kept, i);
  const Term input = Apply("exp", i - next_m);
  const Term forget = Apply("exp", kept - next_m);
  const Term next_c = forget * c + input * Tanh(z);
  const Term next_n = forget * n + input;
  s.loop.Update(m, next_m);
  s.loop.Update(c, next_c);
  s.loop.Update(n, next_n);
  const Term least = Apply("fill_any_like", n, "value=0.5");
  s.Emit(h, Sigmoid(o) * next_c / Combine("max", Apply("abs", next_n), least));
}

void LstmUnit(const Step& s) {
  const Term h = s.State(), c = s.State();
  const std::vector<Term> next =
      s.loop.Call({s.d, s.d}, Format("lstm_unit({}, {}, forget_bias=1)", s.Gates(h, 4), c));
  s.loop.Update(c, next[0]);
  s.Emit(h, next[1]);
}

void GruUnit(const Step& s) {
  const Term h = s.State();
  const Term input = Product(s.x, 3 * s.d);
  const Term weight = Matrix(s.loop, s.d, 3 * s.d);
  const Term bias = s.loop.Weight({1, 3 * s.d});
  s.Emit(h, s.loop.Call(s.d, Format("gru_unit({}, {}, {}, {})", input, h, weight, bias)));
}

// The reset gate comes before the candidate's product.
void FluidGru(const Step& s) {
  const Term h = s.State();
  const auto [u, r] = Split<2>(Sigmoid(s.Gates(h, 2)));
  s.Emit(h, CrossUnitOp(u, Tanh(s.Gates(r * h, 1)), h));
}

// It comes after.
void PytorchGru(const Step& s) {
  const Term h = s.State();
  const auto [xr, xz, xn] = Split<3>(Affine(s.x, 3 * s.d));
  const auto [hr, hz, hn] = Split<3>(Affine(h, 3 * s.d));
  s.Emit(h, CrossUnitOp(Sigmoid(xz + hz), h, Tanh(xn + Sigmoid(xr + hr) * hn)));
}

void MinimalGatedUnit(const Step& s) {
  const Term h = s.State();
  const Term f = Sigmoid(s.Gates(h, 1));
  s.Emit(h, CrossUnitOp(f, Tanh(s.Gates(f * h, 1)), h));
}

template <int kDepth>
void RecurrentHighway(const Step& s) {
  const Term h = s.State();
  Term y = h;
  for (int layer = 0; layer < kDepth; ++layer) {
    const auto [candidate, carry] = Split<2>(layer == 0 ? s.Gates(y, 2) : Affine(y, 2 * s.d));
    y = CrossUnitOp(Sigmoid(carry), y, Tanh(candidate));
  }
  s.Emit(h, y);
}

void IndRnn(const Step& s) {
  const Term h = s.State();
  s.Emit(h, Apply("relu", Affine(s.x, s.d) + s.Vector() * h));
}

void SimpleRecurrentUnit(const Step& s) {
  const Term c = s.State();
  const auto [candidate, f, r, skip] = Split<4>(Affine(s.x, 4 * s.d));
  const Term next = CrossUnitOp(Sigmoid(f + c * s.Vector()), c, candidate);
  s.loop.Update(c, next);
  s.loop.Output(CrossUnitOp(Sigmoid(r + c * s.Vector()), next, skip));
}

// The gate and the candidate share their products, and two learned numbers weigh them.
void FastGrnn(const Step& s) {
  const Term h = s.State();
  const Term shared = Product(s.x, s.d) + Product(h, s.d);
  const Term z = Sigmoid(shared + s.Vector());
  const Term zeta = Sigmoid(s.loop.Weight({1}));
  const Term nu = Sigmoid(s.loop.Weight({1}));
  s.Emit(h, (Scaled(z, -1, 1) * zeta + nu) * Tanh(shared + s.Vector()) + z * h);
}

void LongExpressiveMemory(const Step& s) {
  const Term y = s.State(), z = s.State();
  const auto [dt_z, dt_y, candidate] = Split<3>(s.Gates(y, 3));
  const Term next_z = CrossUnitOp(Scaled(Sigmoid(dt_z), 0.9), Tanh(candidate), z);
  s.loop.Update(z, next_z);
  s.Emit(y, CrossUnitOp(Scaled(Sigmoid(dt_y), 0.9), Tanh(s.Gates(next_z, 1)), y));
}

// h + ε tanh(h (W - Wᵀ - γ I) + x V + b)
void AntisymmetricRnn(const Step& s) {
  const Term h = s.State();
  const Term w = Matrix(s.loop, s.d, s.d);
  const Term skew = w - Apply("transpose2", w, "axis=[1 0]");
  const Term mixed = Apply("matmul", h, skew.name) - Scaled(h, 0.1);
  s.Emit(h, h + Scaled(Tanh(mixed + Affine(s.x, s.d)), 0.5));
}

// The state is a belief over d classes, as in the forward pass of a hidden Markov model.
void SoftmaxFilter(const Step& s) {
  const Term belief = s.State();
  const Term scores = Scaled(s.Gates(belief, 1), 3);
  s.Emit(belief, Apply("softmax", scores));
  s.loop.Output(Apply("log_softmax", scores));
}

const std::map<std::string, void (*)(const Step&)>& Cells() {
  static const std::map<std::string, void (*)(const Step&)> cells = {
      {"lstm", Lstm},
      {"lstm_over_concat", LstmOverConcat},
      {"lstm_with_one_norm", LstmWithOneNorm},
      {"lstm_with_three_norms", LstmWithThreeNorms},
      {"lstm_with_dropout", LstmWithDropout},
      {"multiplicative_lstm", MultiplicativeLstm},
      {"projected_lstm", ProjectedLstm},
      {"mogrifier_lstm", MogrifierLstm},
      {"coupled_gate_lstm", CoupledGateLstm},
      {"peephole_lstm", PeepholeLstm},
      {"slstm", ScalarLstm},
      {"lstm_unit", LstmUnit},
      {"gru_unit", GruUnit},
      {"fluid_gru", FluidGru},
      {"pytorch_gru", PytorchGru},
      {"mgu", MinimalGatedUnit},
      {"highway_of_depth_2", RecurrentHighway<2>},
      {"highway_of_depth_3", RecurrentHighway<3>},
      {"indrnn", IndRnn},
      {"sru", SimpleRecurrentUnit},
      {"fastgrnn", FastGrnn},
      {"lem", LongExpressiveMemory},
      {"antisymmetric_rnn", AntisymmetricRnn},
      {"softmax_filter", SoftmaxFilter},
  };
  return cells;
}

}  // namespace

Names PublishedCells() {
  Names names;
  for (const auto& [name, cell] : Cells()) names.push_back(name);
  return names;
}

LoopProgram PublishedCell(const std::string& name, int64_t width, const LoopForm& form,
                          LoopWriter::Start start, const std::vector<Lengths>& batches) {
  LoopWriter loop(form);
  Cells().at(name)({loop, start, loop.Input(width * 3 / 4), width});
  return loop.Finish(batches);
}

}  // namespace lodflow::test
