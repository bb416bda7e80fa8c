#include <algorithm>
#include <bit>
#include <map>

#include "compiler/analysis/properties.h"
#include "compiler/precision/dense_layers.h"
#include "compiler/precision/passes.h"
#include "framework/origin.h"
#include "operators/low_precision/half_step.h"

namespace lodflow {
namespace {

// A graph costs three launches itself.
constexpr size_t kFewestSteps = 6;

// The slots of an operator, in the order of a HalfStep's.
struct Form {
  HalfStep::Kind kind;
  Names inputs, outputs;
  std::string weights;
};

std::optional<Form> FormOf(const OpDesc& op, const Values& values, DataType type) {
  if (op.type == "@half_fc") return Form{HalfStep::kDense, {"Input"}, {"Out"}, "W"};
  if (op.type == "@residual_norm")
    return Form{HalfStep::kNorm, {"X", "Branch"}, {"Sum", "Y", "HalfY"}, "Scale"};
  if (op.type == "@half_gate") return Form{HalfStep::kGate, {"X"}, {"Out"}};
  if (op.type == "@half_rotation") return Form{HalfStep::kRotation, {"X", "Cos", "Sin"}, {"Out"}};
  if (op.type == "@half_attention" && op.Input("QKV").size() == 1)
    return Form{HalfStep::kAttention, {"QKV", "PositionBias"}, {"Out"}};
  if (op.type == BuiltInType("cast") && AttrOf<DataType>(op, "out_dtype") == type &&
      values.Floats(0, op.Input("X")[0]) != nullptr)
    return Form{HalfStep::kRound, {"X"}, {"Out"}};
  return std::nullopt;
}

// The operators [begin, end) of block 0, as one.
class Stacker {
 public:
  Stacker(const Values& values, DataType type, size_t begin, size_t end)
      : values_(values),
        ops_(values.use_def.program().blocks[0].ops),
        type_(type),
        begin_(begin),
        end_(end) {}

  // Nothing, unless all of them lead to one batch of sequences, so that all batches have its rows.
  std::optional<OpDesc> Stack() {
    Names inputs, biases, results;
    NameSet known;
    const auto is_read = [&](const auto& name) { return !values_.use_def.Readers(name).empty(); };
    for (size_t i = begin_; i < end_; ++i) {
      const Form form = *FormOf(ops_[i], values_, type_);
      for (const std::string& slot : form.inputs) {
        for (const std::string& name : ops_[i].Input(slot)) {
          if (known.insert(name).second) (slot == "PositionBias" ? biases : inputs).push_back(name);
          last_reader_[name] = i;
        }
      }
      bool is_used = false;
      for (const std::string& name : ops_[i].Writes()) {
        if (!known.insert(name).second) return std::nullopt;
        if (Escapes(name)) results.push_back(name);
        is_used |= Escapes(name) || is_read(name);
      }
      if (!is_used) return std::nullopt;
    }
    const auto is_batch = [&](const auto& name) { return IsBatch(name); };
    const auto is_table = [&](const auto& name) { return ShapeOf(name).numel() != kUnknown; };
    if (results.size() != 1 || values_.Floats(0, results[0]) == nullptr ||
        !std::ranges::all_of(inputs, is_batch) || !std::ranges::all_of(biases, is_table)) {
      return std::nullopt;
    }
    result_ = results[0];
    for (const std::string& name : inputs) row_bytes_.push_back(ShapeOf(name).row_bytes());
    inputs.insert(inputs.end(), biases.begin(), biases.end());
    row_bytes_.resize(inputs_ = inputs.size());
    for (size_t k = 0; k < inputs_; ++k) slot_of_[inputs[k]] = static_cast<int64_t>(k);
    for (size_t i = begin_; i < end_; ++i) AddStep(i);
    const std::vector<int64_t> words = Words();
    return OpDesc{"@half_stack",
                  {{"X", inputs}, {"Parameters", parameters_}},
                  {{"Out", results}},
                  {{"dtype", type_},
                   {"steps", words},
                   {"row_bytes", row_bytes_},
                   {std::string(kStandsFor), ops_[end_ - 1].Where()}}};
  }

 private:
  static constexpr int64_t kResult = -2;

  const LoDTensor& ShapeOf(const std::string& name) const {
    return values_.use_def.ValueOf(0, name).Get<LoDTensor>();
  }
  bool IsBatch(const std::string& name) const {
    const LoDTensor& value = ShapeOf(name);
    return !values_.use_def.IsMixed(0, name) && value.NumLevels() > 0 && value.dims().rank() == 2 &&
           value.dims()[1] > 0 && value.dims()[1] % 4 == 0;
  }
  bool Escapes(const std::string& name) const {
    const auto is_outside = [&](OpPosition at) { return at.block > 0 || at.index >= end_; };
    return !values_.IsTemporary(name) ||
           std::ranges::any_of(values_.use_def.Readers(name), is_outside);
  }

