#include "compiler/passes/pruning.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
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

// A fed variable that the program computes stands for the first value that it is given. A `feed`
// right after that definition kills it, so the definition is dead unless it has another result.
void InsertFeeds(ProgramDesc& program, const Names& feeds) {
  Ops& ops = program.blocks[0].ops;
  const NameSet inputs = AccessOfBlock(program, 0).reads_first;
  for (const std::string& name : feeds) {
    if (inputs.contains(name)) continue;
    const auto writer = std::ranges::find_if(
        ops, [&](const OpDesc& op) { return AccessOf(program, op).writes.contains(name); });
    if (writer != ops.end()) ops.insert(writer + 1, {"feed", {}, {{"Out", {name}}}});
  }
}

void KeepWhatLeadsTo(ProgramDesc& program, const Names& feeds, const Names& fetches) {
  InsertFeeds(program, feeds);
  const UseDef use_def(program);
  const LiveOperators live(use_def, {fetches.begin(), fetches.end()},
                           LiveOperators::Keep::kReachingDefinitions);
  Ops& ops = program.blocks[0].ops;
  for (size_t i = 1; i < ops.size(); ++i) {
    if (!ops[i].IsFeedOrFetch() || ops[i - 1].IsFeedOrFetch()) continue;
    LODFLOW_CHECK(!live.Contains({0, i - 1}),
                  "cannot feed '{}': {} computes it, and is needed for another result",
                  ops[i].Writes()[0], ops[i - 1].Where());
  }
  live.Sweep(program);
  std::erase_if(ops, [](const OpDesc& op) { return op.IsFeedOrFetch(); });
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
  Ops& ops = pruned.blocks[0].ops;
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
