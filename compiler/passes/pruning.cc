#include "compiler/passes/pruning.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/suggestion.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

void SetIsTest(OpDesc& op) {
  if (op.IsFeedOrFetch()) return;
  const std::vector<Schema::AttrSpec> attrs = OperatorInfo(op.type).schema().attrs;
  if (std::ranges::count(attrs, "is_test", &Schema::AttrSpec::name) != 0)
    op.SetAttr("is_test", true);
}

// The variables whose old value `op` is sure to make useless.
Names Overwritten(const OpDesc& op) {
  Names names;
  const auto instance = Instantiate(op);
  for (int i = 0; i < std::ssize(instance->arguments()); ++i) {
    const Schema::SlotSpec& slot = instance->SlotOf(i);
    if (slot.is_output && !slot.Is(kUpdated)) names.push_back(instance->arguments()[i].name);
  }
  return names;
}

// A fed variable that the program computes stands for the first value that it is given.
std::multimap<size_t, std::string> ReplacedByFeeds(const ProgramDesc& program, const Names& feeds) {
  const std::vector<OpDesc>& ops = program.blocks[0].ops;
  const NameSet inputs = AccessOfBlock(program, 0).reads_first;
  std::multimap<size_t, std::string> replaced;
  for (const std::string& name : feeds) {
    if (inputs.contains(name)) continue;
    const auto writer = std::ranges::find_if(
        ops, [&](const OpDesc& op) { return AccessOf(program, op).writes.contains(name); });
    replaced.emplace(writer - ops.begin(), name);
  }
  return replaced;
}

void KeepWhatLeadsTo(ProgramDesc& program, const Names& feeds, const Names& fetches) {
  const auto replaced = ReplacedByFeeds(program, feeds);
  std::vector<OpDesc>& ops = program.blocks[0].ops;
  std::vector<OpDesc> kept;
  NameSet needed(fetches.begin(), fetches.end());
  for (size_t i = ops.size(); i-- > 0;) {
    const auto [fed, end] = replaced.equal_range(i);
    std::for_each(fed, end, [&](const auto& entry) { needed.erase(entry.second); });
    const Access access = AccessOf(program, ops[i]);
    if (std::ranges::none_of(access.writes, [&](auto& name) { return needed.contains(name); })) {
      continue;
    }
    LODFLOW_CHECK(fed == end, "cannot feed '{}': {} computes it, and is needed for another result",
                  fed->second, ops[i].Where());
    for (const std::string& name : Overwritten(ops[i])) needed.erase(name);
    needed.insert(access.reads.begin(), access.reads.end());
    kept.push_back(ops[i]);
  }
  ops.assign(kept.rbegin(), kept.rend());
}

// What a file declares of a computed variable may be wrong, and now comes to count.
void DeclareAsInput(const ProgramDesc& whole, ShapeInference& inference, const std::string& name,
                    ProgramDesc& pruned) {
  VarDesc* var = pruned.blocks[0].FindVar(name);
  LODFLOW_CHECK(var != nullptr, "cannot feed '{}': block 0 has no such variable{}", name,
                Suggestion(name, whole.blocks[0]));
  const Variable& value = inference.Overall(0, name);
  LODFLOW_CHECK(value.Holds<Tensor>(), "cannot feed '{}': it is {}", name, value.TypeName());
  var->dtype = value.Get<Tensor>().dtype();
  var->dims = value.Get<Tensor>().dims();
  var->lod_level = value.Get<LoDTensor>().NumLevels();
}

void RemoveUnusedVariables(ProgramDesc& program) {
  NameSet used;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    for (const Names& names : {op.Reads(), op.Writes()}) used.insert(names.begin(), names.end());
  });
  for (BlockDesc& block : program.blocks) {
    for (VarDesc& var : block.TakeVars()) {
      if (used.contains(var.name)) block.AddVar(std::move(var));
    }
  }
}

}  // namespace

ProgramDesc InEvalMode(ProgramDesc program) {
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) { SetIsTest(op); });
  return program;
}

ProgramDesc EvalProgram(ProgramDesc program, const Names& feeds, const Names& fetches) {
  std::erase_if(program.blocks[0].ops, [](const OpDesc& op) { return op.IsFeedOrFetch(); });
  RemoveBackward(program);
  program = InEvalMode(std::move(program));
  KeepWhatLeadsTo(program, feeds, fetches);
  RemoveUnusedBlocks(program);
  return program;
}

ProgramDesc InferenceProgram(const ProgramDesc& program, Names feeds, const Names& fetches) {
  LODFLOW_CHECK(!fetches.empty(), "there is nothing to fetch");
  ProgramDesc pruned = EvalProgram(program, feeds, fetches);
  std::vector<OpDesc>& ops = pruned.blocks[0].ops;
  for (const std::string& name : fetches) ops.push_back({"fetch", {{"X", {name}}}});
  if (feeds.empty()) feeds = InputsOf(pruned);

  ShapeInference inference(program);
  inference.InferBlock(0);
  for (int i = 0; i < std::ssize(feeds); ++i) {
    LODFLOW_CHECK(std::ranges::count(feeds, feeds[i]) == 1, "'{}' is fed twice", feeds[i]);
    DeclareAsInput(program, inference, feeds[i], pruned);
    ops.insert(ops.begin() + i, {"feed", {}, {{"Out", {feeds[i]}}}});
  }
  Names missing = InputsOf(pruned);
  std::erase_if(missing, [&](const auto& name) { return std::ranges::count(feeds, name) != 0; });
  LODFLOW_CHECK(missing.empty(), "the fetches need more feeds: {}", Join(missing));
  RemoveUnusedVariables(pruned);
  Verify(pruned);
  return pruned;
}

}  // namespace lodflow