  int64_t NewSlot(const std::string& name) {
    if (name == result_) return slot_of_[name] = kResult;
    const int64_t bytes = ShapeOf(name).row_bytes();
    if (auto free = free_slots_.extract(bytes)) return slot_of_[name] = free.mapped();
    row_bytes_.push_back(bytes);
    return slot_of_[name] = std::ssize(row_bytes_) - 1;
  }

  void AddStep(size_t i) {
    const OpDesc& op = ops_[i];
    const Form form = *FormOf(op, values_, type_);
    HalfStep& step = steps_.emplace_back(HalfStep{form.kind});
    for (size_t k = 0; k < form.outputs.size(); ++k) {
      for (const std::string& name : op.Output(form.outputs[k])) step.out[k] = NewSlot(name);
    }
    for (size_t k = 0; k < form.inputs.size(); ++k) {
      for (const std::string& name : op.Input(form.inputs[k])) {
        step.in[k] = slot_of_.at(name);
        step.in_widths[k] = ShapeOf(name).dims()[1];
        if (last_reader_.at(name) == i && std::cmp_greater_equal(step.in[k], inputs_))
          free_slots_.emplace(row_bytes_[step.in[k]], step.in[k]);
      }
    }
    step.out_width = ShapeOf(op.Writes()[0]).dims()[1];
    const Names &weights = op.Input(form.weights), &biases = op.Input("Bias");
    step.weights = std::ssize(weights);
    step.biases = std::ssize(biases);
    for (const Names* names : {&weights, &biases})
      parameters_.insert(parameters_.end(), names->begin(), names->end());
    TakeAttributes(op, step);
  }

  static void TakeAttributes(const OpDesc& op, HalfStep& step) {
    if (step.kind == HalfStep::kNorm) step.constant = AttrOf<double>(op, "epsilon");
    if (step.kind == HalfStep::kDense) {
      const auto activation = AttrOf<std::string>(op, "activation");
      step.activation = activation.empty() ? 0 : (activation == "relu" ? 1 : 2);
      step.transposed = AttrOf<bool>(op, "transposed") ? 1 : 0;
      step.widens = AttrOf<bool>(op, "widens") ? 1 : 0;
    }
    if (step.kind == HalfStep::kAttention) {
      step.heads = AttrOf<int>(op, "num_heads");
      step.window = AttrOf<int>(op, "window");
      step.constant = AttrOf<double>(op, "scale");
    }
  }

  // The result gets the last slot.
  std::vector<int64_t> Words() {
    std::vector<int64_t> words;
    for (HalfStep& step : steps_) {
      std::ranges::replace(step.in, kResult, std::ssize(row_bytes_));
      std::ranges::replace(step.out, kResult, std::ssize(row_bytes_));
      std::ranges::copy(std::bit_cast<HalfStepWords>(step), std::back_inserter(words));
    }
    row_bytes_.push_back(ShapeOf(result_).row_bytes());
    return words;
  }

  const Values& values_;
  const Ops& ops_;
  const DataType type_;
  const size_t begin_, end_;
  size_t inputs_ = 0;
  std::string result_;
  std::map<std::string, size_t> last_reader_;
  std::map<std::string, int64_t> slot_of_;
  std::multimap<int64_t, int64_t> free_slots_;  // By the bytes of a row.
  std::vector<int64_t> row_bytes_;
  std::vector<HalfStep> steps_;
  Names parameters_;
};

}  // namespace

void GroupIntoCudaGraphs(ProgramDesc& program, DataType type, const NameSet& kept) {
  const ProgramDesc before = program;
  const Values values(before, kept);
  const Ops& old_ops = before.blocks[0].ops;
  Ops& ops = program.blocks[0].ops = {};
  for (size_t begin = 0, end = 0; begin < old_ops.size(); begin = end) {
    while (end < old_ops.size() && FormOf(old_ops[end], values, type)) ++end;
    end = std::max(end, begin + 1);
    const std::optional<OpDesc> stack =
        end - begin >= kFewestSteps ? Stacker(values, type, begin, end).Stack() : std::nullopt;
    if (stack) ops.push_back(*stack);
    for (size_t i = begin; i < end && !stack; ++i) ops.push_back(old_ops[i]);
  }
}

}  // namespace lodflow
