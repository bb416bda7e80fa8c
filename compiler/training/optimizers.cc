#include "compiler/training/optimizers.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compiler/analysis/properties.h"
#include "compiler/training/append_op.h"
#include "compiler/training/parameter_groups.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/state.h"
#include "framework/registry.h"
#include "framework/runtime/shared_launch.h"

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
      {"adamw", {.moments = kAdam.moments, .powers = kAdam.powers, .type = "adam"}},
      {"lazy_adam", {kAdam.moments, kAdam.powers, {{"lazy_mode", true}}, true, "adam"}},
      {"momentum", {{"Velocity"}, {}, {{"mu", 0.9}}}},
      {"sgd", {.lazy = true}},
  };
  return kRecipes;
}

const Recipe& RecipeOf(const std::string& type) {
  const auto found = Recipes().find(type);
  LODFLOW_CHECK(found != Recipes().end(),
                "unknown optimizer '{}'; use adam, adamw, lazy_adam, sgd, momentum or adagrad",
                type);
  return found->second;
}

LoDTensor Filled(DataType dtype, const Dims& dims, double value) {
  LoDTensor tensor(Tensor(dtype, dims));
  VisitType(dtype, [&]<class T>(T) {
    std::fill_n(tensor.mutable_data<T>(Place::Cpu()), tensor.numel(), Convert<T>(value));
  });
  return tensor;
}

std::string AppendSquaredNorm(BlockDesc& block, Names gradients) {
  for (std::string& name : gradients)
    name = AppendOp(block, "get_tensor_from_selected_rows", {{"X", {name}}});
  return AppendOp(block, "@sum_of_squares", {{"X", gradients}});
}

// g / max(1, ‖all g‖ / limit) for each gradient g. A sparse one stays sparse.
void AppendClipping(BlockDesc& block, const std::string& squared_norm, double limit,
                    Names& gradients) {
  const std::string factor =
      AppendOp(block, "@clipping_factor", {{"X", {squared_norm}}}, {{"limit", limit}});
  for (std::string& name : gradients)
    name = AppendOp(block, "@scale_gradient", {{"X", {name}}, {"Factor", {factor}}},
                    {{std::string(kSharesLaunch), true}});
}

// For each of the program's parameters, the setting of the first group that has one.
std::map<std::string, double> SettingOf(const ProgramDesc& program, const Optimizer& optimizer,
                                        std::optional<double> ParameterGroup::*setting,
                                        double fallback) {
  const Names parameters = program.ParameterNames();
  std::map<std::string, double> values;
  for (const ParameterGroup& group : optimizer.groups) {
    if (!(group.*setting)) continue;
    for (const std::string& name : Matching(group.parameters, parameters))
      values.emplace(name, *(group.*setting));
  }
  for (const std::string& name : parameters) values.emplace(name, fallback);
  return values;
}

OpDesc::Attributes AttributesOf(const Optimizer& optimizer) {
  OpDesc::Attributes attrs = RecipeOf(optimizer.type).attrs;
  if (optimizer.beta1) attrs.emplace_back("beta1", *optimizer.beta1);
  if (optimizer.beta2) attrs.emplace_back("beta2", *optimizer.beta2);
  if (optimizer.epsilon) attrs.emplace_back("epsilon", *optimizer.epsilon);
  return attrs;
}

void CheckAmount(double amount, std::string_view what) {
  LODFLOW_CHECK(std::isfinite(amount) && amount >= 0,
                "{} is {}; it must be finite and not negative", what, amount);
}

}  // namespace

void CheckOptimizer(const Optimizer& optimizer, const ProgramDesc& program) {
  const bool is_adam = !RecipeOf(optimizer.type).powers.empty();
  CheckAmount(optimizer.clip_norm, "clip_norm");
  for (const std::optional<double>& beta : {optimizer.beta1, optimizer.beta2}) {
    LODFLOW_CHECK(!beta || is_adam, "{} has no betas", optimizer.type);
    LODFLOW_CHECK(!beta || (*beta >= 0 && *beta < 1), "a beta is {}; it must be from 0 to below 1",
                  *beta);
  }
  if (optimizer.epsilon) {
    LODFLOW_CHECK(is_adam || optimizer.type == "adagrad", "{} has no epsilon", optimizer.type);
    LODFLOW_CHECK(std::isnormal(static_cast<float>(*optimizer.epsilon)) && *optimizer.epsilon > 0,
                  "epsilon is {}; it must be positive", *optimizer.epsilon);
  }
  const auto check_decay = [&](std::optional<double> decay) {
    CheckAmount(decay.value_or(0), "weight_decay");
    LODFLOW_CHECK(decay.value_or(0) == 0 || optimizer.type != "lazy_adam",
                  "lazy_adam leaves rows alone, so it cannot decay them; use adamw");
  };
  check_decay(optimizer.weight_decay);
  const Names parameters = program.ParameterNames();
  CheckPatterns(optimizer.frozen, parameters, "freeze");
  for (const ParameterGroup& group : optimizer.groups) {
    CheckPatterns(group.parameters, parameters, "make a group of");
    CheckAmount(group.learning_rate_factor.value_or(1), "learning_rate_factor");
    check_decay(group.weight_decay);
  }
}

