// Tracing, the first step from a scan to a cell. It follows the step's operators in order, and
// records what each does to the rows of one sequence, as a graph of a few primitives (row_graph.h):
//
//   p = mul(h, w)                    0: state h       3: map(add) of 1 and 2
//   q = elementwise_add(p, x)        1: 0 times w     4: map(tanh) of 3, the next state
//   next = tanh(q)                   2: input x
//
// An operator is traced in the first of these ways that applies:
//
// 1. A fill becomes a literal.
// 2. An elementwise operator becomes a map with its formulas.
// 3. An operator that states that it reduces a row becomes a sum or a maximum.
// 4. The built-in operators that are primitives of the graph, such as `mul` and `concat`, are known
//    by name. So are comparisons, logic and `where`, for which a bool is the number 1 or 0.
// 5. Any other is replaced by its decomposition (framework/decomposition.h), which is traced in
// turn.
//
// If none applies, the tracer throws an Obstacle, and the loop runs step by step. Linear scans use
// the same graph, in which a value may then have any number of axes.
#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/cells/row_graph.h"
#include "compiler/loops/row_wise.h"
#include "operators/math/broadcast.h"
#include "operators/tensor/fill.h"

namespace lodflow::cells {
namespace {

using Sizes = std::vector<int64_t>;

Sizes RowSizes(const Dims& dims) { return {dims.begin() + 1, dims.end()}; }

// Those of a dense tensor, with 0 for an axis of size 1.
Sizes StridesFor(const Sizes& sizes) {
  Sizes strides(sizes.size());
  int64_t stride = 1;
  for (size_t j = sizes.size(); j-- > 0; stride *= sizes[j]) strides[j] = sizes[j] > 1 ? stride : 0;
  return strides;
}

// Leaves out axes of size 1, and joins those that follow each other in both rows.
Row Simplified(Row row) {
  Sizes sizes, strides;
  for (size_t j = 0; j < row.sizes.size(); ++j) {
    if (row.sizes[j] == 1) continue;
    if (!sizes.empty() && strides.back() == row.strides[j] * row.sizes[j]) {
      sizes.back() *= row.sizes[j];
      strides.back() = row.strides[j];
    } else {
      sizes.push_back(row.sizes[j]);
      strides.push_back(row.strides[j]);
    }
  }
  row.sizes = std::move(sizes);
  row.strides = std::move(strides);
  return row;
}

// A value is the position of a Row in the graph.
class Tracer {
 public:
  using Method = void (Tracer::*)(const OpDesc&);

  Tracer(ScanEditor& editor, Ranks ranks) : e_(editor), any_rank_(ranks == Ranks::kAny) {}

  // Null if it is no primitive.
  static Method MethodFor(const OpDesc& op) {
    static const std::vector<std::pair<NameSet, Method>> primitives = {
        {{"assign", "sum", "reshape", "reshape2", "unsqueeze", "unsqueeze2", "squeeze", "squeeze2",
          "flatten", "flatten2", "flatten_contiguous_range"},
         &Tracer::TraceSum},
        {{"less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal"},
         &Tracer::TraceComparison},
        {{"logical_and", "logical_or", "logical_xor", "logical_not"}, &Tracer::TraceLogic},
        {{"cast"}, &Tracer::TraceCast},
        {{"where"}, &Tracer::TraceWhere},
        {{"mul", "fc", "matmul", "matmul_v2", "bmm"}, &Tracer::TraceGemm},
        {{"concat", "stack"}, &Tracer::TraceConcat},
        {{"split", "slice", "unstack", "unbind"}, &Tracer::TraceSplit},
        {{"transpose", "transpose2"}, &Tracer::TraceTranspose},
        {{"expand", "expand_v2", "tile"}, &Tracer::TraceExpand}};
    for (const auto& [types, method] : primitives) {
      if (IsBuiltIn(op.type) && types.contains(Unqualified(op.type))) return method;
    }
    return nullptr;
  }
  static bool IsElementwise(Method method) {
    return method != nullptr && method != &Tracer::TraceGemm;
  }
  static bool IsLinear(const OpDesc& op, int64_t inputs) {
    const Method method = MethodFor(op);
    if (method == &Tracer::TraceGemm) {
      return inputs == 1 &&
             (Unqualified(op.type) != "fc" || AttrOf<std::string>(op, "activation_type").empty());
    }
    return method != nullptr && method != &Tracer::TraceComparison &&
           method != &Tracer::TraceLogic && method != &Tracer::TraceCast;
  }

