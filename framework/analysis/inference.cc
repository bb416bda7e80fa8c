#include "framework/analysis/inference.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

using Kind = VarDesc::Kind;

Dims AbstractDims(const Dims& declared, int levels) {
  if (levels > 0) return declared.AtLeast1D().With(0, kUnknown);
  return declared.is_set() ? declared : Dims{1};
}

LoDTensor AbstractTensor(DataType dtype, const Dims& dims, int levels) {
  return {LoD::Empty(levels), Tensor(dtype, AbstractDims(dims, levels))};
}

void Declare(const Variable& value, VarDesc& var) {
  const LoDTensor* tensor = nullptr;
  if (value.Holds<LoDTensor>()) {
    var.kind = Kind::kTensor;
    tensor = &value.Get<LoDTensor>();
  } else if (value.Holds<TensorArray>()) {
    var.kind = Kind::kArray;
    tensor = &value.Get<TensorArray>().prototype;
  } else if (value.IsSet()) {
    var.kind = value.Holds<RankTable>() ? Kind::kRankTable : Kind::kStepScopes;
  }
  if (tensor == nullptr) return;
  var.dtype = tensor->dtype();
  var.dims = tensor->dims();
  var.lod_level = tensor->NumLevels();
}

}  // namespace

Variable AbstractValue(const VarDesc& var) {
  Variable value;
  Within(Format("variable '{}'", var.name), [&] {
    if (var.kind == Kind::kTensor) value.Set(AbstractTensor(var.dtype, var.dims, var.lod_level));
    if (var.kind != Kind::kArray) return;
    auto* array = value.GetMutable<TensorArray>();
    if (var.dims.rank() > 0) array->prototype = AbstractTensor(var.dtype, var.dims, var.lod_level);
  });
  return value;
}

LoDTensor EitherOf(const LoDTensor& a, const LoDTensor& b) {
  if (!a.dims().is_set()) return b;
  if (!b.dims().is_set()) return a;
  Dims dims = b.dims();
  for (int axis = 0; a.dims().rank() == dims.rank() && axis < dims.rank(); ++axis) {
    if (a.dims()[axis] != dims[axis]) dims[axis] = kUnknown;
  }
  const DataType dtype = IsFloat(a.dtype()) && !IsFloat(b.dtype()) ? a.dtype() : b.dtype();
  return AbstractTensor(dtype, dims, std::max(a.NumLevels(), b.NumLevels()));
}

Variable EitherOf(const Variable& a, const Variable& b) {
  Variable either = b.IsSet() ? b : a;
  if (a.Holds<LoDTensor>() && b.Holds<LoDTensor>()) {
    either.Set(EitherOf(a.Get<LoDTensor>(), b.Get<LoDTensor>()));
  } else if (a.Holds<TensorArray>() && b.Holds<TensorArray>()) {
    either.GetMutable<TensorArray>()->prototype =
        EitherOf(a.Get<TensorArray>().prototype, b.Get<TensorArray>().prototype);
  }
  return either;
}

void CheckAgainstDeclaration(const LoDTensor& tensor, const VarDesc& var, bool any_lod) {
  tensor.raw_data();
  tensor.CheckFits(tensor.lod());  // Resize may have left the LoD behind.
  if (var.kind == Kind::kUnspecified) return;
  LODFLOW_CHECK(var.kind == Kind::kTensor, "it is not declared as a tensor of a supported type");
  LODFLOW_CHECK(tensor.dtype() == var.dtype, "it is {}, but is declared as {}", tensor.dtype(),
                var.dtype);
  const Dims declared = AbstractDims(var.dims, var.lod_level);
  const bool one_number = tensor.dims().is_scalar() && declared == Dims{1};
  LODFLOW_CHECK(one_number || MayEqual(tensor.dims(), declared),
                "it has the shape {}, but is declared as {}", tensor.dims(), declared);
  LODFLOW_CHECK(any_lod || tensor.NumLevels() == var.lod_level,
                "it has {}, but is declared with lod_level {}",
                tensor.lod().empty() ? "no LoD" : Format("{} LoD level(s)", tensor.NumLevels()),
                var.lod_level);
}

void ShapeInference::Entry::AddCurrentToOverall() {
  if (current.Holds<LoDTensor>() && overall.Holds<LoDTensor>()) {
    const auto& a = current.Get<LoDTensor>();
    const auto& b = overall.Get<LoDTensor>();
    const bool known = a.dims().is_set() && b.dims().is_set();
    mixed |= known && (a.dtype() != b.dtype() || a.dims().rank() != b.dims().rank());
  }
  overall = EitherOf(overall, current);
}

ShapeInference::Entry& ShapeInference::Find(int block, const std::string& name) {
  const int owner = OwnerOf(program_, block, name);
  const auto [entry, fresh] = entries_.try_emplace({owner, name});
  if (fresh && owner >= 0)
    entry->second.current = AbstractValue(*program_.blocks[owner].FindVar(name));
  return entry->second;
}

const Variable& ShapeInference::Overall(int block, const std::string& name) {
  const Entry& entry = Find(block, name);
  return entry.overall.IsSet() ? entry.overall : entry.current;
}

Variable ShapeInference::ValueToRead(int block, const std::string& name) {
  Entry& entry = Find(block, name);
  // A gradient that nothing has written is zero, in the shape of its variable.
  if (const auto forward = ForwardName(name); forward && !entry.overall.IsSet()) {
    const Variable& like = Overall(block, *forward);
    if (like.IsSet()) entry.current = like;
  }
  entry.AddCurrentToOverall();
  return entry.current.IsSet() || !ForwardName(name) ? entry.current : entry.overall;
}

