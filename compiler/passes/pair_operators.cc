#include "compiler/passes/pair_operators.h"

#include <algorithm>

#include "framework/analysis/dead_code.h"
#include "framework/origin.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

struct Node {
  OpDesc op;
  Access access;
  bool fusible = false;
};

bool Intersect(const NameSet& some, const NameSet& many) {
  return std::ranges::any_of(some, [&](const std::string& name) { return many.contains(name); });
}

bool Conflict(const Access& later, const Access& earlier) {
  return Intersect(later.reads, earlier.writes) || Intersect(later.writes, earlier.writes) ||
         Intersect(later.writes, earlier.reads);
}

void Include(Access& all, const Access& more) {
  all.reads.insert(more.reads.begin(), more.reads.end());
  all.writes.insert(more.writes.begin(), more.writes.end());
}

// A pair of GEMMs is internal, and has one kernel for all devices.
std::string GemmPairOf(const OpDesc& op) {
  return Format("{}{}_pair", IsInternal(op.type) ? "" : "@", op.type);
}
bool HasGemmPair(const OpDesc& op) {
  return IsBuiltIn(GemmPairOf(op)) && OperatorInfo(GemmPairOf(op)).portable_kernel != nullptr;
}
bool HasPair(const OpDesc& op) { return IsBuiltIn(op.type + "_pair") && !HasGemmPair(op); }

// An operator that the run leaves out must stay single, or its partner would need its inputs.
std::vector<Node> NodesOf(const ProgramDesc& program, const Names& fetches,
                          bool (*fusible)(const OpDesc&)) {
  NameSet roots(fetches.begin(), fetches.end());
  for (const VarDesc& var : program.Parameters()) roots.insert(var.name);
  const UseDef use_def(program);
  const LiveOperators live(use_def, roots, LiveOperators::Keep::kReachingDefinitions);
  std::vector<Node> nodes;
  for (const OpDesc& op : program.blocks[0].ops) {
    const OpPosition at = {0, nodes.size()};
    Node& node =
        nodes.emplace_back(Node{op, use_def.AccessAt(at), live.Contains(at) && fusible(op)});
    // Random numbers are drawn in order.
    if (node.op.SubBlock() || Instantiate(node.op)->IsRandom())
      node.access.writes.emplace("@RANDOM");
  }
  return nodes;
}

std::string FirstInput(const OpDesc& op) { return Instantiate(op)->arguments()[0].name; }

DataType TypeOf(const ProgramDesc& program, const OpDesc& op) {
  return FindVar(program, 0, FirstInput(op))->dtype;
}

OpDesc FusedHorizontally(const OpDesc& first, const OpDesc& second) {
  OpDesc pair = {first.type + "_pair"};
  pair.origin = first.origin;
  for (const OpDesc* op : {&first, &second}) {
    const std::string suffix = op == &first ? "" : "@2";
    const auto instance = Instantiate(*op);
    for (const Schema::SlotSpec& slot : instance->schema().slots) {
      slot.is_output ? pair.SetOutput(slot.name + suffix, op->Output(slot.name))
                     : pair.SetInput(slot.name + suffix, op->Input(slot.name));
    }
    for (const auto& [name, value] : op->attrs) pair.SetAttr(name + suffix, value);
  }
  NameAfter(pair, first, second);
  return pair;
}

// What lies between the two and depends on the first moves behind the pair.
void FindPartner(const ProgramDesc& program, std::vector<Node>& nodes, size_t first) {
  Access held_back = nodes[first].access;
  std::vector<size_t> before;
  std::vector<size_t> after;
  for (size_t i = first + 1; i < nodes.size(); ++i) {
    if (Conflict(nodes[i].access, held_back)) {
      Include(held_back, nodes[i].access);
      after.push_back(i);
    } else if (!nodes[i].fusible || nodes[i].op.type != nodes[first].op.type ||
               TypeOf(program, nodes[i].op) != TypeOf(program, nodes[first].op)) {
      before.push_back(i);
    } else {
      nodes[i].op = FusedHorizontally(nodes[first].op, nodes[i].op);
      nodes[i].fusible = false;
      Include(nodes[i].access, nodes[first].access);
      before.push_back(i);
      before.insert(before.end(), after.begin(), after.end());
      std::vector<Node> ordered;
      ordered.reserve(before.size());
      for (const size_t k : before) ordered.push_back(std::move(nodes[k]));
      nodes.erase(std::ranges::move(ordered, nodes.begin() + first).out);
      return;
    }
  }
  nodes[first].fusible = false;
}

}  // namespace

void PairOperators(ProgramDesc& program, const Names& fetches) {
  Ops& ops = program.blocks[0].ops;
  if (std::ranges::count_if(ops, HasPair) < 2) return;
  std::vector<Node> nodes = NodesOf(program, fetches, HasPair);
  for (size_t i = 0; i < nodes.size(); ++i) {
    while (nodes[i].fusible) FindPartner(program, nodes, i);
  }
  ops.clear();
  for (Node& node : nodes) ops.push_back(std::move(node.op));
}

void PairGemms(ProgramDesc& program, const Names& fetches) {
  Ops& ops = program.blocks[0].ops;
  const auto alike = [](const OpDesc& a, const OpDesc& b) {
    return a.type == b.type && HasGemmPair(a) && FirstInput(a) == FirstInput(b);
  };
  if (std::ranges::adjacent_find(ops, alike) == ops.end()) return;
  const std::vector<Node> nodes = NodesOf(program, fetches, HasGemmPair);
  ops.clear();
  for (auto node = nodes.begin(); node != nodes.end(); ++node) {
    const auto next = node + 1;
    if (next != nodes.end() && node->fusible && next->fusible && alike(node->op, next->op) &&
        !Conflict(next->access, node->access)) {
      ops.emplace_back(FusedHorizontally(node->op, next->op)).type = GemmPairOf(node->op);
      node = next;
    } else {
      ops.push_back(node->op);
    }
  }
}

}  // namespace lodflow
