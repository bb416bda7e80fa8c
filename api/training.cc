#include "api/training.h"

#include <cmath>
#include <map>

#include "framework/blocks.h"
#include "framework/built_in.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

struct Recipe {
  Names moments;                         // Slots for state in the parameter's shape.
  std::map<std::string, double> powers;  // Slots for scalar state, with its first value.
  OpDesc::Attributes attrs;
  bool lazy = false;  // Whether it leaves a row alone that has no gradient.
  std::string type;   // The operator, if it has another name.
};

const Recipe& RecipeOf(const std::string& type) {
  static const Recipe kAdam = {{"Moment1", "Moment2"}, {{"Beta1Pow", 0.9}, {"Beta2Pow", 0.999}}};
  static const std::map<std::string, Recipe> kRecipes = {
      {"adagrad", {.moments = {"Moment"}, .lazy = true}},
      {"adam", kAdam},
      {"lazy_adam", {kAdam.moments, kAdam.powers, {{"lazy_mode", true}}, true, "adam"}},
      {"momentum", {{"Velocity"}, {}, {{"mu", 0.9}}}},
      {"sgd", {.lazy = true}},
  };
  const auto found = kRecipes.find(type);
  LODFLOW_CHECK(found != kRecipes.end(),
                "unknown optimizer '{}'; use adam, lazy_adam, sgd, momentum or adagrad", type);
  return found->second;
}

LoDTensor Filled(DataType dtype, const Dims& dims, double value) {
  LoDTensor tensor(Tensor(dtype, dims));
  VisitType(dtype, [&]<class T>(T) {
    std::fill_n(tensor.mutable_data<T>(Place::Cpu()), tensor.numel(), Convert<T>(value));
  });
  return tensor;
}

}  // namespace

void CheckOptimizer(const Optimizer& optimizer) {
  RecipeOf(optimizer.type);
  LODFLOW_CHECK(std::isfinite(optimizer.learning_rate) && optimizer.learning_rate >= 0,
                "the learning rate is {}; it must be finite and not negative",
                optimizer.learning_rate);
}

Names TrainableParameters(const ProgramDesc& program) {
  Names names;
  for (const VarDesc& var : program.Parameters()) {
    if (IsFloat(var.dtype) && !var.stop_gradient) names.push_back(var.name);
  }
  return names;
}

void PreferSparseGradients(ProgramDesc& program, const Optimizer& optimizer) {
  if (!RecipeOf(optimizer.type).lazy) return;
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) {
    const std::vector<Schema::AttrSpec> attrs = OperatorInfo(op.type).schema().attrs;
    if (IsBuiltIn(op.type) && std::ranges::count(attrs, "is_sparse", &Schema::AttrSpec::name) != 0)
      op.SetAttr("is_sparse", true);
  });
}

Batch AppendOptimizer(ProgramDesc& program, const Names& parameters, const Optimizer& optimizer) {
  const Recipe& recipe = RecipeOf(optimizer.type);
  BlockDesc& block = program.blocks[0];
  Batch state;
  const auto add_state = [&](const std::string& name, const LoDTensor& first) {
    block.AddVar({.name = name,
                  .kind = VarDesc::Kind::kTensor,
                  .dtype = first.dtype(),
                  .dims = first.dims(),
                  .persistable = true});
    state[name] = first;
  };
  // The rate is part of the name, so that two optimizers of one model do not share it.
  const std::string rate = Format("@LEARNING_RATE@{}", optimizer.learning_rate);
  add_state(rate, Filled(DataType::kFloat64, {1}, optimizer.learning_rate));

  for (const std::string& name : parameters) {
    const VarDesc& var = *block.FindVar(name);
    const Dims dims = var.dims.rank() > 0 ? var.dims : Dims{1};
    OpDesc op = {recipe.type.empty() ? optimizer.type : recipe.type,
                 {{"Param", {name}}, {"Grad", {GradientName(name)}}, {"LearningRate", {rate}}},
                 {{"ParamOut", {name}}},
                 recipe.attrs};
    const auto keep = [&](const std::string& slot, const LoDTensor& first) {
      const std::string kept = Format("{}@{}@{}", name, optimizer.type, slot);
      add_state(kept, first);
      op.SetInput(slot, {kept});
      op.SetOutput(slot + "Out", {kept});
    };
    for (const std::string& slot : recipe.moments) keep(slot, Filled(var.dtype, dims, 0));
    for (const auto& [slot, first] : recipe.powers)
      keep(slot, Filled(DataType::kFloat64, {1}, first));
    block.ops.push_back(std::move(op));
  }
  return state;
}

}  // namespace lodflow
