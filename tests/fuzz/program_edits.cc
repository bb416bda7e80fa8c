#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "tests/fuzz/edits.h"
#include "tests/fuzz/samples.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

void Rename(Trial& trial, const std::function<std::string(const std::string&)>& renamed) {
  const auto rename = [&](Names& names) {
    for (std::string& name : names) name = name == kEmptyName ? name : renamed(name);
  };
  for (BlockDesc& block : trial.program.blocks) {
    for (VarDesc& var : block.TakeVars()) {
      var.name = renamed(var.name);
      block.AddVar(var);
    }
    for (OpDesc& op : block.ops) {
      for (Slot& slot : op.inputs) rename(slot.arguments);
      for (Slot& slot : op.outputs) rename(slot.arguments);
      for (auto& [name, value] : op.attrs) {
        if (value.IsList()) rename(value.strings);
      }
    }
  }
  rename(trial.fetches);
  for (auto& [name, tensor] : std::exchange(trial.feeds, {})) trial.feeds[renamed(name)] = tensor;
}

void DropFeed(Trial& trial, const std::string& name) {
  trial.feeds.erase(name);
  BlockDesc& block = trial.program.blocks[0];
  for (const VarDesc& var : block.TakeVars()) {
    if (var.name != name) block.AddVar(var);
  }
}

// Adds the declarations and the inner blocks of `part`, and returns the operators of its block 0.
std::vector<OpDesc> Adopt(ProgramDesc& program, ProgramDesc part) {
  const int shift = static_cast<int>(program.blocks.size()) - 1;
  for (BlockDesc& block : part.blocks) {
    for (OpDesc& op : block.ops) {
      if (op.SubBlock()) op.SetAttr("sub_block", Attribute::Block(*op.SubBlock() + shift));
    }
  }
  for (const VarDesc& var : part.blocks[0].vars()) program.blocks[0].AddVar(var);
  program.blocks.insert(program.blocks.end(), part.blocks.begin() + 1, part.blocks.end());
  return part.blocks[0].ops;
}

// Puts a script around the operators [first, last) of a block. They take the place of its `body()`.
// Its names that start with $ are new, and the result is what then stands for that sign.
std::string Surround(Trial& trial, int block, Range range, const std::string& script,
                     const Batch& feeds) {
  std::string prefix = trial.NewName();
  Trial frame = {Script(script, feeds), feeds};
  Rename(frame, [&](const std::string& name) {
    return name.starts_with('$') ? prefix + name.substr(1) : name;
  });
  std::vector<OpDesc> around = Adopt(trial.program, frame.program);
  trial.feeds.merge(frame.feeds);

  std::vector<OpDesc>& ops = trial.program.blocks[block].ops;
  std::vector<OpDesc>& inner = trial.program.blocks.back().ops;
  const auto place = inner.erase(std::ranges::find(inner, "body", &OpDesc::type));
  inner.insert(place, ops.begin() + range.begin, ops.begin() + range.end);
  ops.insert(ops.erase(ops.begin() + range.begin, ops.begin() + range.end), around.begin(),
             around.end());
  return prefix;
}

int Likeness(const LoDTensor& a, const LoDTensor& b) {
  return 4 * (IsFloat(a.dtype()) == IsFloat(b.dtype())) + 2 * (a.dims().rank() == b.dims().rank()) +
         2 * (a.lod().empty() || !b.lod().empty()) + (a.NumLevels() == b.NumLevels());
}

// The feed of `second` that is most like `value`, and how much.
std::pair<int, std::string> BestFeed(const Trial& second, const LoDTensor& value, Dice& dice) {
  std::pair<int, std::string> best;
  for (const auto& [name, tensor] : second.feeds)
    best = std::max(best, {4 * Likeness(tensor, value) + int(dice.Between(0, 3)), name});
  return best;
}

}  // namespace

void Chain(Trial& trial, Dice& dice) {
  Trial second = AnyCase(dice);
  const bool appends = !dice.OneIn(4);
  if (!appends) std::swap(trial, second);
  const std::string link = Pick(trial.fetches, dice);
  const LoDTensor value = trial.Values({link}).at(link);
  for (int tries = 0; appends && tries < 5 && BestFeed(second, value, dice).first < 32; ++tries)
    second = AnyCase(dice);
  const std::string input = BestFeed(second, value, dice).second;
  LODFLOW_CHECK(!input.empty(), "the second program has no feed");

  Refit(second, input, value, dice);
  DropFeed(second, input);
  const std::string prefix = trial.NewName();
  Rename(second, [&](const std::string& name) { return name == input ? link : prefix + name; });
  std::ranges::move(Adopt(trial.program, second.program),
                    std::back_inserter(trial.program.blocks[0].ops));
  trial.feeds.merge(second.feeds);
  if (!dice.OneIn(4)) trial.fetches.clear();
  trial.fetches.insert(trial.fetches.begin(), second.fetches.begin(), second.fetches.end());
  trial.goal = std::max(trial.goal, second.goal);
}

