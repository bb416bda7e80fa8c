#include "api/distributed/distributed.h"

#include <algorithm>

#include "compiler/distributed/data_parallel.h"

namespace lodflow {

Options JoinRanks(Options options) {
  const ProcessGroup& ranks = ProcessGroup::Join();
  if (!options.place.is_host()) options.place.device += ranks.local_rank();
  if (options.threads == 0) options.threads = ranks.threads();
  return options;
}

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
  executor.Run(*executor.Prepare(BroadcastProgram(variables), {}, {}), {}, {});
}

void WriteOnce(const Executor& executor, const std::function<void()>& write) {
  if (!executor.options().distributed) return write();
  ProcessGroup::Get().OnFirst(ProcessGroup::Task::kSave, write);
}

}  // namespace lodflow
