#include "compiler/training/optimizers.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compiler/analysis/properties.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/state.h"
#include "framework/analysis/suggestion.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

struct Recipe {
  Names Slots() const {
    Names slots = moments;
    for (const auto& [slot, first] : powers) slots.push_back(slot);
    return slots;
  }

  Names moments;                         // Slots for state in the parameter's shape.
  std::map<std::string, double> powers;  // Slots for scalar state, with its first value.
  OpDesc::Attributes attrs;
  bool lazy = false;  // Whether it leaves a row alone that has no gradient.
  std::string type;   // The operator, if it has another name.
};

constexpr const char* kLearningRate = "@LEARNING_RATE@";

const std::map<std::string, Recipe>& Recipes() {
  static const Recipe kAdam = {{"Moment1", "Moment2"}, {{"Beta1Pow", 0.9}, {"Beta2Pow", 0.999}}};
  static const std::map<std::string, Recipe> kRecipes = {
      {"adagrad", {.moments = {"Moment"}, .lazy = true}},
      {"adam", kAdam},
      {"lazy_adam", {kAdam.moments, kAdam.powers, {{"lazy_mode", true}}, true, "adam"}},
      {"momentum", {{"Velocity"}, {}, {{"mu", 0.9}}}},
      {"sgd", {.lazy = true}},
  };
  return kRecipes;
}

const Recipe& RecipeOf(const std::string& type) {
  const auto found = Recipes().find(type);
  LODFLOW_CHECK(found != Recipes().end(),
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

// g / max(1, ‖all g‖ / limit) for the gradient g of each parameter. A sparse one stays sparse.
Names AppendClipping(BlockDesc& block, const Names& parameters, double limit) {
  const auto add = [&](const std::string& type, std::vector<Slot> inputs,
                       OpDesc::Attributes attrs = {}) {
    const std::string out = block.AddVar({Format("@CLIPPING@{}", block.ops.size())}).name;
    block.ops.push_back({BuiltInType(type), std::move(inputs), {{"Out", {out}}}, std::move(attrs)});
    return Names{out};
  };
  Names squares;
  for (const std::string& name : parameters) {
    const Names values = add("get_tensor_from_selected_rows", {{"X", {GradientName(name)}}});
    squares.push_back(add("@sum_of_squares", {{"X", values}})[0]);
  }
  const Names factor =
      add("@clipping_factor", {{"X", add("sum", {{"X", squares}})}}, {{"limit", limit}});

  Names clipped;
  for (const std::string& name : parameters) {
    clipped.push_back(add("@clip_gradient", {{"X", {GradientName(name)}}, {"Factor", factor}})[0]);
  }
  return clipped;
}

void CheckAmount(double amount, std::string_view what) {
  LODFLOW_CHECK(std::isfinite(amount) && amount >= 0,
                "{} is {}; it must be finite and not negative", what, amount);
}

}  // namespace

void CheckOptimizer(const Optimizer& optimizer, const ProgramDesc& program) {
  RecipeOf(optimizer.type);
  CheckAmount(optimizer.clip_norm, "clip_norm");
  const Names parameters = program.ParameterNames();
  for (const std::string& name : optimizer.frozen) {
    LODFLOW_CHECK(std::ranges::count(parameters, name) != 0,
                  "cannot freeze '{}': the program has no such parameter{}", name,
                  Suggestion(name, parameters));
  }
}

Batch LearningRate(double rate) {
  CheckAmount(rate, "the learning rate");
  return {{kLearningRate, Filled(DataType::kFloat64, {1}, rate)}};
}

Names TrainableParameters(const ProgramDesc& program, const Optimizer& optimizer) {
  Names names;
  for (const VarDesc& var : program.Parameters()) {
    const bool frozen = var.stop_gradient || std::ranges::count(optimizer.frozen, var.name) != 0;
    if (IsFloat(var.dtype) && !frozen) names.push_back(var.name);
  }
  return names;
}

void FreezeState(ProgramDesc& program, const Optimizer& optimizer) {
  if (optimizer.frozen.empty()) return;
  EditEachOp(program, 0, [&](int block, OpDesc& op) {
    for (const auto& [slot, parameter] : StateOf(program, block, op)) {
      if (std::ranges::count(optimizer.frozen, parameter) != 0) op.SetOutput(slot, {});
    }
  });
}

void PreferSparseGradients(ProgramDesc& program, const Optimizer& optimizer, bool exchanged) {
  if (!exchanged && !RecipeOf(optimizer.type).lazy) return;
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) {
    if (SparseInputOf(op)) op.SetAttr("is_sparse", true);
  });
}

Batch AppendOptimizer(ProgramDesc& program, const Names& parameters, const Optimizer& optimizer) {
  const Recipe& recipe = RecipeOf(optimizer.type);
  BlockDesc& block = program.blocks[0];
  const auto declare = [&](const std::string& name, DataType dtype, const Dims& dims) {
    block.AddVar({name, VarDesc::Kind::kTensor, dtype, dims, 0, /*persistable=*/true});
  };
  declare(kLearningRate, DataType::kFloat64, {1});

  Names gradients;
  if (optimizer.clip_norm > 0) {
    gradients = AppendClipping(block, parameters, optimizer.clip_norm);
  } else {
    std::ranges::transform(parameters, std::back_inserter(gradients), GradientName);
  }

  Batch state;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const VarDesc& var = *block.FindVar(parameters[i]);
    OpDesc op = {
        recipe.type.empty() ? optimizer.type : recipe.type,
        {{"Param", {var.name}}, {"Grad", {gradients[i]}}, {"LearningRate", {kLearningRate}}},
        {{"ParamOut", {var.name}}},
        recipe.attrs};
    for (const std::string& slot : recipe.Slots()) {
      const OptimizerState kept = {var.name, optimizer.type, slot};
      const LoDTensor& first = state[kept.name()] = kept.First(var.dtype, var.dims);
      declare(kept.name(), first.dtype(), first.dims());
      op.SetInput(slot, {kept.name()});
      op.SetOutput(slot + "Out", {kept.name()});
    }
    block.ops.push_back(std::move(op));
  }
  return state;
}

std::optional<OptimizerState> OptimizerState::Named(const std::string& name) {
  for (const auto& [optimizer, recipe] : Recipes()) {
    for (const std::string& slot : recipe.Slots()) {
      const std::string suffix = OptimizerState{"", optimizer, slot}.name();
      if (!name.ends_with(suffix)) continue;
      return OptimizerState{name.substr(0, name.size() - suffix.size()), optimizer, slot};
    }
  }
  return std::nullopt;
}

// Checkpoints hold these names.
std::string OptimizerState::name() const { return Format("{}@{}@{}", parameter, optimizer, slot); }

LoDTensor OptimizerState::First(DataType dtype, const Dims& dims) const {
  const auto& powers = RecipeOf(optimizer).powers;
  if (powers.contains(slot)) return Filled(DataType::kFloat64, {1}, powers.at(slot));
  return Filled(dtype, dims.AtLeast1D(), 0);
}

}  // namespace lodflow