Batch LearningRate(double rate) {
  CheckAmount(rate, "the learning rate");
  return {{kLearningRate, Filled(DataType::kFloat64, {1}, rate)}};
}

Names TrainableParameters(const ProgramDesc& program, const Optimizer& optimizer) {
  const NameSet frozen = Matching(optimizer.frozen, program.ParameterNames());
  Names names;
  for (const VarDesc& var : program.Parameters()) {
    if (IsFloat(var.dtype) && !var.stop_gradient && !frozen.contains(var.name))
      names.push_back(var.name);
  }
  return names;
}

void FreezeState(ProgramDesc& program, const Optimizer& optimizer) {
  if (optimizer.frozen.empty()) return;
  const NameSet frozen = Matching(optimizer.frozen, program.ParameterNames());
  EditEachOp(program, 0, [&](int block, OpDesc& op) {
    for (const auto& [slot, parameter] : StateOf(program, block, op)) {
      if (frozen.contains(parameter)) op.SetOutput(slot, {});
    }
  });
}

void PreferSparseGradients(ProgramDesc& program, const Optimizer& optimizer, bool exchanged) {
  if (!exchanged && !RecipeOf(optimizer.type).lazy) return;
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) {
    if (SparseInputOf(op)) op.SetAttr("is_sparse", true);
  });
}

Batch AppendOptimizer(ProgramDesc& program, const Names& parameters, const Optimizer& optimizer,
                      bool with_norm) {
  const Recipe& recipe = RecipeOf(optimizer.type);
  const bool decoupled = optimizer.type == "adamw";
  const auto factors = SettingOf(program, optimizer, &ParameterGroup::learning_rate_factor, 1);
  const auto decays = SettingOf(program, optimizer, &ParameterGroup::weight_decay,
                                optimizer.weight_decay.value_or(decoupled ? 0.01 : 0));
  BlockDesc& block = program.blocks[0];
  const auto declare = [&](const std::string& name, DataType dtype, const Dims& dims) {
    block.AddVar({name, VarDesc::Kind::kTensor, dtype, dims, 0, /*persistable=*/true});
  };
  declare(kLearningRate, DataType::kFloat64, {1});

  Names gradients;
  std::ranges::transform(parameters, std::back_inserter(gradients), GradientName);
  if (optimizer.clip_norm > 0 || with_norm) {
    const std::string square = AppendSquaredNorm(block, gradients);
    if (with_norm) {
      block.AddVar({kGradientNorm});
      block.ops.push_back({BuiltInType("sqrt"), {{"X", {square}}}, {{"Out", {kGradientNorm}}}});
    }
    if (optimizer.clip_norm > 0) AppendClipping(block, square, optimizer.clip_norm, gradients);
  }

  // All that the updates read is computed before the first of them writes.
  std::map<double, std::string> rates = {{1, kLearningRate}};
  for (size_t i = 0; i < parameters.size(); ++i) {
    const double factor = factors.at(parameters[i]), decay = decays.at(parameters[i]);
    if (!rates.contains(factor))
      rates[factor] = AppendOp(block, "scale", {{"X", {kLearningRate}}}, {{"scale", factor}});
    if (decoupled || decay == 0) continue;
    const std::string share =
        AppendOp(block, "scale", {{"X", {parameters[i]}}}, {{"scale", decay}});
    gradients[i] = AppendOp(block, "elementwise_add", {{"X", {gradients[i]}}, {"Y", {share}}});
  }

  Batch state;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const VarDesc& var = *block.FindVar(parameters[i]);
    OpDesc op = {recipe.type.empty() ? optimizer.type : recipe.type,
                 {{"Param", {var.name}},
                  {"Grad", {gradients[i]}},
                  {"LearningRate", {rates.at(factors.at(var.name))}}},
                 {{"ParamOut", {var.name}}},
                 AttributesOf(optimizer)};
    if (decoupled) op.SetAttr("weight_decay", decays.at(var.name));
    for (const std::string& slot : recipe.Slots()) {
      const OptimizerState kept = {var.name, optimizer.type, slot};
      const LoDTensor& first = state[kept.name()] = kept.First(var.dtype, var.dims, optimizer);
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

LoDTensor OptimizerState::First(DataType dtype, const Dims& dims, const Optimizer& settings) const {
  const auto& powers = RecipeOf(optimizer).powers;
  if (!powers.contains(slot)) return Filled(dtype, dims.AtLeast1D(), 0);
  const std::optional<double> beta = slot == "Beta1Pow" ? settings.beta1 : settings.beta2;
  return Filled(DataType::kFloat64, {1}, beta.value_or(powers.at(slot)));
}

}  // namespace lodflow
