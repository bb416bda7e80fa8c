#include "compiler/loops/scan.h"

#include "compiler/analysis/properties.h"
#include "framework/analysis/dead_code.h"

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

Scan Scan::Open(ProgramDesc& program, const OpDesc& op) {
  Ops& step = program.blocks[op.SubBlock().value()].ops;
  const OpDesc yield = std::move(step.back());
  step.pop_back();
  const auto names = [&](std::string_view attr) { return AttrOf<Names>(op, attr); };
  Scan scan = {op.Input("RankTable")[0],
               op.Input("Like")[0],
               AttrOf<bool>(op, "flat"),
               AttrOf<bool>(op, "reverse"),
               op.SubBlock().value(),
               AttrOf<std::string>(op, "counter"),
               Ports(op.Input("X"), names("x")),
               Ports(op.Input("Static"), names("static")),
               {},
               Ports(op.Output("Out"), yield.Input("Output")),
               op.origin};
  for (size_t i = 0; i < op.Input("Initial").size(); ++i) {
    scan.states.push_back({op.Input("Initial")[i], names("old")[i], yield.Input("Next")[i]});
  }
  return scan;
}

OpDesc Scan::Close(ProgramDesc& program) const {
  program.blocks[block].ops.push_back(
      {"@yield", {{"Next", Each(states, &State::next)}, {"Output", Each(outputs, &Port::inner)}}});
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
           {"counter", counter},
           {"flat", flat},
           {"reverse", reverse}},
          origin};
}

Names Scan::Results() const {
  Names results = Each(outputs, &Port::inner);
  for (const State& state : states) results.push_back(state.next);
  return results;
}

void Scan::Prune(ProgramDesc& program, NameSet lasting) {
  NameSet& roots = lasting;
  for (const Port& output : outputs) roots.insert(output.inner);
  const UseDef use_def(program, block);
  // A state's next value is needed only if its old one is, which may in turn need other states.
  std::optional<LiveOperators> live;
  for (bool grown = true; std::exchange(grown, false);) {
    live.emplace(use_def, roots);
    for (const State& state : states) {
      if (live->Needs(state.old)) grown |= roots.insert(state.next).second;
    }
  }
  live->Sweep(program, block);
  std::erase_if(states, [&](const State& state) { return !live->Needs(state.old); });
  for (std::vector<Port>* ports : {&inputs, &statics}) {
    std::erase_if(*ports, [&](const Port& port) { return !live->Needs(port.inner); });
  }
  if (!live->Needs(counter)) counter.clear();
}

}  // namespace lodflow
