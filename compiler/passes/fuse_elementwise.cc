// A group grows backwards from its last operator, the root, and runs where that one stood.
#include "compiler/passes/fuse_elementwise.h"

#include <algorithm>
#include <map>

#include "compiler/analysis/dense_floats.h"
#include "compiler/analysis/formulas_of.h"
#include "framework/analysis/blocks.h"
#include "framework/origin.h"
#include "operators/fusion/fusion.h"
#include "operators/math/formula.h"

namespace lodflow {
namespace {

// A variable as it is broadcast to the root's result. Shapes that meet at their ends land on the
// same axes by any route, and share a frame. An `axis` gives each input a new one.
struct Use {
  std::string name;
  int frame = 0;

  bool operator==(const Use&) const = default;
};

struct Member {
  const OpDesc* op;
  Formulas formulas;
  Use result;
  std::vector<Use> inputs;
};

// The members, by their position in the block.
using Group = std::map<int, Member>;

// The inputs that no member computes.
std::vector<Use> OperandsOf(const Group& group) {
  std::vector<Use> operands;
  std::vector<Use> known;
  for (const auto& [position, member] : group) {
    for (const Use& input : member.inputs) {
      if (std::ranges::count(known, input) != 0) continue;
      operands.push_back(input);
      known.push_back(input);
    }
    known.push_back(member.result);
  }
  return operands;
}

// The gradient has one more operand, and holds no more values than it has instructions.
bool FitsOneExpression(const Group& group) {
  size_t instructions = 0;
  for (const auto& [position, member] : group) {
    instructions += member.formulas.value.instructions().size();
    for (const Expression& derivative : member.formulas.derivatives) {
      instructions += derivative.instructions().size() + 1;
    }
  }
  return instructions <= Expression::kMaxRegisters && OperandsOf(group).size() < kMaxOperands;
}

// The chain rule, over the members' own derivatives. `values` are numbered as in Fusion.
Expression Differentiate(const Group& group, const Fusion& fusion,
                         const std::vector<Symbol>& values) {
  std::vector<std::optional<Symbol>> gradients(values.size());
  gradients.back() = Symbol::Input(fusion.operands);
  int n = static_cast<int>(values.size()) - 1;
  for (auto member = group.rbegin(); member != group.rend(); ++member, --n) {
    const Fusion::Member& link = fusion.members[n - fusion.operands];
    std::vector<Symbol> arguments = {values[link.x], values[n], *gradients[n]};
    if (link.y >= 0) arguments.insert(arguments.begin() + 1, values[link.y]);
    for (size_t k = 0; k < member->second.inputs.size(); ++k) {
      const Symbol part = Substitute(member->second.formulas.derivatives[k], arguments)[0];
      std::optional<Symbol>& total = gradients[k == 0 ? link.x : link.y];
      total = total ? *total + part : part;
    }
  }
  std::vector<Symbol> results;
  results.reserve(fusion.operands);
  for (int k = 0; k < fusion.operands; ++k) results.push_back(*gradients[k]);
  return Expression(results);
}

OpDesc Merge(const Group& group) {
  std::vector<Use> uses = OperandsOf(group);
  Fusion fusion = {static_cast<int>(uses.size())};
  std::vector<Symbol> values;
  values.reserve(uses.size() + group.size());
  for (int k = 0; k < fusion.operands; ++k) values.push_back(Symbol::Input(k));
  Names types;
  Names places;
  for (const auto& [position, member] : group) {
    std::array<int, 2> numbers = {-1, -1};
    std::vector<Symbol> arguments;
    for (size_t k = 0; k < member.inputs.size(); ++k) {
      numbers.at(k) = static_cast<int>(std::ranges::find(uses, member.inputs[k]) - uses.begin());
      arguments.push_back(values[numbers.at(k)]);
    }
    const int axis = numbers[1] < 0 ? -1 : AttrOf(*member.op, "axis", -1);
    fusion.members.push_back({numbers[0], numbers[1], axis});
    values.push_back(Substitute(member.formulas.value, arguments)[0]);
    uses.push_back(member.result);
    types.push_back(member.op->type);
    places.push_back(member.op->Where());
  }
  fusion.value = Expression(values.back());
  fusion.gradients = Differentiate(group, fusion, values);

  Names names;
  std::ranges::transform(uses, std::back_inserter(names), &Use::name);
  OpDesc fused = {"@fused",
                  {{"X", {names.begin(), names.begin() + fusion.operands}}},
                  {{"Out", {names.back()}}},
                  {{"code", fusion.Encoded()}, {"types", types}, {"op_values", names}}};
  fused.SetAttr(kStandsFor, Join(places, " and "));
  fused.origin = group.rbegin()->second.op->origin;
  return fused;
}

class Fuser {
 public:
  Fuser(ProgramDesc& program, NameSet kept)
      : program_(program), kept_(std::move(kept)), shapes_(DenseFloats(program)) {
    for (const BlockDesc& block : program.blocks) {
      for (const VarDesc& var : block.vars()) {
        if (var.persistable || var.stop_gradient) kept_.insert(var.name);
      }
      for (const OpDesc& op : block.ops) {
        for (const std::string& name : op.Writes()) ++writes_[name];
        // A gradient that is not set takes its shape from its variable.
        for (const std::string& name : op.Reads()) ++reads_[ForwardName(name).value_or(name)];
      }
    }
  }

