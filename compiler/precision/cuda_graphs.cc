#include <algorithm>
#include <bit>
#include <cmath>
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

std::optional<Form> FormOf(const OpDesc& op, DataType type) {
  if (op.type == "@half_fc") return Form{HalfStep::kDense, {"Input"}, {"Out"}, "W"};
  if (op.type == "@residual_norm")
    return Form{HalfStep::kNorm, {"X", "Branch"}, {"Sum", "Y", "HalfY"}, "Scale"};
  if (op.type == "@half_attention" && op.Reads().size() == 1)
    return Form{HalfStep::kAttention, {"QKV"}, {"Out"}};
  if (op.type == BuiltInType("cast") && AttrOf<DataType>(op, "out_dtype") == type)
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

  // Nothing, unless they take one batch of sequences and give one.
  std::optional<OpDesc> Stack() {
    Names inputs, results;
    NameSet known;
    for (size_t i = begin_; i < end_; ++i) {
      const Form form = *FormOf(ops_[i], type_);
      for (const std::string& slot : form.inputs) {
        for (const std::string& name : ops_[i].Input(slot)) {
          if (known.insert(name).second) inputs.push_back(name);
          last_reader_[name] = i;
        }
      }
      for (const std::string& name : ops_[i].Writes()) {
        if (!known.insert(name).second) return std::nullopt;
        if (Escapes(name)) results.push_back(name);
      }
    }
    if (inputs.size() != 1 || results.size() != 1 || !IsBatch(inputs[0]) || !IsBatch(results[0]))
      return std::nullopt;
    input_ = inputs[0];
    result_ = results[0];
    slot_of_[input_] = 0;
    row_bytes_ = {ShapeOf(input_).row_bytes()};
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
    const LoDTensor* value = values_.Floats(0, name);
    return value != nullptr && value->NumLevels() > 0 && value->dims().rank() == 2 &&
           value->dims()[1] > 0;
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
    const Form form = *FormOf(op, type_);
    HalfStep& step = steps_.emplace_back(HalfStep{form.kind});
    for (size_t k = 0; k < form.outputs.size(); ++k) {
      for (const std::string& name : op.Output(form.outputs[k])) step.out[k] = NewSlot(name);
    }
    for (size_t k = 0; k < form.inputs.size(); ++k) {
      for (const std::string& name : op.Input(form.inputs[k])) {
        step.in[k] = slot_of_.at(name);
        if (last_reader_.at(name) == i && step.in[k] > 0)
          free_slots_.emplace(row_bytes_[step.in[k]], step.in[k]);
      }
    }
    step.in_width = ShapeOf(op.Input(form.inputs[0])[0]).dims()[1];
    step.out_width =
        form.kind == HalfStep::kNorm ? step.in_width : ShapeOf(op.Output("Out")[0]).dims()[1];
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
      if (step.constant == 0) step.constant = 1 / std::sqrt(step.out_width / step.heads);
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
  std::string input_, result_;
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
    while (end < old_ops.size() && FormOf(old_ops[end], type)) ++end;
    end = std::max(end, begin + 1);
    const std::optional<OpDesc> stack =
        end - begin >= kFewestSteps ? Stacker(values, type, begin, end).Stack() : std::nullopt;
    if (stack) ops.push_back(*stack);
    for (size_t i = begin; i < end && !stack; ++i) ops.push_back(old_ops[i]);
  }
}

}  // namespace lodflow
