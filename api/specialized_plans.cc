#include "api/specialized_plans.h"

#include "compiler/analysis/partial_evaluation.h"
#include "compiler/passes/fold_constants.h"
#include "framework/analysis/inference.h"
#include "platform/support/fork.h"

namespace lodflow {
namespace {

constexpr size_t kMaxPlans = 32;
constexpr size_t kMaxShapesCounted = 1024;
constexpr int kCallsForAPlan = 16;

}  // namespace

SpecializedPlans::SpecializedPlans(std::shared_ptr<const ProgramDesc> program, Prepare prepare)
    : program_(std::move(program)),
      prepare_(std::move(prepare)),
      deciding_(DecidingInputs(*program_)) {}

bool SpecializedPlans::Describe(const Batch& feeds, Key& key) const {
  if (!std::ranges::equal(feeds, names_, {}, &Batch::value_type::first)) return false;
  key.reserve(feeds.size() * 8);
  for (const auto& [name, tensor] : feeds) {
    if (tensor.NumLevels() > 0 || !tensor.has_memory()) return false;
    key.push_back(static_cast<int>(tensor.dtype()));
    key.push_back(tensor.dims().rank());
    key.insert(key.end(), tensor.dims().begin(), tensor.dims().end());
    if (!deciding_.contains(name)) continue;
    if (tensor.numel() != 1 || !tensor.place().is_host()) return false;
    VisitType(tensor.dtype(), [&key, &scalar = tensor]<class T>(T) {
      if constexpr (std::is_integral_v<T>) key.push_back(Convert<int64_t>(*scalar.data<T>()));
    });
  }
  return true;
}

// The general plan has the last word on a failure, and gives the better message.
std::shared_ptr<PreparedProgram> SpecializedPlans::TryToPrepare(const Batch& feeds) const {
  try {
    Batch fixed;
    for (const auto& [name, tensor] : feeds) {
      const VarDesc* var = program_->blocks[0].FindVar(name);
      if (var == nullptr || var->persistable) return nullptr;
      CheckAgainstDeclaration(tensor, *var);
      fixed[name] =
          deciding_.contains(name) ? tensor : LoDTensor(Tensor(var->dtype, tensor.dims()));
    }
    return prepare_(fixed);
  } catch (const Error&) {
    return nullptr;
  }
}

PreparedProgram* SpecializedPlans::For(const Batch& feeds) {
  if (plans_.empty()) {
    names_.clear();
    for (const auto& [name, tensor] : feeds) names_.push_back(name);
  }
  Key key;
  if (!Describe(feeds, key)) return nullptr;
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second.get();
  if (plans_.size() == kMaxPlans) return nullptr;
  if (!plans_.empty()) {
    const ForkGuard whole;
    if (calls_.size() == kMaxShapesCounted) calls_.clear();
    if (++calls_[key] < kCallsForAPlan) return nullptr;
  }
  std::shared_ptr<PreparedProgram> plan = TryToPrepare(feeds);
  if (plan == nullptr && plans_.empty()) return nullptr;  // The names may be the mistake.
  const ForkGuard whole;
  return (plans_[key] = std::move(plan)).get();
}

}  // namespace lodflow
