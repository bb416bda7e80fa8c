#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/cells/row_graph.h"
#include "compiler/loops/row_wise.h"
#include "framework/built_in.h"
#include "operators/tensor/fill.h"

namespace lodflow::cells {
namespace {

class Tracer {
 public:
  explicit Tracer(ScanEditor& editor) : e_(editor) {}

  RowGraph Trace() {
    const Scan& scan = e_.scan;
    if (!scan.flat) {
      const auto mixes =
          std::ranges::find_if(e_.step(), [&](const OpDesc& op) { return !IsRowWise(e_, op); });
      throw Obstacle{Format("{}each step takes whole sequences, and not rows",
                            mixes != e_.step().end() ? mixes->Where() + ": " : "")};
    }
    if (!scan.Results().empty()) graph_.type = e_.ShapeOf(scan.Results().back()).dtype();
    for (const Scan::State& state : scan.states) {
      graph_.states.push_back(
          {values_[state.old] = Add({Row::Kind::kState, PortWidth(state.old)})});
    }
    for (const OpDesc& op : e_.step()) {
      try {
        TraceOperator(op);
      } catch (const Obstacle& obstacle) {
        throw Obstacle{Format("{}: {}", op.Where(), obstacle.reason)};
      }
    }
    if (scan.states.empty()) throw Obstacle{"it has no state"};
    for (size_t i = 0; i < scan.states.size(); ++i) {
      const std::string& next = scan.states[i].next;
      graph_.states[i].next = Value(next);
      if (PortWidth(next) != Width(graph_.states[i].old)) {
        throw Obstacle{Format("the state '{}' changes its width", scan.states[i].old)};
      }
    }
    for (const Scan::Port& output : scan.outputs) {
      PortWidth(output.inner);
      graph_.outputs.push_back(Value(output.inner));
    }
    return std::move(graph_);
  }

 private:
  int Add(Row row) {
    graph_.rows.push_back(std::move(row));
    return static_cast<int>(graph_.rows.size()) - 1;
  }
  int64_t Width(int row) const { return graph_.rows[row].width; }

  int64_t WidthOf(const std::string& name) const {
    const LoDTensor& shape = e_.ShapeOf(name);
    const Dims& dims = shape.dims();
    const bool real = shape.dtype() == DataType::kFloat32 || shape.dtype() == DataType::kFloat64;
    const int64_t width = (e_.IsInvariant(name) ? dims : dims.With(0, 1)).Product();
    if (!real || shape.dtype() != graph_.type || dims.rank() == 0 || dims.rank() > 2 ||
        width <= 0 || !(e_.IsInvariant(name) || e_.IsFlat(name))) {
      throw Obstacle{
          Format("'{}' is {}, and a cell takes floating rows of one type and a known width", name,
                 Describe(shape))};
    }
    return width;
  }

  int64_t PortWidth(const std::string& name) const {
    const int64_t width = WidthOf(name);
    if (e_.ShapeOf(name).dims().rank() != 2) throw Obstacle{Format("'{}' is not a matrix", name)};
    return width;
  }

  int Value(const std::string& name) {
    if (const auto known = values_.find(name); known != values_.end()) return known->second;
    if (e_.IsInvariant(name))
      return values_[name] = Add({Row::Kind::kConstant, WidthOf(name), {}, name});
    for (const auto& [outer, inner] : e_.scan.inputs) {
      if (inner == name)
        return values_[name] = Add({Row::Kind::kInput, PortWidth(name), {}, outer});
    }
    for (const auto& [outer, inner] : e_.scan.statics) {
      if (inner != name) continue;
      return values_[name] = Add({Row::Kind::kInput, PortWidth(name), {}, e_.AtEveryStep(outer)});
    }
    throw Obstacle{Format("a cell cannot compute '{}'", name)};
  }
  int In(const OpDesc& op, std::string_view slot) { return Value(op.Input(slot)[0]); }

  void Set(const std::string& name, int row) {
    if (name == kEmptyName) return;
    WidthOf(name);
    const bool stops = e_.Declaration(name).stop_gradient;
    values_[name] = stops ? Detached(row) : row;
  }
  void SetOut(const OpDesc& op, std::string_view slot, int row) {
    for (const std::string& name : op.Output(slot)) Set(name, row);
  }

