#include "benchmarks/cells.h"

#include <array>

#include "api/dynamic_rnn.h"

namespace lodflow::bench {
namespace {

using Sizes = std::vector<int64_t>;

struct Maths {
  Var Product(const Var& x, const Var& w) const { return b.Op("mul", {{"X", x}, {"Y", w}}); }
  Var Plus(const Var& x, const Var& y) const { return Binary("elementwise_add", x, y); }
  Var Minus(const Var& x, const Var& y) const { return Binary("elementwise_sub", x, y); }
  Var Times(const Var& x, const Var& y) const { return Binary("elementwise_mul", x, y); }
  Var Sigmoid(const Var& x) const { return b.Op("sigmoid", {{"X", x}}); }
  Var Tanh(const Var& x) const { return b.Op("tanh", {{"X", x}}); }

  Var Binary(const std::string& type, const Var& x, const Var& y) const {
    return b.Op(type, {{"X", x}, {"Y", y}});
  }
  Var Reshaped(const Var& x, const Sizes& shape) const {
    return b.Op("reshape2", {{"X", x}}, {{"shape", shape}});
  }
  template <size_t kParts>
  std::array<Var, kParts> Split(const Var& x, const OpDesc::Attributes& attrs) const {
    std::array<Var, kParts> parts;
    for (Var& part : parts) part = b.Local("part");
    b.Write("split", {{"X", x}}, {{"Out", Names(parts.begin(), parts.end())}}, attrs);
    return parts;
  }

  Builder& b;
};

// `gates` gives the inputs of the candidate and of the input, forget and output gates.
Var Lstm(Builder& b, const LayerInputs& in,
         const std::function<std::array<Var, 4>(const Var& products)>& gates) {
  const Maths m = {b};
  return DynamicRnn(b, {in.x}, [&](RnnStep& step) {
    const Var h = step.Memory({in.width}, 0.0, in.real);
    const Var c = step.Memory({in.width}, 0.0, in.real);
    const Var projected = m.Product(step.Input(0), in.input_weights);
    const auto [g, i, f, o] = gates(m.Plus(projected, m.Product(h, in.state_weights)));
    const Var kept = m.Times(m.Sigmoid(f), c);
    const Var next_c = m.Plus(kept, m.Times(m.Sigmoid(i), m.Tanh(g)));
    const Var next_h = m.Times(m.Sigmoid(o), m.Tanh(next_c));
    step.Update(c, next_c);
    step.Update(h, next_h);
    step.Output(next_h);
  })[0];
}

}  // namespace

Var PrimitiveLstm(Builder& b, const LayerInputs& in) {
  const Maths m = {b};
  return Lstm(b, in, [&](const Var& products) {
    return m.Split<4>(m.Plus(products, in.bias), {{"axis", 1}, {"num", 4}});
  });
}

Var NormalisedLstm(Builder& b, const LayerInputs& in, const Var& gain) {
  return Lstm(b, in, [&](const Var& products) {
    const Var gates = b.Op("layer_norm", {{"X", products}, {"Scale", gain}, {"Bias", in.bias}});
    const auto [i, f, g, o] = Maths{b}.Split<4>(gates, {{"axis", 1}, {"num", 4}});
    return std::array{g, i, f, o};
  });
}

Var PrimitiveGru(Builder& b, const LayerInputs& in) {
  const Maths m = {b};
  const int64_t d = in.width;
  const Sizes sections = {2 * d, d};
  // The memory of a gru's weight holds one matrix after the other.
  const auto matrices =
      m.Split<2>(m.Reshaped(in.state_weights, {3 * d, d}), {{"axis", 0}, {"sections", sections}});
  const Var gate_weights = m.Reshaped(matrices[0], {d, 2 * d});
  return DynamicRnn(b, {in.x}, [&](RnnStep& step) {
    const Var h = step.Memory({d}, 0.0, in.real);
    const Var projected = m.Plus(m.Product(step.Input(0), in.input_weights), in.bias);
    const auto [x_gates, x_candidate] =
        m.Split<2>(projected, {{"axis", 1}, {"sections", sections}});
    const Var gates = m.Sigmoid(m.Plus(x_gates, m.Product(h, gate_weights)));
    const auto [update, reset] = m.Split<2>(gates, {{"axis", 1}, {"num", 2}});
    const Var candidate = m.Tanh(m.Plus(x_candidate, m.Product(m.Times(reset, h), matrices[1])));
    const Var next = m.Plus(h, m.Times(update, m.Minus(candidate, h)));
    step.Update(h, next);
    step.Output(next);
  })[0];
}

Var MinimalGru(Builder& b, const Var& x, int64_t width, DataType real) {
  const Maths m = {b};
  return DynamicRnn(b, {x}, [&](RnnStep& step) {
    const Var h = step.Memory({width}, 0.0, real);
    const auto [logit, value] = m.Split<2>(step.Input(0), {{"axis", 1}, {"num", 2}});
    const Var keep = m.Sigmoid(logit);
    const Var admit = b.Op("scale", {{"X", keep}}, {{"scale", -1.0}, {"bias", 1.0}});
    const Var next = m.Plus(m.Times(keep, h), m.Times(admit, value));
    step.Update(h, next);
    step.Output(next);
  })[0];
}

Var SelectiveScan(Builder& b, const SelectiveInputs& in) {
  const Maths m = {b};
  const auto column = [&](const Var& x) { return m.Reshaped(x, {0, in.dims[0], 1}); };
  const auto row = [&](const Var& x) { return m.Reshaped(x, {0, 1, in.dims[1]}); };
  return DynamicRnn(b, {in.u, in.delta, in.b, in.c}, [&](RnnStep& step) {
    const Var h = step.Memory(in.dims, 0.0, in.real);
    const Var delta = b.Op("softplus", {{"X", step.Input(1)}});
    const Var decay = b.Op("exp", {{"X", m.Times(column(delta), in.a)}});
    const Var drive = m.Times(column(m.Times(delta, step.Input(0))), row(step.Input(2)));
    const Var next = m.Plus(m.Times(decay, h), drive);
    step.Update(h, next);
    step.Output(
        b.Op("reduce_sum", {{"X", m.Times(next, row(step.Input(3)))}}, {{"dim", Sizes{2}}}));
  })[0];
}

}  // namespace lodflow::bench