  void Fuse(BlockDesc& block) {
    ops_ = &block.ops;
    writers_.clear();
    const int count = static_cast<int>(block.ops.size());
    for (int position = 0; position < count; ++position) {
      for (const std::string& name : AccessOf(program_, block.ops[position]).writes) {
        writers_[name].insert(position);
      }
    }
    std::vector<bool> taken(count);
    std::vector<OpDesc> reversed;
    for (int root = count - 1; root >= 0; --root) {
      if (taken[root]) continue;
      const Group group = GroupEndingAt(root);
      for (const auto& [position, member] : group) taken[position] = true;
      reversed.push_back(group.size() > 1 ? Merge(group) : block.ops[root]);
    }
    block.ops.assign(reversed.rbegin(), reversed.rend());
  }

 private:
  // An operator without a gradient stays out, or backward would take the group to pass one on.
  std::optional<Member> AsMember(const OpDesc& op, int frame) {
    std::optional<Formulas> formulas = FormulasOf(op);
    if (!formulas || formulas->derivatives.empty() || op.Writes().size() != 1) return std::nullopt;
    Member member = {&op, std::move(*formulas), {op.Writes()[0], frame}};
    const bool at_ends = op.Input("Y").empty() || AttrOf(op, "axis", -1) == -1;
    for (const char* slot : {"X", "Y"}) {
      for (const std::string& name : op.Input(slot)) {
        if (!shapes_.contains(name)) return std::nullopt;
        member.inputs.push_back({name, at_ends ? frame : ++frames_});
      }
    }
    return member;
  }

  Group GroupEndingAt(int root) {
    Group group;
    // Later ones come first, so that all the readers of a value have joined before its writer.
    std::set<int, std::greater<>> candidates;
    const auto look_behind = [&](int position) {
      for (const Use& input : group.at(position).inputs) {
        const std::set<int>& writers = writers_[input.name];
        if (!writers.empty() && *writers.begin() < position) candidates.insert(*writers.begin());
      }
    };
    if (std::optional<Member> last = AsMember((*ops_)[root], 0)) {
      group.emplace(root, std::move(*last));
      look_behind(root);
    }
    while (!candidates.empty()) {
      const int position = candidates.extract(candidates.begin()).value();
      if (Admit(position, root, group)) look_behind(position);
    }
    return group;
  }

  bool Admit(int position, int root, Group& group) {
    const OpDesc& op = (*ops_)[position];
    if (op.Writes().size() != 1) return false;
    const std::optional<int> frame = FrameInside(group, op.Writes()[0]);
    if (!frame) return false;
    for (const std::string& name : op.Reads()) {
      const auto next = writers_[name].lower_bound(position);
      if (next != writers_[name].end() && *next < root) return false;
    }
    std::optional<Member> member = AsMember(op, *frame);
    if (!member) return false;
    group.emplace(position, std::move(*member));
    if (FitsOneExpression(group)) return true;
    group.erase(position);
    return false;
  }

  // The frame of a variable that the group could have to itself.
  std::optional<int> FrameInside(const Group& group, const std::string& name) {
    if (kept_.contains(name) || writes_[name] != 1) return std::nullopt;
    std::optional<int> frame;
    int reads = 0;
    for (const auto& [position, member] : group) {
      for (const Use& input : member.inputs) {
        if (input.name != name) continue;
        if (frame.value_or(input.frame) != input.frame || IsStretched(input, member)) {
          return std::nullopt;
        }
        frame = input.frame;
        ++reads;
      }
    }
    return reads == reads_[name] ? frame : std::nullopt;
  }

  // A bias is better computed once than for every row.
  bool IsStretched(const Use& input, const Member& reader) const {
    const auto long_axes = [&](const Use& use) {
      return std::ranges::count_if(shapes_.at(use.name), [](int64_t size) { return size != 1; });
    };
    return shapes_.contains(reader.result.name) && long_axes(input) < long_axes(reader.result);
  }

  const ProgramDesc& program_;
  NameSet kept_;
  const std::map<std::string, Dims> shapes_;
  std::map<std::string, int> reads_;
  std::map<std::string, int> writes_;
  int frames_ = 0;
  // Of the block at hand.
  const std::vector<OpDesc>* ops_ = nullptr;
  std::map<std::string, std::set<int>> writers_;
};

}  // namespace

void FuseElementwise(ProgramDesc& program, const NameSet& kept) {
  Fuser fuser(program, kept);
  for (BlockDesc& block : program.blocks) fuser.Fuse(block);
}

}  // namespace lodflow
