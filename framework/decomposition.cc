#include "framework/decomposition.h"

#include <algorithm>

#include "framework/registry.h"

namespace lodflow {

std::string Decomposer::Apply(std::string_view type, const Names& operands,
                              OpDesc::Attributes attrs) {
  LODFLOW_CHECK(operands.size() == 1 || operands.size() == 2,
                "Apply takes one or two operands, not {}", operands.size());
  std::vector<Slot> inputs = {{"X", {operands[0]}}};
  if (operands.size() == 2) inputs.push_back({"Y", {operands[1]}});
  return Add(type, std::move(inputs), std::move(attrs))[0];
}

Names Decomposer::Add(std::string_view type, std::vector<Slot> inputs, OpDesc::Attributes attrs,
                      int count) {
  const Schema schema = OperatorInfo(BuiltInType(type)).schema();
  for (const auto& attribute : attrs) {
    LODFLOW_CHECK(std::ranges::count(schema.attrs, attribute.first, &Schema::AttrSpec::name) != 0,
                  "a decomposition gives {} the unknown attribute '{}'", type, attribute.first);
  }
  Names results(count);
  for (std::string& name : results) {
    BlockDesc& temporaries = result_.temporaries;
    name = temporaries.AddVar({Format("{}@TEMPORARY@{}", type, temporaries.vars().size())}).name;
  }
  result_.ops.push_back(
      {BuiltInType(type), std::move(inputs), {{"Out", results}}, std::move(attrs)});
  return results;
}

std::string Decomposer::Scalar(DataType dtype, double value) {
  return Add("fill_constant", {},
             {{"shape", std::vector<int64_t>{1}}, {"dtype", dtype}, {"value", value}})[0];
}

std::string Decomposer::StopGradient(const std::string& value) {
  VarDesc* var = result_.temporaries.FindVar(value);
  LODFLOW_CHECK(var != nullptr, "'{}' is not made by the decomposition; assign it first", value);
  var->stop_gradient = true;
  return value;
}

void Decomposer::SetOutput(OutputSlot slot, const std::string& value) {
  if (ctx_.Wants(slot)) result_.ops.push_back(AssignOp(value, op_.arguments()[slot.first].name));
}

}  // namespace lodflow
