#include "api/streams/stream_model.h"

#include <algorithm>

#include "framework/analysis/blocks.h"

namespace lodflow {

StreamCall::~StreamCall() {
  try {
    if (!committed_) runner.device().Wait();
  } catch (const Error&) {
    // The call has failed, and this is at best a second error.
  }
}

void StreamCall::ExpectOneForEachKey(const VarDesc& input, const LoDTensor& given) const {
  LODFLOW_CHECK(given.NumLevels() <= 1,
                "input '{}' has {} levels of sequences, and a chunk has one", input.name,
                given.NumLevels());
  LODFLOW_CHECK(given.dims().rank() > 0 && given.NumItems() == size(),
                "input '{}' has {} {}, but there are {} keys, and each needs a chunk", input.name,
                given.dims().rank() > 0 ? given.NumItems() : 1,
                given.NumLevels() > 0 ? "chunks" : "rows", size());
}

void StreamCall::Stage(int64_t stream, int slot, DataType dtype, const Dims& dims,
                       const Buffer& memory, const std::byte* data) {
  if (closing) return;
  const bool on_host = memory.place().is_host();
  Tensor* target = &(*states_[stream])[slot];
  if (!target->has_memory() || target->dims() != dims) {
    target = &replacements_.emplace_back(target, Tensor(dtype, dims)).second;
  }
  std::byte* to = target->Allocate((on_host ? runner.host() : runner.device()).allocator());
  if (target->bytes() > 0) (on_host ? on_host_ : on_gpu_).push_back({to, data, target->bytes()});
  if (sources_.empty() || sources_.back() != memory) sources_.push_back(memory);
}

void StreamCall::HandOver(LoDTensor& result) {
  DeviceContext& holder = runner.HolderOf(result);
  if (!result.place().is_host() && !runner.options().results_on_device) {
    result.MoveTo(Place::Pinned(), holder);
  } else if (result.buffer().use_count() > 1 || result.buffer().is_external()) {
    result.MoveTo(holder.place(), holder);
  }
}

void StreamCall::Commit() {
  if (!on_gpu_.empty()) runner.device().CopyRanges(on_gpu_);
  runner.device().Wait();
  runner.host().CopyRanges(on_host_);
  for (auto& [target, value] : replacements_) *target = std::move(value);
  committed_ = true;
}

StreamModel::StreamModel(const ProgramDesc& program, const StreamOptions& options) {
  for (const std::string& name : options.fetches.empty() ? program.Fetches() : options.fetches) {
    const bool is_state = options.fetches.empty() && options.state.contains(name);
    if (!is_state && std::ranges::count(fetches_, name) == 0) fetches_.push_back(name);
  }
  LODFLOW_CHECK(!fetches_.empty(), "it has no outputs, or none but its state; say what to fetch");
}

std::unique_ptr<StreamModel> MakeStreamModel(const ProgramDesc& program, Executor& executor,
                                             const StreamOptions& options) {
  const bool has_sequences = std::ranges::any_of(InputsOf(program), [&](const std::string& name) {
    return program.blocks[0].FindVar(name)->lod_level > 0;
  });
  return (has_sequences ? StreamSequences : StreamDense)(program, executor, options);
}

}  // namespace lodflow
