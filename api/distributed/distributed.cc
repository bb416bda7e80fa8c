#include "api/distributed/distributed.h"

#include <algorithm>
#include <array>

#include "api/distributed/shards.h"
#include "compiler/distributed/data_parallel.h"

namespace lodflow {
namespace {

// If any rank has set a parameter or an optimizer's state, all take the values of rank 0.
void BroadcastIfEdited(Executor& executor) {
  ProcessGroup& ranks = ProcessGroup::Get();
  if (std::ranges::max(ranks.Exchange(ProcessGroup::Numbers{executor.TakeEdited()}))[0] == 0)
    return;
  Names names = executor.Kept();
  std::ranges::sort(names);
  const std::string first = ranks.Broadcast(Join(names));
  LODFLOW_CHECK(first == Join(names), "it has set the parameters {}, but rank 0 has set {}",
                Join(names), first);
  std::vector<VarDesc> variables;
  for (const auto& [name, tensor] : executor.Get(names)) {
    variables.push_back({name, VarDesc::Kind::kTensor, tensor.dtype(), tensor.dims(),
                         tensor.NumLevels(), /*persistable=*/true});
  }
  std::vector<LoDTensor> none;
  executor.Run(executor.Prepare(BroadcastProgram(variables), {}, {}), {}, none);
}

}  // namespace

Options JoinRanks(Options options) {
  const ProcessGroup& ranks = ProcessGroup::Join();
  if (!options.place.is_host()) options.place.device += ranks.local_rank();
  if (options.threads == 0) options.threads = ranks.threads();
  return options;
}

void StepInLockstep(Executor& executor, const Goal& goal, double learning_rate,
                    std::span<const Batch> batches, const std::function<void()>& step) {
  uint64_t digest = 0;
  for (const Batch& batch : batches) {
    const uint64_t own = DigestOf(batch);
    digest = DigestWith(digest, &own, sizeof own);
  }
  for (const std::string* text : {&goal.loss, &goal.optimizer->type})
    digest = DigestWith(digest, text->data(), text->size());
  const Optimizer& chosen = *goal.optimizer;
  const std::array numbers = {learning_rate,
                              chosen.clip_norm,
                              chosen.weight_decay.value_or(-1),
                              chosen.beta1.value_or(-1),
                              chosen.beta2.value_or(-1),
                              chosen.epsilon.value_or(-1)};
  digest = DigestWith(digest, numbers.data(), sizeof numbers);

  ProcessGroup::Get().InLockstep(ProcessGroup::Task::kStep, digest, [&] {
    BroadcastIfEdited(executor);
    step();
  });
}

void WriteOnce(const Executor& executor, const std::function<void()>& write) {
  if (!executor.options().distributed) return write();
  ProcessGroup::Get().OnFirst(ProcessGroup::Task::kSave, write);
}

}  // namespace lodflow