  RowGraph Trace() {
    const Scan& scan = e_.scan;
    if (!scan.flat) {
      // The report names the operator that is the likely reason for such steps.
      const auto mixes =
          std::ranges::find_if(e_.step(), [&](const OpDesc& op) { return !IsRowWise(e_, op); });
      throw Obstacle{Format("{}each step takes whole sequences, and not rows",
                            mixes != e_.step().end() ? mixes->Where() + ": " : "")};
    }
    if (!scan.Results().empty()) graph_.type = e_.ShapeOf(scan.Results().back()).dtype();
    for (const Scan::State& state : scan.states) {
      graph_.states.push_back(
          {values_[state.old] = Add({Row::Kind::kState, ResultWidth(state.old)})});
    }
    for (const OpDesc& op : e_.step()) {
      try {
        for (const std::string& name : AccessOf(e_.program, op).writes) {
          if (!e_.IsLocal(name))
            throw Obstacle{Format("it writes '{}', which outlasts the step", name)};
        }
        if (op.SubBlock()) throw Obstacle{"it runs a block of its own"};
        TraceOperator(op, PropertiesIn(e_, op));
      } catch (const Obstacle& obstacle) {
        throw Obstacle{Format("{}: {}", op.Where(), obstacle.reason)};
      }
    }
    if (scan.states.empty()) throw Obstacle{"it has no state"};
    for (size_t i = 0; i < scan.states.size(); ++i) {
      const std::string& next = scan.states[i].next;
      graph_.states[i].next = Value(next);
      if (ResultWidth(next) != Width(graph_.states[i].old)) {
        throw Obstacle{Format("the state '{}' changes its width", scan.states[i].old)};
      }
    }
    for (const Scan::Port& output : scan.outputs) {
      ResultWidth(output.inner);
      graph_.outputs.push_back(Value(output.inner));
    }
    return std::move(graph_);
  }

 private:
  int Add(Row row) {
    graph_.rows.push_back(std::move(row));
    return static_cast<int>(graph_.rows.size()) - 1;
  }
  const Dims& DimsOf(const std::string& name) const { return e_.ShapeOf(name).dims(); }
  int64_t Width(int row) const { return graph_.rows[row].width; }

  // The number of values in a row of a variable. A loop-invariant one counts as a single row. This
  // is also the check that a cell can hold the variable at all.
  int64_t WidthOf(const std::string& name) const {
    const LoDTensor& shape = e_.ShapeOf(name);
    const Dims& dims = shape.dims();
    const bool real = graph_.type == DataType::kFloat32 || graph_.type == DataType::kFloat64;
    const bool typed = shape.dtype() == graph_.type || shape.dtype() == DataType::kBool;
    const int64_t width = (e_.IsInvariant(name) ? dims : dims.With(0, 1)).Product();
    if (dims.rank() > 2 && !any_rank_)
      throw Obstacle{Format("it has the shape {}, and a cell takes only rows with one axis", dims)};
    if (!real || !typed || dims.rank() == 0 || width <= 0 ||
        !(e_.IsInvariant(name) || e_.IsFlat(name))) {
      throw Obstacle{
          Format("'{}' is {}, and a cell takes floating rows of one type and a known width", name,
                 Describe(shape))};
    }
    return width;
  }

  // Inputs, states and outputs pass through the engine, which takes only matrices.
  int64_t PortWidth(const std::string& name) const {
    const int64_t width = WidthOf(name);
    if (e_.ShapeOf(name).dims().rank() != 2 && !any_rank_)
      throw Obstacle{Format("'{}' is not a matrix", name)};
    return width;
  }
  int64_t ResultWidth(const std::string& name) const {
    if (e_.ShapeOf(name).dtype() == DataType::kBool)
      throw Obstacle{Format("'{}' is bool, and a cell's states and outputs are floating", name)};
    return PortWidth(name);
  }