  int Literal(double value, int64_t width = 1) {
    return Add({.kind = Row::Kind::kLiteral, .width = width, .literal = value});
  }
  int Map(Formulas formulas, const std::vector<int>& operands) {
    const int64_t width = std::max(Width(operands.front()), Width(operands.back()));
    return Add({.kind = Row::Kind::kMap,
                .width = width,
                .operands = operands,
                .formulas = std::move(formulas)});
  }
  int Apply(const std::string& type, int x) {
    return Map(FormulasOf({type, {{"X", {"x"}}}, {{"Out", {"y"}}}}).value(), {x});
  }
  int Apply(int x, const std::string& how, int y) {
    const OpDesc op = {"elementwise_" + how, {{"X", {"x"}}, {"Y", {"y"}}}, {{"Out", {"z"}}}};
    return Map(FormulasOf(op).value(), {x, y});
  }
  int Detached(int x) { return Map({Expression(Symbol::Input(0))}, {x}); }
  int Slice(int x, int64_t first, int64_t width) {
    return Add({Row::Kind::kSlice, width, {x}, "", first});
  }
  int Sum(int x) { return Add({Row::Kind::kSum, 1, {x}}); }
  int Max(int x) { return Add({Row::Kind::kMax, 1, {x}}); }
  int Mean(int x) { return Apply(Sum(x), "mul", Literal(1.0 / static_cast<double>(Width(x)))); }
  int Product(int x, const std::string& matrix, int64_t width) {
    return Add({Row::Kind::kProduct, width, {x}, matrix});
  }
  int WithIfAny(int x, const std::string& how, const OpDesc& op, std::string_view slot) {
    return op.Input(slot).empty() ? x : Apply(x, how, In(op, slot));
  }

  void TraceOperator(const OpDesc& op) {
    for (const std::string& name : AccessOf(e_.program, op).writes) {
      if (!e_.IsLocal(name))
        throw Obstacle{Format("it writes '{}', which outlasts the step", name)};
    }
    if (op.SubBlock()) throw Obstacle{"it runs a block of its own"};
    if (const std::optional<double> value = FilledValue(op)) return TraceFill(op, *value);
    if (!IsRowWise(e_, op)) throw Obstacle{"it is not known to work on each row alone"};
    if (std::optional<Formulas> formulas = FormulasOf(op)) {
      std::vector<int> operands = {In(op, "X")};
      if (!op.Input("Y").empty()) operands.push_back(In(op, "Y"));
      return SetOut(op, "Out", Map(std::move(*formulas), operands));
    }
    using Method = void (Tracer::*)(const OpDesc&);
    static const std::vector<std::pair<NameSet, Method>> methods = {
        {{"assign", "sum", "reshape", "reshape2", "unsqueeze", "unsqueeze2"}, &Tracer::TraceSum},
        {{"mul", "fc", "matmul", "matmul_v2"}, &Tracer::TraceProduct},
        {{"concat"}, &Tracer::TraceConcat},
        {{"split", "slice"}, &Tracer::TraceSplit},
        {{"reduce_sum", "reduce_mean", "reduce_max"}, &Tracer::TraceReduction},
        {{"softmax", "log_softmax"}, &Tracer::TraceSoftmax},
        {{"layer_norm"}, &Tracer::TraceLayerNorm},
        {{"lstm_unit"}, &Tracer::TraceLstmUnit},
        {{"gru_unit"}, &Tracer::TraceGruUnit}};
    for (const auto& [types, method] : methods) {
      if (types.contains(op.type)) return (this->*method)(op);
    }
    throw Obstacle{"a cell has no such operation"};
  }

  void TraceFill(const OpDesc& op, double value) {
    const Names reads = op.Reads();
    if (reads.size() != 1 || !e_.IsFlat(reads[0]) || AttrOf(op, "input_dim_idx", 0) != 0 ||
        op.type == "fill_constant") {
      throw Obstacle{"it is not known to have a row for each sequence"};
    }
    SetOut(op, "Out", Literal(value, WidthOf(op.Writes()[0])));
  }

  void TraceSum(const OpDesc& op) {
    const Names& terms = op.Input("X");
    int total = Value(terms[0]);
    for (size_t i = 1; i < terms.size(); ++i) total = Apply(total, "add", Value(terms[i]));
    SetOut(op, "Out", total);
  }

  void TraceProduct(const OpDesc& op) {
    const bool fc = op.type == "fc";
    std::string matrix = op.Input(fc ? "W" : "Y")[0];
    WidthOf(matrix);
    if (AttrOf(op, op.type == "matmul" ? "transpose_Y" : "trans_y", false)) {
      matrix = e_.Emit(e_.before, "transpose", {{"X", {matrix}}}, {{"axis", std::vector{1, 0}}});
    }
    int result = Product(In(op, fc ? "Input" : "X"), matrix, WidthOf(op.Writes()[0]));
    const double alpha = op.type == "matmul" ? AttrOf(op, "alpha", 1.0) : 1;
    if (alpha != 1) result = Apply(result, "mul", Literal(alpha));
    result = WithIfAny(result, "add", op, "Bias");
    const std::string activation = fc ? AttrOf(op, "activation_type", std::string()) : "";
    SetOut(op, "Out", activation.empty() ? result : Apply(activation, result));
  }

  int Concat(const std::vector<int>& parts) {
    int64_t width = 0;
    for (const int part : parts) width += Width(part);
    return Add({Row::Kind::kConcat, width, parts});
  }