void Enclose(Trial& trial, Dice& dice) {
  const int block = static_cast<int>(dice.Between(0, std::ssize(trial.program.blocks) - 1));
  const int64_t count = std::ssize(trial.program.blocks[block].ops);
  const int64_t first = dice.OneIn(2) ? 0 : dice.Between(0, count);
  const Range range = {first, dice.OneIn(2) ? count : dice.Between(first, count)};
  // A result that is only used inside would belong to the inner block.
  for (const std::string& name : trial.fetches) {
    if (!trial.program.blocks[0].FindVar(name)) trial.program.blocks[0].AddVar({name});
  }
  const char* script = dice.OneIn(3) ? R"(
      $yes = cast($n, out_dtype=0)
      conditional_block(Cond=$yes, is_scalar_condition=true) { body() })"
                                     : R"(
      $i = fill_constant(shape=[1], dtype=3); $more = less_than($i, $n)
      while($more) { body(); $i = increment($i); $more = less_than($i, $n) })";
  const std::vector<int64_t> times = {dice.Among({0, 1, 1, 2, 2, 3})};
  Surround(trial, block, range, script, {{"$n", LoDTensor::FromValues(times, {1})}});
}

void MakeItAStep(Trial& trial, Dice& dice) {
  const std::string output = Pick(trial.fetches, dice);
  const LoDTensor result = trial.Values({output}).at(output);
  const std::string input = Pick(trial.feeds, dice).first;
  const LoDTensor lead = trial.feeds[input];
  const std::vector<int64_t> cuts = AnyOffsets(lead.NumItems(), dice);

  Batch feeds;
  std::string before;
  std::string step;
  for (const auto& [name, tensor] : Batch(trial.feeds)) {
    const VarDesc* var = trial.program.blocks[0].FindVar(name);
    const bool alike = var && var->dims[0] == kUnknown && tensor.NumItems() == lead.NumItems();
    if (name != input && (!alike || dice.OneIn(6))) continue;
    LoD::Lists offsets = OffsetsOf(tensor.lod());
    offsets.insert(offsets.begin(), cuts);
    feeds["$all" + name] = {LoD::FromOffsets(offsets), tensor};
    before += Format("$steps{0} = lod_tensor_to_array($all{0}, $table)\n", name);
    step += Format("{0} = read_from_array(X=$steps{0}, I=$t)\n", name);
    DropFeed(trial, name);
  }
  // With a state, the operators cannot all leave the loop.
  std::string update;
  if (lead.lod().empty() && IsFloat(lead.dtype()) && !dice.OneIn(3)) {
    feeds["$h0"] = Reshaped(lead, lead.dims().With(0, std::ssize(cuts) - 1), {}, dice);
    before += "$h = reorder_lod_tensor_by_rank($h0, $table)";
    step += Format("$kept = shrink_rnn_memory($h, $table, $t); {0} = sum([{0} $kept])", input);
    const bool recurs = result.dims() == lead.dims() && result.dtype() == lead.dtype();
    update = Format("$h = tanh({})", recurs && !dice.OneIn(3) ? output : input);
  }
  const std::string script = Format(R"(
      $table = lod_rank_table($all{}); $n = max_sequence_len($table); {}
      $t = fill_constant(shape=[1], dtype=3); $more = less_than($t, $n)
      while($more) {{
        {}; body(); {}
        $ys = write_to_array(X={}, I=$t); $t = increment($t); $more = less_than($t, $n)
      }}
      $y = array_to_lod_tensor($ys, $table))",
                                    input, before, step, update, output);
  const Range all = {0, std::ssize(trial.program.blocks[0].ops)};
  trial.fetches = {Surround(trial, 0, all, script, feeds) + "y"};
}

void IsolateAGradient(Trial& trial, Dice& dice) {
  ProgramDesc& program = trial.program;
  LODFLOW_CHECK(program.blocks.size() == 1, "the gradients of blocks have no written form");
  Verify(program);
  AppendBackward(program, {.loss = Pick(trial.fetches, dice),
                           .wanted = RealFeeds(trial.feeds),
                           .feeds = NamesOf(trial.feeds)});
  std::vector<OpDesc>& ops = program.blocks[0].ops;
  std::vector<int64_t> gradients;
  for (int64_t i = 0; i < std::ssize(ops); ++i) {
    if (ops[i].type.ends_with("_grad")) gradients.push_back(i);
  }
  ops.resize(Pick(gradients, dice) + 1);
  const OpDesc op = ops.back();
  ops.pop_back();
  const Batch values = trial.Values(op.Reads());

  trial = {.fetches = op.Writes()};
  trial.program.blocks[0].ops = {op};
  for (const auto& [name, tensor] : values) trial.Feed(name, tensor);
}

}  // namespace lodflow::test
