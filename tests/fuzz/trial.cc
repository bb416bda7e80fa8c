#include "tests/fuzz/trial.h"

#include "framework/io/bytes.h"
#include "framework/io/program_io.h"
#include "framework/io/tensor_io.h"

namespace lodflow::test {
namespace {

std::string TakeString(std::string_view& bytes) {
  return std::string(Take(bytes, Take<uint32_t>(bytes)));
}

void PutString(const std::string& text, std::string& bytes) {
  Put(static_cast<uint32_t>(text.size()), bytes);
  bytes += text;
}

std::string Listed(const std::vector<Slot>& slots) {
  Names items;
  for (const Slot& slot : slots)
    items.push_back(Format("{}=[{}]", slot.name, Join(slot.arguments)));
  return Join(items);
}

// Unlike inspect_program's listing, this takes a program that is wrong in any way.
std::string Listed(const BlockDesc& block) {
  std::string text;
  for (const VarDesc& var : block.vars()) {
    text += Format("  {} {}", var.persistable ? "param" : "var", var.name);
    if (var.dims.rank() > 0) text += Format(": {} {}, {}", var.dtype, var.dims, var.lod_level);
    text += var.stop_gradient ? ", stop\n" : "\n";
  }
  for (const OpDesc& op : block.ops) {
    text += Format("  {} = {}({}", Listed(op.outputs), op.type, Listed(op.inputs));
    for (const auto& [name, value] : op.attrs) text += Format(", {}={}", name, value);
    text += ")\n";
  }
  return text;
}

}  // namespace

Trial Trial::Parse(std::string_view bytes) {
  Trial trial = {.program = ParseProgram(TakeString(bytes))};
  trial.goal = Take<Goal>(bytes);
  trial.optimizer = TakeString(bytes);
  for (auto count = Take<uint32_t>(bytes); count > 0; --count)
    trial.fetches.push_back(TakeString(bytes));
  LODFLOW_CHECK(!trial.fetches.empty(), "nothing is fetched");
  while (!bytes.empty()) {
    const std::string name = TakeString(bytes);
    trial.feeds[name] = ReadLoDTensor(bytes);
  }
  return trial;
}

std::string Trial::Serialize() const {
  std::string bytes;
  PutString(SerializeProgram(program), bytes);
  Put(goal, bytes);
  PutString(optimizer, bytes);
  Put(static_cast<uint32_t>(fetches.size()), bytes);
  for (const std::string& name : fetches) PutString(name, bytes);
  for (const auto& [name, tensor] : feeds) {
    PutString(name, bytes);
    WriteLoDTensor(tensor, bytes);
  }
  return bytes;
}

Batch Trial::Run(const Model& model) const {
  if (goal == Goal::kPredict) return model.Run(fetches)(feeds);
  if (goal == Goal::kEvaluate) return model.Evaluate(fetches)(feeds);
  Names wanted = fetches;
  for (const auto& [name, tensor] : feeds) {
    const VarDesc* var = program.blocks[0].FindVar(name);
    if (!IsFloat(tensor.dtype()) || var == nullptr || var->stop_gradient) continue;
    wanted.push_back(goal == Goal::kMinimize ? name : GradientName(name));
  }
  if (goal == Goal::kDifferentiate) return model.Differentiate(fetches[0], wanted)(feeds);
  const double clip_norm = optimizer == "momentum" || optimizer == "lazy_adam" ? 0.5 : 0;
  return model.Minimize(fetches[0], {optimizer, 0.01, clip_norm}, wanted)(feeds);
}

Batch Trial::Values(const Names& names) const {
  return Model(program, {.threads = 1, .optimize = false}).Run(names)(feeds);
}

void Trial::Feed(const std::string& name, const LoDTensor& value) {
  feeds[name] = value;
  BlockDesc& block = program.blocks[0];
  VarDesc& var =
      block.FindVar(name) ? *block.FindVar(name) : block.AddVar({.name = name, .dims = {kUnknown}});
  Dims dims = value.dims();
  for (int axis = 0; axis < std::min(dims.rank(), var.dims.rank()); ++axis) {
    if (var.dims[axis] == kUnknown) dims[axis] = kUnknown;
  }
  var.kind = VarDesc::Kind::kTensor;
  var.dtype = value.dtype();
  var.dims = dims;
  var.lod_level = value.NumLevels();
}

std::string Trial::NewName() const {
  NameSet taken;
  for (const BlockDesc& block : program.blocks) {
    for (const VarDesc& var : block.vars()) taken.insert(var.name);
    for (const OpDesc& op : block.ops) {
      for (const std::string& name : op.Writes()) taken.insert(name);
    }
  }
  for (int number = 0;; ++number) {
    std::string name = Format("{}_", number);
    const auto next = taken.lower_bound(name);
    if (next == taken.end() || !next->starts_with(name)) return name;
  }
}

std::string ToString(const Trial& trial) {
  constexpr const char* kGoals[] = {"predict", "evaluate", "differentiate", "minimize"};
  std::string text;
  int index = 0;
  for (const BlockDesc& block : trial.program.blocks)
    text += Format("block {}\n{}", index++, Listed(block));
  for (const auto& [name, tensor] : trial.feeds) {
    text += Format("{} is {} {}, LoD {}", name, tensor.dtype(), tensor.dims(), tensor.lod());
    text += tensor.numel() > 0 && tensor.numel() <= 12 ? Format(": {}\n", tensor) : "\n";
  }
  return text + Format("{} {}, with {}\n", kGoals[static_cast<int>(trial.goal) % 4],
                       Join(trial.fetches), trial.optimizer);
}

}  // namespace lodflow::test
