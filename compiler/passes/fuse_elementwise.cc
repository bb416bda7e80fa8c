// A group grows backwards from its last operator, the root, and runs where that one stood.
#include "compiler/passes/fuse_elementwise.h"

#include <algorithm>
#include <map>

#include "compiler/analysis/dense_floats.h"
#include "compiler/analysis/formulas_of.h"
#include "compiler/analysis/gradient_tape.h"
#include "compiler/analysis/properties.h"
#include "framework/analysis/use_def.h"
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

OpDesc Merge(const Group& group) {
  std::vector<Use> uses = OperandsOf(group);
  Fusion fusion = {static_cast<int>(uses.size())};
  ScalarGraph graph;
  GradientTape tape(graph);
  std::map<int, Symbol> symbols;
  const auto input = [&](int k) {
    return symbols.emplace(graph.Input({k}), Symbol::Input(k)).first->first;
  };
  // These are numbered as in Fusion, and so are the uses.
  std::vector<GradientTape::Value> values;
  values.reserve(uses.size() + group.size());
  for (int k = 0; k < fusion.operands; ++k) values.push_back(tape.Leaf(input(k)));
  Names types;
  Names places;
  for (const auto& [position, member] : group) {
    std::array<int, 2> numbers = {-1, -1};
    std::vector<GradientTape::Value> arguments;
    for (size_t k = 0; k < member.inputs.size(); ++k) {
      numbers.at(k) = static_cast<int>(std::ranges::find(uses, member.inputs[k]) - uses.begin());
      arguments.push_back(values[numbers.at(k)]);
    }
    const int axis = numbers[1] < 0 ? -1 : AttrOf<int>(*member.op, "axis");
    fusion.members.push_back({numbers[0], numbers[1], axis});
    values.push_back(tape.Apply(member.formulas, arguments));
    uses.push_back(member.result);
    types.push_back(member.op->type);
    places.push_back(member.op->Where());
  }
  fusion.value = Expression(graph.SymbolOf(values.back().node, symbols));

  tape.AddGradient(values.back(), input(fusion.operands));
  tape.Backpropagate();
  std::vector<Symbol> gradients;
  gradients.reserve(fusion.operands);
  for (int k = 0; k < fusion.operands; ++k) {
    gradients.push_back(graph.SymbolOf(tape.GradientOf(values[k]), symbols));
  }
  fusion.gradients = Expression(gradients);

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
      : program_(program),
        kept_(std::move(kept)),
        shapes_(DenseFloats(program)),
        use_def_(program) {
    for (const BlockDesc& block : program.blocks) {
      for (const VarDesc& var : block.vars()) {
        if (var.persistable || var.stop_gradient) kept_.insert(var.name);
      }
    }
  }

  void Fuse(int block) {
    block_ = block;
    Ops& ops = program_.blocks[block].ops;
    const int count = static_cast<int>(ops.size());
    std::vector<bool> taken(count);
    Ops reversed;
    for (int root = count - 1; root >= 0; --root) {
      if (taken[root]) continue;
      const Group group = GroupEndingAt(root);
      for (const auto& [position, member] : group) taken[position] = true;
      reversed.push_back(group.size() > 1 ? Merge(group) : ops[root]);
    }
    ops.assign(reversed.rbegin(), reversed.rend());
  }

 private:
  OpPosition At(int position) const { return {block_, static_cast<size_t>(position)}; }

  // An operator without a gradient stays out, or backward would take the group to pass one on.
  std::optional<Member> AsMember(const OpDesc& op, int frame) {
    std::optional<Formulas> formulas = FormulasOf(op);
    if (!formulas || formulas->derivatives.empty() || op.Writes().size() != 1) return std::nullopt;
    Member member = {&op, std::move(*formulas), {op.Writes()[0], frame}};
    const bool at_ends = op.Input("Y").empty() || AttrOf<int>(op, "axis") == -1;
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
        if (const auto writer = use_def_.ReachingDefinition(input.name, At(position))) {
          candidates.insert(static_cast<int>(*writer));
        }
      }
    };
    if (std::optional<Member> last = AsMember(use_def_.OpAt(At(root)), 0)) {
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
    const OpDesc& op = use_def_.OpAt(At(position));
    if (op.Writes().size() != 1) return false;
    const std::optional<int> frame = FrameInside(group, op.Writes()[0]);
    if (!frame) return false;
    for (const std::string& name : op.Reads()) {
      if (!use_def_.IsUnchanged(name, block_, position, root)) return false;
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
    if (kept_.contains(name) || use_def_.Writers(name).size() != 1 || use_def_.IsGradientRead(name))
      return std::nullopt;
    std::optional<int> frame;
    size_t reads = 0;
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
    return reads == use_def_.Readers(name).size() ? frame : std::nullopt;
  }

  // A bias is better computed once than for every row.
  bool IsStretched(const Use& input, const Member& reader) const {
    const auto long_axes = [&](const Use& use) {
      return std::ranges::count_if(shapes_.at(use.name), [](int64_t size) { return size != 1; });
    };
    return shapes_.contains(reader.result.name) && long_axes(input) < long_axes(reader.result);
  }

  ProgramDesc& program_;
  NameSet kept_;
  const std::map<std::string, Dims> shapes_;
  // It stays true for each block until that block has been fused.
  const UseDef use_def_;
  int frames_ = 0;
  int block_ = 0;
};

}  // namespace

void FuseElementwise(ProgramDesc& program, const NameSet& kept) {
  Fuser fuser(program, kept);
  for (int block = 0; block < std::ssize(program.blocks); ++block) fuser.Fuse(block);
}

}  // namespace lodflow
