// Fluid's recurrent layers, whose input is already projected. Each becomes ONNX's own operator if
// the cell fits that, and else a loop over its equations.
#include <algorithm>

#include "onnx/export/cells.h"
#include "onnx/export/families.h"
#include "onnx/export/ragged.h"
#include "onnx/export/stepping.h"

namespace lodflow::onnx::exporting {
namespace {

// x · weight + bias
struct Projection {
  Wire x;
  Wire weight;
  Wire bias;
};

// ONNX's layers project their input themselves. They take over the product that gave this input, or
// if there is none, multiply by the identity.
Projection ProjectionOf(Emitter& g, const Value& input, int64_t columns) {
  const auto constant_operand = [&](const Node* node) {
    return node != nullptr ? g.FindConstant(node->inputs[1]) : nullptr;
  };
  Projection projection = {input.name};
  const Node* sum = g.Producer(input, "Add");
  if (const Tensor* bias = constant_operand(sum);
      bias != nullptr && bias->numel() == columns && bias->dims().back() == columns) {
    projection = {sum->inputs[0], "", sum->inputs[1]};
  }
  const Node* product = g.Producer(projection.x, "MatMul");
  if (const Tensor* weight = constant_operand(product);
      weight != nullptr && weight->dims().rank() == 2 && weight->dims()[1] == columns) {
    projection = {product->inputs[0], product->inputs[1], projection.bias};
  } else {
    projection = {input.name, g("EyeLike", {g("ConstantOfShape", {g.List({columns, columns})})})};
  }
  projection.bias = projection.bias.empty() ? g("ConstantOfShape", {g.List({columns})})
                                            : g.Reshape(projection.bias, {columns});
  return projection;
}

int64_t WidthOf(Call& op, int64_t gates) {
  const int64_t columns = op.In("Weight").dims[1];
  LODFLOW_CHECK(columns != kUnknown, "with weights of any width");
  return columns / gates;
}

// Nothing if ONNX Runtime's layers lack the type or one of the activations.
std::optional<Attributes> ActivationAttributes(DataType dtype, Names activations) {
  if (dtype != DataType::kFloat32 || std::ranges::count(activations, "identity") > 0)
    return std::nullopt;
  for (std::string& activation : activations) activation = ActivationName(activation);
  return Attributes{{"activations", activations}};
}

// Runs `next`, which maps a step's input and the states to the new states, and returns them all.
Names Recur(Emitter& g, Call& op, const std::vector<std::pair<std::string_view, int64_t>>& firsts,
            const std::function<Names(const Wire& x, const Names& states)>& next) {
  const Value& input = op.Ragged("Input");
  const Wire& lengths = input.sequences.lengths;
  const bool reverse = op.Flag("is_reverse");
  const auto oriented = [&](const Wire& x) { return reverse ? Reversed(g, x, lengths) : x; };
  std::vector<Emitter::State> states;
  for (const auto& [slot, width] : firsts) {
    const Wire shape = g.Concat({g.Size(lengths, 0), g.List({width})}, 0);
    states.push_back({op.Has(slot) ? g.Gather(op.In(slot), Ranking(g, lengths))
                                   : g("Expand", {g.Number(input.dtype, 0), shape}),
                      input.dtype});
  }
  Names outputs = StepThrough(g, lengths, {oriented(input.name)}, states, [&](const Step& step) {
    const Names now = next(step.inputs[0], step.states);
    Names results = now;
    results.insert(results.end(), now.begin(), now.end());
    return results;
  });
  for (Wire& output : outputs) output = oriented(output);
  return outputs;
}

struct FluidLstm {
  FluidLstm(Emitter& g, Call& op)
      : d(WidthOf(op, 4)),
        gate(op.Text("gate_activation")),
        candidate(op.Text("candidate_activation")),
        cell(op.Text("cell_activation")) {
    const Wire all = g.Reshape(op.In("Bias"), {-1});
    bias = g.Slice(all, 0, 0, 4 * d);
    if (op.Flag("use_peepholes")) peepholes = g.Slice(all, 0, 4 * d, 7 * d);
  }

  // The new h and c. `limit` clips c.
  Names Next(Emitter& g, WireView sums, const Wire& old,
             const std::function<Wire(const Wire&)>& limit) const {
    const Names parts =
        g.Add("Split", {g("Add", {sums, bias})}, {{"axis", 1}, {"num_outputs", 4}}, 4);
    const auto gated = [&](int k, const Wire& c) {
      if (peepholes.empty()) return Activated(g, gate, parts[k]);
      const Wire seen = g("Mul", {g.Slice(peepholes, 0, (k - 1) * d, k * d), c});
      return Activated(g, gate, g("Add", {parts[k], seen}));
    };
    const Wire taken = g("Mul", {gated(1, old), Activated(g, candidate, parts[0])});
    const Wire c = limit(g("Add", {g("Mul", {gated(2, old), old}), taken}));
    return {g("Mul", {gated(3, c), Activated(g, cell, c)}), c};
  }

