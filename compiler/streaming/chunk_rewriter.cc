#include "compiler/streaming/chunk_rewriter.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/analysis/partial_evaluation.h"
#include "framework/origin.h"

namespace lodflow {
namespace {

using enum Streamed::Kind;

constexpr int64_t kTrialSequences = 3;

bool IsAmong(std::string_view type, std::initializer_list<std::string_view> types) {
  return IsBuiltIn(type) && std::ranges::count(types, Unqualified(type)) > 0;
}

// These are row-wise, but say less, to keep the loop compiler from moving them.
bool IsRowWiseUnstated(const OpDesc& op) {
  return IsAmong(op.type, {"dropout", "fill_any_like", "fill_zeros_like", "fill_zeros_like2",
                           "fill_constant_batch_size_like", "lod_reset"});
}

// Each element holds the number of its sequence, from 1, or 0 if the tensor is shared.
LoDTensor NumberedBySequence(const Dims& abstract) {
  const int axis = SequenceAxisOf(abstract);
  const Dims dims = axis < 0 ? abstract : abstract.With(axis, kTrialSequences);
  std::vector<int32_t> numbers(dims.Product());
  for (int64_t i = 0; axis >= 0 && i < std::ssize(numbers); ++i)
    numbers[i] = static_cast<int32_t>(i / dims.Around(axis).inner % kTrialSequences + 1);
  return LoDTensor::FromValues(numbers, dims);
}

bool HasOneOpenSize(const Dims& dims) { return std::ranges::count(dims, kUnknown) == 1; }

}  // namespace

int SequenceAxisOf(const Dims& declared) {
  const int64_t* open = std::ranges::find(declared, kUnknown);
  return open != declared.end() ? static_cast<int>(open - declared.begin()) : -1;
}

ChunkRewriter::ChunkRewriter(ChunkProgram& result, const UseDef& original, const Names& fetches,
                             int window)
    : BlockWriter(result.program),
      result_(result),
      original_(original),
      window_(window),
      used_(UsedWith(fetches)) {
  result.ended = NewVariable("ended", LoDTensor(Tensor(DataType::kBool, {1})));
  DeclareInputs();
}

void ChunkRewriter::DeclareInputs() {
  for (int k = 0; k < std::ssize(result_.inputs); ++k) {
    const std::string& name = result_.inputs[k];
    const VarDesc& var = *program().blocks[0].FindVar(name);
    LODFLOW_CHECK(var.lod_level <= 1, "input '{}' has {} levels of sequences, and a stream has one",
                  name, var.lod_level);
    if (var.lod_level == 1) {
      Bind(name, {name, kRows, {.sources = {sources_++}, .like = name, .input = k}});
    } else if (SequenceAxisOf(var.dims) >= 0) {
      Bind(name, {name, kPerSequence});
    }
  }
}

void ChunkRewriter::Refuse(std::string_view why) const { Fail("{} {}", op_->Where(), why); }

Streamed ChunkRewriter::Find(const std::string& name) const {
  const auto found = values_.find(name);
  return found != values_.end() ? found->second : Streamed{name};
}

Streamed ChunkRewriter::Rows(const std::string& name) {
  Streamed rows = Find(name);
  if (rows.kind == kRunning) PerSequence(name);
  if (rows.kind != kRows)
    Refuse(Format("pairs the rows of sequences with '{}', which has none", name));
  if (ShapeOf(rows.name).NumLevels() == 0)
    rows.name = Emit("lod_reset", {{"X", {rows.name}}, {"Y", {rows.timeline.like}}});
  return rows;
}

std::string ChunkRewriter::PerSequence(const std::string& name) const {
  const Streamed value = Find(name);
  if (value.kind == kRunning) {
    Refuse(Format("may need the future: it takes '{}' from {}, which pools a whole sequence", name,
                  value.pooled_by));
  }
  if (value.kind == kRows)
    Refuse(Format("needs the future: it takes all rows of '{}' at once", name));
  if (value.kind == kShared) Refuse(Format("needs a row of '{}' for each sequence", name));
  return value.name;
}

std::vector<Streamed> ChunkRewriter::Aligned(const Names& names) {
  std::vector<Streamed> operands;
  Timeline joint;
  for (const std::string& name : names) {
    const Timeline& own = operands.emplace_back(Rows(name)).timeline;
    joint.sources.insert(own.sources.begin(), own.sources.end());
    const Timeline& first = operands[0].timeline;
    if (own.input != first.input && own.resampling.empty() && first.resampling.empty())
      result_.paired_inputs.emplace(first.input, own.input);
    if (own.delayed || !joint.delayed) {
      joint.resampling = own.resampling;
      joint.input = own.input;
    }
    joint.delayed |= own.delayed;
  }
  const auto keeps_pace = [&](const Streamed& x) { return x.timeline.sources == joint.sources; };
  if (std::ranges::all_of(operands, keeps_pace)) return operands;

  Names chunks, kept, paired, waiting;
  for (int k = 0; k < std::ssize(operands); ++k) {
    chunks.push_back(operands[k].name);
    paired.push_back(NewVariable(names[k]));
    if (!joint.delayed) continue;
    kept.push_back(NewState(Format("the waiting rows of operand {}", k), ShapeOf(chunks[k])));
    Keep(kept[k], waiting.emplace_back(NewVariable(names[k])));
  }
  Add({"@align_rows",
       {{"X", chunks}, {"Kept", kept}, {"Ended", {ended()}}},
       {{"Out", paired}, {"Next", waiting}},
       {{std::string(kStandsFor), op_->Where()}}});
  joint.like = paired[0];
  for (int k = 0; k < std::ssize(operands); ++k) operands[k] = {paired[k], kRows, joint};
  return operands;
}

OpDesc ChunkRewriter::Reading(std::vector<Slot> inputs) const {
  OpDesc op = *op_;
  for (const Slot& slot : op.inputs) {
    if (std::ranges::count(inputs, slot.name, &Slot::name) > 0) continue;
    for (const std::string& name : slot.arguments) {
      if (Find(name).kind != kShared)
        Refuse(Format("takes '{}' as its {}, which all streams must share", name, slot.name));
    }
  }
  for (Slot& slot : inputs) op.SetInput(slot.name, std::move(slot.arguments));
  return op;
}

OpDesc ChunkRewriter::AddAs(OpDesc op, const Streamed& like, const Names& needed) {
  const Schema schema = OperatorInfo(op.type).schema();
  for (const std::string& slot : needed) {
    if (op.Output(slot).empty()) op.SetOutput(slot, {NewVariable(slot)});
  }
  std::erase_if(op.outputs, [&](const Slot& slot) {
    const Schema::SlotSpec* spec = schema.FindSlot(slot.name, true);
    return (spec == nullptr || spec->Is(kOptional)) && std::ranges::count(needed, slot.name) == 0 &&
           std::ranges::none_of(slot.arguments, [&](const auto& name) { return IsUsed(name); });
  });
  for (Slot& slot : op.outputs) {
    for (std::string& name : slot.arguments) {
      if (name == kEmptyName) continue;
      Streamed value = like;
      const bool alone = original_.Writers(name).size() <= 1 && !values_.contains(name);
      value.name = alone ? name : NewVariable(name);
      Bind(std::exchange(name, value.name), value);
    }
  }
  Add(op);
  return op;
}

Streamed ChunkRewriter::Running(std::string name) const {
  return {.name = std::move(name), .kind = kRunning, .pooled_by = op_->Where()};
}

Timeline ChunkRewriter::Delayed(const Timeline& before, std::string like) {
  return {{sources_++}, true, before.resampling, std::move(like), before.input};
}

std::string ChunkRewriter::NewState(std::string_view role, const Tensor& row, bool on_host) {
  const Dims dims = row.dims().With(0, kUnknown);
  if (!HasOneOpenSize(dims)) Refuse("has rows whose shape the program does not declare");
  const Names results = op_->Writes();
  const auto used = std::ranges::find_if(results, [&](const auto& name) { return IsUsed(name); });
  const std::string owner = used != results.end() ? used->substr(0, used->find('@')) : op_->type;
  const std::string name = NewVariable(owner, {LoD::Empty(1), Tensor(row.dtype(), dims)});
  result_.states.push_back({owner, std::string(role), name, "", on_host});
  return name;
}

void ChunkRewriter::Keep(const std::string& state, const std::string& next) {
  std::ranges::find(result_.states, state, &ChunkProgram::State::kept)->next = next;
}

void ChunkRewriter::KeepRow(const std::string& state, const std::string& last,
                            const std::string& chunks) {
  Keep(state, Emit("@next_state", {{"Kept", {state}}, {"Last", {last}}, {"Like", {chunks}}}));
}

Names ChunkRewriter::Counts(const Streamed& rows) {
  Names& counts = counts_[rows.timeline.sources];
  if (!counts.empty()) return counts;
  const std::string kept = NewState("the count of rows", Tensor(DataType::kInt64, {1, 1}), true);
  counts = EmitAll("@count_rows", {{"Kept", {kept}}, {"X", {rows.name}}}, {}, {"Before", "Out"});
  Keep(kept, counts[1]);
  return counts;
}

Properties ChunkRewriter::PropertiesOf(const OpDesc& op) {
  return {op, [this](const std::string& name) { return ShapeOf(Find(name).name); },
          [this](const std::string& name) { return IsUsed(name); }};
}

void ChunkRewriter::Rewrite(const OpDesc& op) {
  op_ = &op;
  StandFor(op);
  if (Instantiate(op)->IsRandom()) Refuse("draws random numbers, which would depend on the cuts");
  Access access = AccessOf(program(), op);
  for (const std::string& name : access.writes) {
    if (!Overwrites(op, name) && op.type != "@scan") access.reads.insert(name);
  }
  Names operands;
  std::ranges::copy_if(access.reads, std::back_inserter(operands),
                       [&](const std::string& name) { return Find(name).kind != kShared; });
  if (operands.empty()) {
    for (const std::string& name : access.writes) values_.erase(name);
    return Add(op);
  }
  const bool has_rows =
      std::ranges::any_of(operands, [&](const auto& name) { return Find(name).kind == kRows; });
  if (const ChunkRule rule = IsBuiltIn(op.type) ? FindChunkRule(Unqualified(op.type)) : nullptr)
    return rule(*this, op);
  if (op.SubBlock()) Refuse("takes one decision for the whole batch");
  has_rows ? ApplyToRows(operands) : ApplyToSequences(operands);
}

void ChunkRewriter::ApplyToRows(const Names& operands) {
  const auto is_operand = [&](const auto& name) { return std::ranges::count(operands, name) > 0; };
  const Independence::Of independent = PropertiesOf(*op_).Independent(is_operand).of;
  if (independent == Independence::Of::kNothing)
    Refuse("is not known to keep the rows of a batch apart, and so might mix the streams");
  if (independent != Independence::Of::kRows && !IsRowWiseUnstated(*op_))
    Refuse("takes each sequence as a whole, as one that needs the future does");
  const bool counts_sequences = IsAmong(op_->type, {"fill_constant_batch_size_like"}) &&
                                ShapeOf(Find(operands[0]).name).NumLevels() > 0;

  // An operand keeps its own LoD, or lack of one, unless it has to wait.
  std::vector<Streamed> values;
  for (const std::string& name : operands) values.push_back(Find(name));
  if (std::ranges::any_of(values, [&](const Streamed& x) {
        return x.kind != kRows || x.timeline.sources != values[0].timeline.sources;
      })) {
    values = Aligned(operands);
  }
  OpDesc op = *op_;
  for (size_t k = 0; k < operands.size(); ++k) op.RenameInputs(operands[k], values[k].name);
  AddAs(op, counts_sequences ? Streamed{.kind = kPerSequence} : values[0]);
}

void ChunkRewriter::ApplyToSequences(const Names& operands) {
  if (!KeepsSequencesApart(*op_, operands))
    Refuse("is not known to keep the sequences of a batch apart, and so might mix the streams");
  OpDesc op = *op_;
  Streamed kind = {.kind = kPerSequence};
  for (const std::string& name : operands) {
    op.RenameInputs(name, Find(name).name);
    if (Find(name).kind == kRunning) kind = Find(name);
  }
  AddAs(op, kind);
}

// The sequences of such a value lie along its first open axis, as in [layers, -1, width].
bool ChunkRewriter::KeepsSequencesApart(const OpDesc& op, const Names& operands) {
  const auto is_operand = [&](const auto& name) { return std::ranges::count(operands, name) > 0; };
  const auto dims_of = [&](const std::string& name) { return ShapeOf(Find(name).name).dims(); };
  Properties properties = PropertiesOf(op);
  const auto outputs = properties.InferOutputs();
  const bool in_rows =
      std::ranges::all_of(operands, [&](const auto& name) { return dims_of(name)[0] == kUnknown; });
  if (in_rows && properties.Independent(is_operand).of != Independence::Of::kNothing) return true;

  const auto has_one_axis = [](const auto& output) { return HasOneOpenSize(output.second.dims()); };
  if (!std::ranges::all_of(outputs, has_one_axis)) return false;
  if (FormulasOf(op) || (IsAmong(op.type, {"matmul", "matmul_v2"}) && operands == op.Input("X") &&
                         dims_of(op.Input("Y")[0]).Product() != kUnknown)) {
    return true;
  }

  // An operator that only copies is tried on the numbers of the sequences.
  const std::unique_ptr<Operator> instance = Instantiate(op);
  int copied = 0;
  for (const InputSlot slot : instance->Copies()) copied += slot.size;
  const Names inputs = op.Reads();
  if (IsAmong(op.type, {"stack", "unstack", "unbind", "split"})) copied = std::ssize(op.Input("X"));
  Batch numbered;
  for (const std::string& name : inputs) {
    const Dims dims = dims_of(name);
    if (std::ranges::count(dims, kUnknown) != (is_operand(name) ? 1 : 0)) return false;
    numbered[name] = NumberedBySequence(dims);
  }
  if (copied != std::ssize(inputs)) return false;
  const Names names = op.Writes();
  const std::vector<LoDTensor> results =
      ComputeResults(op, Instantiate(op), [&](const auto& name) { return &numbered.at(name); });
  return std::ranges::all_of(outputs, [&](const auto& output) {
    const LoDTensor& got = results[std::ranges::find(names, output.first) - names.begin()];
    const LoDTensor wanted = NumberedBySequence(output.second.dims());
    return got.dims() == wanted.dims() &&
           std::ranges::equal(got.ToVector<int32_t>(), wanted.ToVector<int32_t>(),
                              [](int32_t a, int32_t b) { return a == b || a == 0; });
  });
}

void ChunkRewriter::Finish(const Names& fetches) {
  for (const std::string& name : fetches)
    result_.fetches.push_back((Find(name).kind == kRows ? Rows(name) : Find(name)).name);
}

}  // namespace lodflow
