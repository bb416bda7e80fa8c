#include "api/loading/optimizers_in_use.h"

#include <algorithm>

#include "compiler/training/optimizers.h"

namespace lodflow {
namespace {

constexpr std::string_view kMarker = "@OPTIMIZER@";

void CheckOneIsShared(const Names& stored, const Names& types) {
  const bool shared = std::ranges::find_first_of(stored, types) != stored.end();
  LODFLOW_CHECK(shared || stored.empty() || types.empty(),
                "the checkpoint is of {}, not of {}; to change the optimizer, start from a saved "
                "model",
                Join(stored, " and "), Join(types, " or "));
}

}  // namespace

void OptimizersInUse::Add(const Optimizer& optimizer) {
  const std::string& type = optimizer.type;
  const std::lock_guard lock(mutex_);
  if (types_.empty()) CheckOneIsShared(resumed_, {type});
  if (std::ranges::count(types_, type) == 0) types_.push_back(type);
  last_[type] = optimizer;
}

Optimizer OptimizersInUse::LastOf(const std::string& type) const {
  const std::lock_guard lock(mutex_);
  return last_.contains(type) ? last_.at(type) : Optimizer{type};
}

void OptimizersInUse::Mark(Batch& tensors) const {
  const LoDTensor marker = LoDTensor::FromValues(std::vector<int32_t>{1}, {1});
  const std::lock_guard lock(mutex_);
  for (const std::string& type : types_) tensors[Format("{}{}", kMarker, type)] = marker;
}

Names OptimizersInUse::Unmark(Batch& tensors) {
  NameSet types;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(kMarker)) types.insert(name.substr(kMarker.size()));
    if (const auto state = OptimizerState::Named(name)) types.insert(state->optimizer);
  }
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with(kMarker); });
  return {types.begin(), types.end()};
}

void OptimizersInUse::CheckCanResume(const Names& stored) const {
  const std::lock_guard lock(mutex_);
  CheckOneIsShared(stored, types_);
}

void OptimizersInUse::Resume(Names stored) {
  const std::lock_guard lock(mutex_);
  resumed_ = std::move(stored);
}

}  // namespace lodflow
