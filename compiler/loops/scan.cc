#include "compiler/loops/scan.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "framework/analysis/blocks.h"

namespace lodflow {
namespace {

template <class Item>
Names Each(const std::vector<Item>& items, std::string Item::*member) {
  Names names;
  for (const Item& item : items) names.push_back(item.*member);
  return names;
}

std::vector<Scan::Port> Ports(const Names& outer, const Names& inner) {
  std::vector<Scan::Port> ports(outer.size());
  for (size_t i = 0; i < outer.size(); ++i) ports[i] = {outer[i], inner[i]};
  return ports;
}

}  // namespace

Scan Scan::From(const OpDesc& op) {
  const auto names = [&](std::string_view attr) { return AttrOf(op, attr, Names()); };
  Scan scan = {op.Input("RankTable")[0],
               op.Input("Like")[0],
               AttrOf(op, "flat", false),
               AttrOf(op, "reverse", false),
               op.SubBlock().value(),
               AttrOf(op, "counter", std::string()),
               Ports(op.Input("X"), names("x")),
               Ports(op.Input("Static"), names("static")),
               {},
               Ports(op.Output("Out"), names("out")),
               op.origin};
  for (size_t i = 0; i < op.Input("Initial").size(); ++i) {
    scan.states.push_back({op.Input("Initial")[i], names("old")[i], names("next")[i]});
  }
  return scan;
}

OpDesc Scan::ToOp() const {
  return {std::string(kType),
          {{"RankTable", {table}},
           {"Like", {like}},
           {"X", Each(inputs, &Port::outer)},
           {"Static", Each(statics, &Port::outer)},
           {"Initial", Each(states, &State::initial)}},
          {{"Out", Each(outputs, &Port::outer)}},
          {{"sub_block", Attribute::Block(block)},
           {"x", Each(inputs, &Port::inner)},
           {"static", Each(statics, &Port::inner)},
           {"old", Each(states, &State::old)},
           {"next", Each(states, &State::next)},
           {"out", Each(outputs, &Port::inner)},
           {"counter", counter},
           {"flat", flat},
           {"reverse", reverse}},
          {},
          origin};
}

Names Scan::Results() const {
  Names results = Each(outputs, &Port::inner);
  for (const State& state : states) results.push_back(state.next);
  return results;
}

void Scan::Prune(ProgramDesc& program, NameSet lasting) {
  NameSet& needed = lasting;
  for (const Port& output : outputs) needed.insert(output.inner);
  const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
  const auto runs = [&](const OpDesc& op) {
    return std::ranges::any_of(AccessOf(program, op).writes, is_needed);
  };
  std::vector<OpDesc>& ops = program.blocks[block].ops;
  for (size_t known = 0; std::exchange(known, needed.size()) < needed.size();) {
    std::for_each(ops.rbegin(), ops.rend(), [&](const OpDesc& op) {
      if (runs(op)) needed.merge(AccessOf(program, op).reads);
    });
    for (const State& state : states) {
      if (is_needed(state.old)) needed.insert(state.next);
    }
  }
  std::erase_if(ops, std::not_fn(runs));
  std::erase_if(states, [&](const State& state) { return !is_needed(state.old); });
  for (std::vector<Port>* ports : {&inputs, &statics}) {
    std::erase_if(*ports, [&](const Port& port) { return !is_needed(port.inner); });
  }
  if (!is_needed(counter)) counter.clear();
}

}  // namespace lodflow