  // The outer tensor that brings the values of `inner`, as numbers.
  std::string Floating(const std::string& outer, const std::string& inner) {
    if (e_.ShapeOf(inner).dtype() != DataType::kBool) return outer;
    const std::string numbers =
        e_.Emit(e_.before, "cast", {{"X", {outer}}}, {{"out_dtype", graph_.type}});
    e_.Declare(numbers, LoDTensor(Tensor(graph_.type, e_.ShapeOf(inner).dims())));
    return numbers;
  }

  // Whether no gradient of an outer tensor can be wanted, as for a dropout mask.
  bool IsInert(const std::string& name) {
    const auto [entry, is_new] = inert_.emplace(name, false);
    if (is_new) entry->second = StopsGradients(name);
    return entry->second;
  }
  bool StopsGradients(const std::string& name) {
    if (e_.loops.kept.contains(name) || e_.Writers(name) > 1) return false;
    if (e_.Declaration(name).stop_gradient) return true;
    const OpDesc* op = e_.ReachingDefinition(name, "");
    if (op == nullptr || op->SubBlock() || e_.Declaration(name).persistable) return false;
    if (OperatorInfo(op->type).gradient == NoGradient) return true;
    const Names sources = op->type == "@as_steps" ? op->Input("X") : op->Reads();
    return std::ranges::all_of(sources, [&](const std::string& source) { return IsInert(source); });
  }

  // An input that needs no gradient spares the cell from saving what it is multiplied by.
  int Input(const std::string& inner, const std::string& outer, const std::string& steps) {
    const int row = Add({.kind = Row::Kind::kInput,
                         .width = PortWidth(inner),
                         .name = steps,
                         .sizes = RowSizes(DimsOf(inner))});
    return values_[inner] = IsInert(outer) ? Map({Expression(Symbol::Input(0))}, {row}) : row;
  }

  // What the step reads from outside enters the graph when it is first used.
  int Value(const std::string& name) {
    if (const auto known = values_.find(name); known != values_.end()) return known->second;
    if (e_.IsInvariant(name)) {
      const OpDesc* fill = e_.ReachingDefinition(name, "fill_constant");
      const bool known = fill != nullptr && fill->Reads().empty() &&
                         !e_.loops.kept.contains(name) && e_.ShapeOf(name).dtype() == graph_.type;
      return values_[name] = known
                                 ? Literal(FilledValue(*fill).value(), WidthOf(name))
                                 : Add({.kind = Row::Kind::kConstant,
                                        .width = WidthOf(name),
                                        .name = Floating(name, name),
                                        .sizes = Sizes(DimsOf(name).begin(), DimsOf(name).end())});
    }
    for (const auto& [outer, inner] : e_.scan.inputs) {
      if (inner == name) return Input(name, outer, Floating(outer, name));
    }
    // A cell has no static inputs, so one is repeated for each step before the scan.
    for (const auto& [outer, inner] : e_.scan.statics) {
      if (inner == name) return Input(name, outer, e_.AtEveryStep(Floating(outer, name)));
    }
    throw Obstacle{Format("a cell cannot compute '{}'", name)};
  }
  int In(const OpDesc& op, std::string_view slot) { return Value(op.Input(slot)[0]); }

  int Strided(int row, const Sizes& sizes, const Sizes& strides) {
    if (!any_rank_) throw Obstacle{"a cell has no such operation"};
    return Add(Simplified({.kind = Row::Kind::kStrided,
                           .width = Dims(sizes).Product(),
                           .operands = {row},
                           .sizes = sizes,
                           .strides = strides}));
  }
  // Sums a row of the shape `sizes` over the axes on which `kept` has the size 1.
  int AxisSum(int row, const Sizes& sizes, const Sizes& kept) {
    return Add(Simplified({.kind = Row::Kind::kAxisSum,
                           .width = Dims(kept).Product(),
                           .operands = {row},
                           .sizes = sizes,
                           .strides = StridesFor(kept)}));
  }