void ShapeInference::InferBlock(int block) {
  for (const OpDesc& op : program_.blocks[block].ops) {
    if (!op.IsFeedOrFetch()) InferOp(block, op);
  }
}

void ShapeInference::InferOp(int block, const OpDesc& desc) {
  const std::unique_ptr<Operator> op = Instantiate(desc);
  const int count = static_cast<int>(op->arguments().size());
  std::vector<Variable> values(count);
  std::vector<int> positions(count, -1);
  std::vector<const VarDesc*> declarations(count);
  std::vector<int> read;
  try {
    for (int i = 0; i < count; ++i) {
      const std::string& name = op->arguments()[i].name;
      const Schema::SlotSpec& slot = op->SlotOf(i);
      if (name.empty()) continue;
      positions[i] = i;
      declarations[i] = FindVar(program_, block, name);
      if (slot.is_output) {
        // What was only declared is no old value.
        if (slot.Is(kUpdated) && Find(block, name).overall.IsSet())
          values[i] = Current(block, name);
        continue;
      }
      values[i] = ValueToRead(block, name);
      LODFLOW_CHECK(
          values[i].IsSet() || slot.Is(kMayBeUnset) || (slot.Is(kUnsetIsZero) && ForwardName(name)),
          "input {} reads '{}', which no earlier operator writes and which is not "
          "declared as a tensor of a supported type{}",
          slot.name, name, Suggestion(name, program_.blocks[block]));
      if (!slot.Is(kMayBeScalar) && IsScalar(values[i]))
        values[i].GetMutable<Tensor>()->Resize({1});
      read.push_back(i);
    }
    Context ctx(*op, positions.data(), values.data());
    ctx.declarations_ = declarations.data();
    ctx.lod_may_come_ = fluids_;
    op->InferShape(ctx);
  } catch (const Error& error) {
    std::vector<std::pair<std::string, std::string>> inputs;
    inputs.reserve(read.size());
    for (const int i : read)
      inputs.emplace_back(Format("{} '{}'", op->SlotOf(i).name, op->arguments()[i].name),
                          Describe(values[i]));
    throw Error(Explain(error.what(), desc, inputs));
  }
  if (const std::optional<int> sub = desc.SubBlock()) InferSubBlock(block, *sub);
  for (int i = 0; i < count; ++i) {
    if (positions[i] < 0 || !op->SlotOf(i).is_output) continue;
    const std::string& name = op->arguments()[i].name;
    Entry& entry = Find(block, name);
    // A gradient flows through a variable, or does not, by its kind.
    LODFLOW_CHECK(
        !values[i].IsSet() || !entry.overall.IsSet() || ForwardName(name) ||
            values[i].TypeName() == entry.overall.TypeName(),
        "{}: it writes {} to '{}', which also holds {}; a variable holds one kind of value",
        desc.Where(), values[i].TypeName(), name, entry.overall.TypeName());
    entry.current = values[i];
    entry.AddCurrentToOverall();
  }
}

// The block may run any number of times, so what it writes is widened until nothing changes.
void ShapeInference::InferSubBlock(int block, int sub_block) {
  const Access access = AccessOfBlock(program_, sub_block);
  // Widening only forgets sizes, so it ends soon, unless a type or rank changes on every step.
  constexpr int kMaxRounds = 16;
  // The rounds of nested loops multiply, so a whole nest has a budget too.
  if (block == 0) rounds_left_ = 1024 * (16 + std::ssize(program_.blocks));
  bool changed = true;
  for (int round = 0; changed && round < kMaxRounds; ++round) {
    LODFLOW_CHECK(--rounds_left_ != 0,
                  "block {}: loops that change shapes nest too deeply to be checked", sub_block);
    std::map<std::string, Variable> before;
    for (const std::string& name : access.writes) {
      const Entry& entry = Find(block, name);
      if (access.reads_first.contains(name) || entry.overall.IsSet()) before[name] = entry.current;
    }
    InferBlock(sub_block);
    changed = false;
    for (const auto& [name, old] : before) {
      Variable& value = Find(block, name).current;
      value = EitherOf(old, value);
      changed |= access.reads_first.contains(name) && Describe(value) != Describe(old);
    }
  }
}

void ShapeInference::Assume(int block, const std::string& name, const LoDTensor& abstract) {
  Entry& entry = Find(block, name);
  entry.current.Set(abstract);
  entry.AddCurrentToOverall();
}

void ShapeInference::Widen(int block, const NameSet& names) {
  for (const std::string& name : names) Find(block, name).current = Overall(block, name);
}

void ShapeInference::FillDeclarations(ProgramDesc& program) {
  ShapeInference inference(program);
  inference.InferBlock(0);
  for (const auto& [key, entry] : inference.entries_) {
    VarDesc* var = key.first >= 0 ? program.blocks[key.first].FindVar(key.second) : nullptr;
    if (var != nullptr && var->kind == Kind::kUnspecified) Declare(entry.overall, *var);
  }
}

std::string Explain(const std::string& message, const OpDesc& desc,
                    const std::vector<std::pair<std::string, std::string>>& inputs) {
  constexpr size_t kShown = 8;
  Names shown;
  for (const auto& [input, contents] : inputs) {
    if (shown.size() < kShown) shown.push_back(Format("{} is {}", input, contents));
  }
  if (inputs.size() > kShown) shown.emplace_back("...");
  const std::string text = Format("{}: {}", desc.Where(), message);
  return shown.empty() ? text : Format("{} ({})", text, Join(shown, "; "));
}

}  // namespace lodflow
