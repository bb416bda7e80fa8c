#include "framework/gradient.h"

#include "framework/registry.h"

namespace lodflow {

Names GradientMaker::OutputGradient(std::string_view slot) const {
  Names names = op_.Output(slot);
  for (std::string& name : names) {
    if (name != kEmptyName) name = GradientName(name);
  }
  return names;
}

Names GradientMaker::InputGradient(std::string_view slot) {
  Names names = InputAccumulator(slot);
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == kEmptyName) continue;
    names[i] += Format("@PART@{}", next_name_++);
    contributions_.push_back({op_.Input(slot)[i], names[i]});
  }
  return names;
}

Names GradientMaker::InputAccumulator(std::string_view slot) const {
  Names names = op_.Input(slot);
  for (std::string& name : names) name = active_.contains(name) ? GradientName(name) : kEmptyName;
  return names;
}

void GradientMaker::Add(OpDesc op) {
  if (op.Writes().empty() && !op.SubBlock()) return;
  op.origin = op_.origin;
  ops_.push_back(std::move(op));
}

void PlainGradient(GradientMaker& g) {
  OpDesc op = {g.type() + "_grad", {}, {}, g.attrs()};
  const Schema schema = OperatorInfo(op.type).schema();
  for (const Schema::SlotSpec& slot : schema.slots) {
    const std::optional<std::string> forward = ForwardName(slot.name);
    if (slot.is_output) {
      op.SetOutput(slot.name, g.InputGradient(forward.value_or("")));
    } else if (forward) {
      op.SetInput(slot.name, g.OutputGradient(*forward));
    } else {
      op.SetInput(slot.name, g.Input(slot.name).empty() ? g.Output(slot.name) : g.Input(slot.name));
    }
  }
  g.Add(std::move(op));
}

void IdentityGradient(GradientMaker& g) {
  g.Add({"assign", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}});
}

void NoGradient(GradientMaker& /*g*/) {}

void NotDifferentiable(GradientMaker& g) { Fail("{} cannot be differentiated", g.type()); }

OpDesc AssignOp(const std::string& from, const std::string& to) {
  return {"assign", {{"X", {from}}}, {{"Out", {to}}}};
}

OpDesc SumOp(Names terms, const std::string& to) {
  return {"sum", {{"X", std::move(terms)}}, {{"Out", {to}}}};
}

OpDesc CompleteGradientOp(const std::string& gradient, const std::string& like,
                          const std::string& to) {
  return {"complete_gradient", {{"X", {like}}, {"Gradient", {gradient}}}, {{"Out", {to}}}};
}

OpDesc UnsetOp(const std::string& name) { return {"unset", {}, {{"Out", {name}}}}; }

}  // namespace lodflow