  // An operand of an operator that broadcasts. A map stretches one of width 1 by itself.
  int Stretched(const OpDesc& op, std::string_view slot) {
    const int row = In(op, slot);
    const std::string result = op.Writes()[0];
    if (!any_rank_ || Width(row) == 1 || Width(row) == WidthOf(result)) return row;
    Dims aligned;
    if (const Attribute* axis = op.FindAttr("axis")) {
      const Alignment both =
          Align(DimsOf(op.Input("X")[0]), DimsOf(op.Input("Y")[0]), axis->As<int>());
      aligned = slot == "X" ? both.x : both.y;
    } else {
      aligned = Align(DimsOf(result), DimsOf(op.Input(slot)[0]), -1).y;
    }
    return Strided(row, RowSizes(DimsOf(result)), StridesFor(RowSizes(aligned)));
  }

  void Set(const std::string& name, int row) {
    if (name == kEmptyName) return;
    WidthOf(name);
    // A map with no derivatives stops the gradient.
    const bool stops = e_.Declaration(name).stop_gradient;
    values_[name] = stops ? Map({Expression(Symbol::Input(0))}, {row}) : row;
  }
  void SetOut(const OpDesc& op, int row) {
    for (const std::string& name : op.Output("Out")) Set(name, row);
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
  // A map with the formulas of a built-in operator.
  int Apply(const std::string& type, const std::vector<int>& operands,
            OpDesc::Attributes attrs = {}) {
    OpDesc op = {BuiltInType(type), {{"X", {"x"}}}, {{"Out", {"z"}}}, std::move(attrs)};
    if (operands.size() == 2) op.SetInput("Y", {"y"});
    std::optional<Formulas> formulas = FormulasOf(op);
    if (!formulas) throw Obstacle{Format("a plug-in replaces the gradient of {}", type)};
    return Map(std::move(*formulas), operands);
  }

  void TraceOperator(const OpDesc& op, Properties properties) {
    if (const std::optional<double> value = FilledValue(op)) {
      const auto is_flat = [&](const std::string& name) { return e_.IsFlat(name); };
      if (properties.Independent(is_flat).of == Independence::Of::kNothing)
        throw Obstacle{"it is not known to have a row for each sequence"};
      const bool is_bool = e_.ShapeOf(op.Writes()[0]).dtype() == DataType::kBool;
      return SetOut(op, Literal(is_bool && *value != 0 ? 1 : *value, WidthOf(op.Writes()[0])));
    }
    // From here on, an axis that an operator works along can only be that of the columns.
    if (!IsRowWise(e_, op) || properties.MayHaveSideEffects())
      throw Obstacle{"it is not known to work on each row alone"};
    if (std::optional<Formulas> formulas = FormulasOf(op)) {
      std::vector<int> operands = {Stretched(op, "X")};
      if (!op.Input("Y").empty()) operands.push_back(Stretched(op, "Y"));
      return SetOut(op, Map(std::move(*formulas), operands));
    }
    if (const std::optional<ReducedAxes> reduced = properties.Reduces())
      return TraceReduction(op, *reduced);
    if (const Method method = MethodFor(op)) return (this->*method)(op);
    // The cell would differentiate the operators that take this one's place.
    const GradientFunction gradient = OperatorInfo(op.type).gradient;
    if (gradient == NoGradient || gradient == NotDifferentiable)
      throw Obstacle{"a cell has no such operation"};
    if (!decomposing_.insert(op.type).second) throw Obstacle{"its decomposition contains itself"};
    TraceDecomposition(properties.Decompose());
    decomposing_.erase(op.type);
  }

  // The step itself stays as it is, since a later operator may yet keep it from being a cell. Only
  // the temporaries are declared, so that they can be asked about like any variable.
  void TraceDecomposition(const Decomposition& decomposition) {
    if (decomposition.ops.empty()) throw Obstacle{"a cell has no such operation"};
    const auto shape_of = [&](const std::string& name) { return e_.ShapeOf(name); };
    const auto is_invariant = [&](const std::string& name) { return e_.IsInvariant(name); };
    std::map<std::string, std::string> declared;
    for (OpDesc op : decomposition.ops) {
      op.origin = e_.scan.origin;
      for (const auto& [temporary, name] : declared) op.RenameInputs(temporary, name);
      // Work on the weights alone, such as cutting gru_unit's matrix, is done before the scan.
      const bool hoisted = std::ranges::all_of(op.Reads(), is_invariant);
      for (const auto& [output, shape] : Properties(op, shape_of).InferOutputs()) {
        const VarDesc* temporary = decomposition.temporaries.FindVar(output);
        if (temporary == nullptr && hoisted) throw Obstacle{Format("'{}' has no rows", output)};
        if (temporary == nullptr) {
          const LoDTensor stated = shape_of(output);
          if (shape.dtype() == stated.dtype() && MayEqual(shape.dims(), stated.dims())) continue;
          throw Obstacle{Format("its decomposition makes '{}' {} {}, but it is {} {}", output,
                                shape.dtype(), shape.dims(), stated.dtype(), stated.dims())};
        }
        const std::string name = hoisted ? e_.NewOuter(output) : e_.NewInner(output);
        e_.Declare(name, shape);
        e_.Declaration(name).stop_gradient = temporary->stop_gradient;
        op.RenameOutputs(output, declared[output] = name);
      }
      if (!hoisted) {
        TraceOperator(op, Properties(op, shape_of));
      } else if (const std::optional<double> value = FilledValue(e_.before.emplace_back(op))) {
        // A literal takes up none of the cell's inputs. The fill goes if nothing else reads it.
        values_[op.Writes()[0]] = Literal(*value, shape_of(op.Writes()[0]).numel());
      }
    }
  }

  void TraceReduction(const OpDesc& op, const ReducedAxes& reduced) {
    using By = ReducedAxes::By;
    const By by = reduced.by;
    if (any_rank_ && (by == By::kSum || by == By::kMean)) return TraceAxisSum(op, reduced);
    if (by == By::kProduct) throw Obstacle{"a cell has no such operation"};
    const auto signed_for_max = [&](int row) {
      return by == By::kMin ? Apply("elementwise_mul", {row, Literal(-1)}) : row;
    };
    const int x = signed_for_max(Value(op.Reads()[0]));
    const bool extreme = by == By::kMax || by == By::kMin;
    int result = signed_for_max(Add({extreme ? Row::Kind::kMax : Row::Kind::kSum, 1, {x}}));
    if (by == By::kMean)
      result = Apply("elementwise_mul", {result, Literal(1 / static_cast<double>(Width(x)))});
    Set(op.Writes()[0], result);
  }

  // A mean divides first, so that the sum comes last, where a linear scan can store it.
  void TraceAxisSum(const OpDesc& op, const ReducedAxes& reduced) {
    const Sizes sizes = RowSizes(DimsOf(op.Reads()[0]));
    Sizes kept = sizes;
    for (const int64_t axis : reduced.axes) kept[axis - 1] = 1;
    int x = Value(op.Reads()[0]);
    const double share = static_cast<double>(Dims(kept).Product()) / static_cast<double>(Width(x));
    if (reduced.by == ReducedAxes::By::kMean) x = Apply("elementwise_mul", {x, Literal(share)});
    Set(op.Writes()[0], share == 1 ? x : AxisSum(x, sizes, kept));
  }

  void TraceTranspose(const OpDesc& op) {
    const Sizes old = StridesFor(RowSizes(DimsOf(op.Input("X")[0])));
    const Sizes axes = AttrOf<Sizes>(op, "axis");
    Sizes strides;
    for (size_t j = 1; j < axes.size(); ++j)
      strides.push_back(old[(axes[j] + axes.size()) % axes.size() - 1]);
    SetOut(op, Strided(In(op, "X"), RowSizes(DimsOf(op.Output("Out")[0])), strides));
  }

  // Tiling an axis is stretching a new one before it.
  void TraceExpand(const OpDesc& op) {
    WidthOf(op.Writes()[0]);
    const Sizes old = RowSizes(DimsOf(op.Input("X")[0])), now = RowSizes(DimsOf(op.Writes()[0]));
    Sizes sizes, stretched;
    for (size_t j = 0; j < old.size(); ++j) {
      sizes.insert(sizes.end(), {now[j] / old[j], old[j]});
      stretched.insert(stretched.end(), {1, old[j]});
    }
    SetOut(op, Strided(In(op, "X"), sizes, StridesFor(stretched)));
  }

  // All products of two elements, and then the sums over k.
  void TraceBatchedProduct(const OpDesc& op, const MatrixSizes& s) {
    const Sizes sizes = {s.count, s.m, s.k, s.n};
    const Sizes x = {s.m * s.k, s.transpose_x ? 1 : s.k, s.transpose_x ? s.m : 1, 0};
    const Sizes y = {s.k * s.n, 0, s.transpose_y ? 1 : s.n, s.transpose_y ? s.k : 1};
    int terms =
        Apply("elementwise_mul", {Strided(In(op, "X"), sizes, x), Strided(In(op, "Y"), sizes, y)});
    if (Unqualified(op.type) == "matmul" && AttrOf<double>(op, "alpha") != 1)
      terms = Apply("elementwise_mul", {terms, Literal(AttrOf<double>(op, "alpha"))});
    SetOut(op, s.k == 1 ? terms : AxisSum(terms, sizes, {s.count, s.m, 1, s.n}));
  }

  // A row of a variable, seen around one of its axes.
  AxisSplit Around(const std::string& name, int64_t axis) const {
    WidthOf(name);
    return DimsOf(name).With(0, 1).Around(DimsOf(name).Axis(axis));
  }

  // Transposes a row of the shape [first, second, inner] to [second, first, inner]. Work along an
  // inner axis is done so, where each place on that axis is one run of the row.
  int Swapped(int row, int64_t first, int64_t inner) {
    const int64_t second = Width(row) / first / inner;
    if (first == 1 || second == 1) return row;
    return Strided(row, {second, first, inner}, {inner, second * inner, 1});
  }

  // A row has no shape here, so a copy or a reshape is the sum of one term.
  void TraceSum(const OpDesc& op) {
    const Names& terms = op.Input("X");
    int total = Value(terms[0]);
    for (size_t i = 1; i < terms.size(); ++i)
      total = Apply("elementwise_add", {total, Value(terms[i])});
    SetOut(op, total);
  }

  int Holds(const char* relation, int x, int y) {
    return Apply("indicator", {x, y}, {{"relation", std::string(relation)}});
  }
  int Not(int condition) { return Holds("less", condition, Literal(1)); }

  void TraceComparison(const OpDesc& op) {
    const std::string_view type = Unqualified(op.type);
    int x = Stretched(op, "X");
    int y = Stretched(op, "Y");
    if (type == "equal" || type == "not_equal") {
      if (e_.program.IsFluids()) throw Obstacle{"Fluid compares floats with a tolerance"};
      const int equal = Holds("equal", x, y);
      return SetOut(op, type == "equal" ? equal : Not(equal));
    }
    if (type.starts_with("greater")) std::swap(x, y);
    SetOut(op, Holds(type.ends_with("equal") ? "less_equal" : "less", x, y));
  }

  void TraceLogic(const OpDesc& op) {
    const std::string_view type = Unqualified(op.type);
    const int x = Stretched(op, "X");
    if (type == "logical_not") return SetOut(op, Not(x));
    const int y = Stretched(op, "Y");
    if (type == "logical_xor") return SetOut(op, Not(Holds("equal", x, y)));
    SetOut(op, Apply(type == "logical_and" ? "elementwise_min" : "elementwise_max", {x, y}));
  }

  void TraceCast(const OpDesc& op) {
    const int x = In(op, "X");
    const bool tests = e_.ShapeOf(op.Writes()[0]).dtype() == DataType::kBool;
    SetOut(op, tests ? Not(Holds("equal", x, Literal(0))) : x);
  }

  void TraceWhere(const OpDesc& op) {
    const int condition = Stretched(op, "Condition");
    const int yes = Apply("apply_mask", {Stretched(op, "X"), condition});
    const int no = Apply("apply_mask", {Stretched(op, "Y"), Not(condition)});
    SetOut(op, Apply("elementwise_add", {yes, no}));
  }

  void TraceGemm(const OpDesc& op) {
    const std::string_view type = Unqualified(op.type);
    if (const std::optional<MatrixSizes> sizes = BatchedProductOf(e_, op); sizes && any_rank_)
      return TraceBatchedProduct(op, *sizes);
    if (any_rank_ || type == "bmm") throw Obstacle{"it multiplies matrices"};
    const bool fc = type == "fc";
    const std::string& matrix = op.Input(fc ? "W" : "Y")[0];
    WidthOf(matrix);
    const int x = In(op, fc ? "Input" : "X");
    int result = Add({Row::Kind::kGemm, WidthOf(op.Writes()[0]), {x}, matrix});
    graph_.rows[result].transposed = type.starts_with("matmul") &&
                                     AttrOf<bool>(op, type == "matmul" ? "transpose_Y" : "trans_y");
    const double alpha = type == "matmul" ? AttrOf<double>(op, "alpha") : 1;
    if (alpha != 1) result = Apply("elementwise_mul", {result, Literal(alpha)});
    if (!op.Input("Bias").empty()) result = Apply("elementwise_add", {result, In(op, "Bias")});
    const std::string activation = fc ? AttrOf<std::string>(op, "activation_type") : "";
    SetOut(op, activation.empty() ? result : Apply(activation, {result}));
  }

  void TraceConcat(const OpDesc& op) {
    const std::string result = op.Writes()[0];
    const auto [outer, count, inner] = Around(result, AttrOf<int64_t>(op, "axis"));
    Row whole = {Row::Kind::kConcat, 0};
    for (const std::string& name : op.Input("X"))
      whole.width += Width(whole.operands.emplace_back(Swapped(Value(name), outer, inner)));
    Set(result, Swapped(Add(std::move(whole)), count, inner));
  }

  // The results lie side by side, so their widths say where each starts.
  void TraceSplit(const OpDesc& op) {
    if (op.Reads().size() > 1) throw Obstacle{"an input says where it cuts"};
    const bool slices = Unqualified(op.type) == "slice";
    const Sizes starts = slices ? AttrOf<Sizes>(op, "starts") : Sizes{0};
    if (starts.size() != 1) throw Obstacle{"it cuts one axis twice"};
    const auto [outer, count, inner] =
        Around(op.Reads()[0], slices ? AttrOf<Sizes>(op, "axes")[0] : AttrOf<int64_t>(op, "axis"));
    const int whole = Swapped(Value(op.Reads()[0]), outer, inner);
    int64_t first = starts[0] < 0 ? std::max<int64_t>(starts[0] + count, 0) : starts[0];
    first *= outer * inner;
    for (const std::string& name : op.Output(Unqualified(op.type) == "unstack" ? "Y" : "Out")) {
      const int64_t width = WidthOf(name);
      const int part = Add({Row::Kind::kSlice, width, {whole}, "", first});
      Set(name, Swapped(part, width / outer / inner, inner));
      first += width;
    }
  }

  ScanEditor& e_;
  const bool any_rank_;
  RowGraph graph_;
  std::map<std::string, int> values_;
  std::map<std::string, bool> inert_;
  NameSet decomposing_;  // The types whose decompositions are being traced.
};

}  // namespace

RowGraph Trace(ScanEditor& editor, Ranks ranks) { return Tracer(editor, ranks).Trace(); }

bool IsElementwisePrimitive(const OpDesc& op) {
  return Tracer::IsElementwise(Tracer::MethodFor(op));
}

bool IsLinearPrimitive(const OpDesc& op, int64_t inputs) { return Tracer::IsLinear(op, inputs); }

std::optional<MatrixSizes> BatchedProductOf(const LoopContext& loop, const OpDesc& op) {
  const std::string_view type = Unqualified(op.type);
  if (!IsBuiltIn(op.type) || !(type.starts_with("matmul") || type == "bmm")) return std::nullopt;
  const Dims &x = loop.ShapeOf(op.Input("X")[0]).dims(), &y = loop.ShapeOf(op.Input("Y")[0]).dims();
  const int rank = x.rank();
  if (rank < 3 || y.rank() != rank || !std::equal(x.begin(), x.end() - 2, y.begin()) ||
      x.With(0, 1).Product() <= 0 || y.With(0, 1).Product() <= 0)
    return std::nullopt;
  const auto flag = [&](const char* old_name, const char* name) {
    return type != "bmm" && AttrOf<bool>(op, type == "matmul" ? old_name : name);
  };
  const bool turn_x = flag("transpose_X", "trans_x"), turn_y = flag("transpose_Y", "trans_y");
  return MatrixSizes{x.Product(1, rank - 2),
                     x[rank - 2 + turn_x],
                     x[rank - 1 - turn_x],
                     y[rank - 1 - turn_y],
                     turn_x,
                     turn_y};
}

}  // namespace lodflow::cells