  int64_t d;
  std::string gate, candidate, cell;
  Wire bias, peepholes;
};

void Lstm(Emitter& g, Call& op) {
  const Value &input = op.Ragged("Input"), &weight = op.In("Weight");
  const FluidLstm lstm(g, op);
  const auto attributes = ActivationAttributes(input.dtype, {lstm.gate, lstm.candidate, lstm.cell});
  // ONNX's LSTM gives the cell state only for the last step.
  if (attributes && !op.Wants("Cell")) {
    const Projection in = ProjectionOf(g, input, 4 * lstm.d);
    const Cell cell = {"LSTM",
                       lstm.d,
                       {1, 3, 2, 0},
                       op.Flag("is_reverse"),
                       *attributes,
                       g.Transpose(in.weight, {1, 0}),
                       g.Transpose(weight, {1, 0}),
                       in.bias,
                       lstm.bias,
                       lstm.peepholes,
                       {op.IfAny("H0"), op.IfAny("C0")}};
    return op.Set("Hidden", RunCell(g, cell, in.x, input.sequences.lengths, input.dtype).output);
  }
  const Names states =
      Recur(g, op, {{"H0", lstm.d}, {"C0", lstm.d}}, [&](const Wire& x, const Names& old) {
        const Wire sums = g("Add", {x, g("MatMul", {old[0], weight})});
        return lstm.Next(g, sums, old[1], [](const Wire& c) { return c; });
      });
  op.Set("Hidden", states[0]);
  op.Set("Cell", states[1]);
}

void ProjectedLstm(Emitter& g, Call& op) {
  const Value &weight = op.In("Weight"), &projection = op.In("ProjWeight");
  const FluidLstm lstm(g, op);
  const std::string activation = op.Text("proj_activation") == "identity" ? "identity" : lstm.cell;
  const auto clipped = [&](const Wire& x, std::string_view name) {
    const double limit = op.Real(name);
    if (limit <= 0) return x;
    return g("Clip", {x, g.Number(weight.dtype, -limit), g.Number(weight.dtype, limit)});
  };
  LODFLOW_CHECK(weight.dims[0] != kUnknown, "with weights of any width");
  const Names states =
      Recur(g, op, {{"H0", weight.dims[0]}, {"C0", lstm.d}}, [&](const Wire& x, const Names& old) {
        const Wire sums = g("Add", {x, g("MatMul", {old[0], weight})});
        Names now =
            lstm.Next(g, sums, old[1], [&](const Wire& c) { return clipped(c, "cell_clip"); });
        now[0] = clipped(Activated(g, activation, g("MatMul", {now[0], projection})), "proj_clip");
        return now;
      });
  op.Set("Projection", states[0]);
  op.Set("Cell", states[1]);
}

void Gru(Emitter& g, Call& op) {
  const Value& input = op.Ragged("Input");
  const int64_t d = WidthOf(op, 3);
  const std::string gate = op.Text("gate_activation"), candidate = op.Text("activation");
  const bool update_keeps = op.Flag("origin_mode");
  const Wire blocks = g.Reshape(op.In("Weight"), {3 * d, d});
  const Wire gate_weight = g.Reshape(g.Slice(blocks, 0, 0, 2 * d), {d, 2 * d});
  const Wire candidate_weight = g.Slice(blocks, 0, 2 * d, 3 * d);
  const Wire bias = op.Has("Bias") ? g.Reshape(op.In("Bias"), {3 * d})
                                   : g("Expand", {g.Number(input.dtype, 0), g.List({3 * d})});

  const auto attributes = ActivationAttributes(input.dtype, {gate, candidate});
  if (attributes && (update_keeps || gate == "sigmoid")) {
    // ONNX's update gate is the share that is kept, and 1 - sigmoid(a) = sigmoid(-a).
    std::vector<float> signs(3 * d, 1);
    if (!update_keeps) std::fill_n(signs.begin(), d, -1);
    const Wire flips = g.Constant(LoDTensor::FromValues(signs, {3 * d}), "signs");
    const auto flipped = [&](WireView x) { return g("Mul", {x, flips}); };
    const Projection in = ProjectionOf(g, input, 3 * d);
    const Wire weight = g.Concat({gate_weight, candidate_weight}, 1);
    const Cell cell = {"GRU",
                       d,
                       {0, 1, 2},
                       op.Flag("is_reverse"),
                       *attributes,
                       g.Transpose(flipped(in.weight), {1, 0}),
                       g.Transpose(flipped(weight), {1, 0}),
                       flipped(in.bias),
                       flipped(bias),
                       "",
                       {op.IfAny("H0")}};
    return op.Set("Hidden", RunCell(g, cell, in.x, input.sequences.lengths, input.dtype).output);
  }
  const auto next = [&](const Wire& x, const Names& old) -> Names {
    const Wire &h = old[0], terms = g("Add", {x, bias});
    const Wire gates =
        Activated(g, gate, g("Add", {g.Slice(terms, 1, 0, 2 * d), g("MatMul", {h, gate_weight})}));
    const Wire update = g.Slice(gates, 1, 0, d), reset = g.Slice(gates, 1, d, 2 * d);
    const Wire seen = g("MatMul", {g("Mul", {reset, h}), candidate_weight});
    const Wire c = Activated(g, candidate, g("Add", {g.Slice(terms, 1, 2 * d, 3 * d), seen}));
    const Wire &from = update_keeps ? c : h, &to = update_keeps ? h : c;
    return {g("Add", {from, g("Mul", {update, g("Sub", {to, from})})})};
  };
  op.Set("Hidden", Recur(g, op, {{"H0", d}}, next)[0]);
}

constexpr Translation kFluidLayers[] = {
    {"gru", Gru},
    {"lstm", Lstm},
    {"lstmp", ProjectedLstm},
};

}  // namespace

Translations FluidLayers() { return kFluidLayers; }

}  // namespace lodflow::onnx::exporting
