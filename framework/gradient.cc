#include "framework/gradient.h"

#include "framework/registry.h"

namespace lodflow {

std::string GradientMaker::type() const { return std::string(Unqualified(op_.type)); }

// A plug-in may replace the gradient of a built-in operator. One that replaces the operator too has
// written the gradient of its own.
std::string GradientMaker::GradientType() const {
  const std::string name = type() + "_grad";
  return IsBuiltIn(op_.type) && !IsBuiltIn(type()) ? BuiltInType(name) : UserType(name);
}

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
  op.type = IsBuiltIn(op_.type) ? BuiltInType(op.type) : UserType(op.type);
  op.origin = op_.origin;
  ops_.push_back(std::move(op));
}

void PlainGradient(GradientMaker& g) {
  OpDesc op = {g.GradientType(), {}, {}, g.attrs()};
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
  g.Add({BuiltInType("assign"), {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}});
}

void NoGradient(GradientMaker& /*g*/) {}

void NotDifferentiable(GradientMaker& g) { Fail("{} cannot be differentiated", g.type()); }

OpDesc AssignOp(const std::string& from, const std::string& to) {
  return {BuiltInType("assign"), {{"X", {from}}}, {{"Out", {to}}}};
}

OpDesc SumOp(Names terms, const std::string& to) {
  return {BuiltInType("sum"), {{"X", std::move(terms)}}, {{"Out", {to}}}};
}

OpDesc CompleteGradientOp(const std::string& gradient, const std::string& like,
                          const std::string& to) {
  return {
      BuiltInType("complete_gradient"), {{"X", {like}}, {"Gradient", {gradient}}}, {{"Out", {to}}}};
}

OpDesc UnsetOp(const std::string& name) { return {BuiltInType("unset"), {}, {{"Out", {name}}}}; }

}  // namespace lodflow