  void TraceConcat(const OpDesc& op) {
    std::vector<int> parts;
    for (const std::string& name : op.Input("X")) parts.push_back(Value(name));
    SetOut(op, "Out", Concat(parts));
  }

  void TraceSplit(const OpDesc& op) {
    const int whole = Value(op.Reads()[0]);
    int64_t first = 0;
    if (op.type == "slice") {
      const auto starts = AttrOf(op, "starts", std::vector<int64_t>());
      if (starts.size() != 1) throw Obstacle{"it cuts one axis twice"};
      first = starts[0] < 0 ? std::max<int64_t>(starts[0] + Width(whole), 0) : starts[0];
    }
    for (const std::string& name : op.Output("Out")) {
      Set(name, Slice(whole, first, WidthOf(name)));
      first += WidthOf(name);
    }
  }

  void TraceReduction(const OpDesc& op) {
    const int x = In(op, "X");
    SetOut(op, "Out",
           op.type == "reduce_max" ? Max(x) : (op.type == "reduce_sum" ? Sum(x) : Mean(x)));
  }

  void TraceSoftmax(const OpDesc& op) {
    const int x = In(op, "X");
    const int shifted = Apply(x, "sub", Max(Detached(x)));
    const int powers = Apply("exp", shifted);
    const int total = Sum(powers);
    SetOut(op, "Out",
           op.type == "softmax" ? Apply(powers, "div", total)
                                : Apply(shifted, "sub", Apply("log", total)));
  }

  void TraceLayerNorm(const OpDesc& op) {
    const int x = In(op, "X");
    // The corrected two-pass algorithm: a second mean takes out what the first lost by rounding,
    // which is all that a constant row has left. The gradient needs only the second.
    const int deviation = Apply(x, "sub", Detached(Mean(x)));
    const int variance = Mean(Apply("square", deviation));
    const int factor = Apply("rsqrt", Apply(variance, "add", Literal(AttrOf(op, "epsilon", 1e-5))));
    const int lost = Apply(Mean(deviation), "mul", factor);
    const int normal = Apply(Apply(deviation, "mul", factor), "sub", lost);
    const int scaled = WithIfAny(normal, "mul", op, "Scale");
    SetOut(op, "Y", WithIfAny(scaled, "add", op, "Bias"));
  }

  void TraceLstmUnit(const OpDesc& op) {
    const int x = In(op, "X");
    const int old = In(op, "C_prev");
    const auto part = [&](int k) { return Slice(x, k * Width(old), Width(old)); };
    const int forget =
        Apply("sigmoid", Apply(part(1), "add", Literal(AttrOf(op, "forget_bias", 0.0))));
    const int taken = Apply(Apply("sigmoid", part(0)), "mul", Apply("tanh", part(3)));
    const int c = Apply(Apply(forget, "mul", old), "add", taken);
    SetOut(op, "C", c);
    SetOut(op, "H", Apply(Apply("sigmoid", part(2)), "mul", Apply("tanh", c)));
  }

  void TraceGruUnit(const OpDesc& op) {
    const auto activated = [&](std::string_view attr, int fallback, int x) {
      const int code = AttrOf(op, attr, fallback);
      return code == 0 ? x : Apply(Names{"", "sigmoid", "tanh", "relu"}[code], x);
    };
    const auto reshaped = [&](const std::string& tensor, int64_t rows, int64_t columns) {
      return e_.Emit(e_.before, "reshape", {{"X", {tensor}}},
                     {{"shape", std::vector{rows, columns}}});
    };
    const int h = In(op, "HiddenPrev");
    const int64_t d = Width(h);
    const Names weights = e_.Split(reshaped(op.Input("Weight")[0], 3 * d, d), 0, {2 * d, d});
    const int x = WithIfAny(In(op, "Input"), "add", op, "Bias");
    const int sums = Product(h, reshaped(weights[0], d, 2 * d), 2 * d);
    const int gates = activated("gate_activation", 1, Apply(Slice(x, 0, 2 * d), "add", sums));
    const int reset = Apply(Slice(gates, d, d), "mul", h);
    const int c =
        activated("activation", 2, Apply(Slice(x, 2 * d, d), "add", Product(reset, weights[1], d)));
    const bool keeps = AttrOf(op, "origin_mode", false);
    const int from = keeps ? c : h;
    const int change = Apply(Slice(gates, 0, d), "mul", Apply(keeps ? h : c, "sub", from));
    SetOut(op, "Hidden", Apply(from, "add", change));
    SetOut(op, "Gate", Concat({gates, c}));
    SetOut(op, "ResetHiddenPrev", reset);
  }

  ScanEditor& e_;
  RowGraph graph_;
  std::map<std::string, int> values_;
};

}  // namespace

RowGraph Trace(ScanEditor& editor) { return Tracer(editor).Trace(); }

}  // namespace lodflow::cells
