// What Streams needs of a model. There are two kinds: one over sequences, whose state the compiler
// finds (sequence_streams.cc), and one over dense tensors, which names it (dense_streams.cc).
#pragma once

#include <memory>

#include "api/streams.h"
#include "framework/runtime/isolated_runner.h"

namespace lodflow {

/// One of the tensors that each stream keeps.
struct StateSlot {
  std::string owner;  ///< The variable that it serves.
  std::string role;
  DataType dtype;
  Dims dims;  ///< With kUnknown where they vary.
  bool on_host = false;
  /// Whether it is the last value of an input, which a reset leaves.
  bool is_input = false;
};

/// A tensor for each slot. Those of a new stream have no memory.
using StreamState = PooledVector<Tensor>;

/// One call of some streams. What it stages reaches their states only in Commit.
class StreamCall {
 public:
  StreamCall(IsolatedRunner& runner, Streams::Keys keys, std::span<StreamState* const> states,
             std::span<const LoDTensor> inputs, bool closing)
      : runner(runner), keys(keys), inputs(inputs), closing(closing), states_(states) {}
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;
  /// Waits for the work that a failed call has left queued.
  ~StreamCall();

  int64_t size() const { return std::ssize(keys); }
  const Tensor& StateOf(int64_t stream, int slot) const { return (*states_[stream])[slot]; }
  /// Throws unless an input has a sequence, or else a row, for each key.
  void ExpectOneForEachKey(const VarDesc& input, const LoDTensor& given) const;

  /// The slot's next value lies at `data`, in `memory`, which is no stream's own.
  void Stage(int64_t stream, int slot, DataType dtype, const Dims& dims, const Buffer& memory,
             const std::byte* data);
  /// Gives a result memory that is the caller's alone, on the place where the options want it.
  void HandOver(LoDTensor& result);
  void Commit();

  IsolatedRunner& runner;
  const Streams::Keys keys;
  const std::span<const LoDTensor> inputs;
  const bool closing;

 private:
  std::span<StreamState* const> states_;
  PooledVector<CopyRange> on_host_;
  PooledVector<CopyRange> on_gpu_;
  PooledVector<std::pair<Tensor*, Tensor>> replacements_;
  PooledVector<Buffer> sources_;
  bool committed_ = false;
};

class StreamModel {
 public:
  virtual ~StreamModel() = default;

  const std::vector<VarDesc>& inputs() const { return inputs_; }
  const Names& fetches() const { return fetches_; }
  const std::vector<StateSlot>& slots() const { return slots_; }
  virtual bool IsState(std::string_view /*input*/) const { return false; }
  /// Lines, each after a line feed.
  virtual std::string ExplainBatching() const { return ""; }

  /// Returns the fetches, and stages the next states. Any thread may call it.
  virtual PooledVector<LoDTensor> Run(StreamCall& call) = 0;

 protected:
  /// Sets the fetches to `wanted`, or else to the program's own but for those that are state.
  StreamModel(const ProgramDesc& program, const StreamOptions& options);

  std::vector<VarDesc> inputs_;
  Names fetches_;
  std::vector<StateSlot> slots_;
};

std::unique_ptr<StreamModel> MakeStreamModel(const ProgramDesc& program, Executor& executor,
                                             const StreamOptions& options);
std::unique_ptr<StreamModel> StreamSequences(const ProgramDesc& program, Executor& executor,
                                             const StreamOptions& options);
std::unique_ptr<StreamModel> StreamDense(const ProgramDesc& program, Executor& executor,
                                         const StreamOptions& options);

}  // namespace lodflow
