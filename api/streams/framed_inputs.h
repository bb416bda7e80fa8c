#pragma once

#include "api/streams/framing.h"
#include "api/streams/stream_model.h"

namespace lodflow {

/// The inputs of one call of a dense model's streams, cut into single calls of the model.
class FramedInputs {
 public:
  /// No stream has a call until Frame.
  FramedInputs(std::span<const VarDesc> declared, StreamCall& call)
      : declared_(declared), call_(call), first_calls_(call.size() + 1, 0) {}

  /// Checks the call's next input, and adds it.
  void TakeNext(bool to_host);
  void Frame(Framing::FirstAxis first_axis);

  int64_t size() const { return std::ssize(given_); }
  const LoDTensor& given(int64_t k) const { return given_[k]; }
  const Framing& framing(int64_t k) const { return framings_[k]; }
  /// Whether an input has a first axis whose size the model leaves open.
  bool IsOpen(int64_t k) const;
  /// An output of a single call, as a chunk of its stream.
  Dims AsChunk(const Dims& output, const Dims& declared) const {
    return framings_.empty() ? output : framings_[leader_].AsChunk(output, declared);
  }

  /// For each stream, the calls of those before it, and then all calls.
  std::span<const int64_t> first_calls() const { return first_calls_; }
  int64_t CountCalls() const { return first_calls_.back(); }
  int64_t CallsOf(int64_t stream) const { return first_calls_[stream + 1] - first_calls_[stream]; }

 private:
  std::span<const VarDesc> declared_;
  StreamCall& call_;
  PooledVector<LoDTensor> given_;
  PooledVector<Framing> framings_;
  int64_t leader_ = 0;  // The input that says how many calls a stream has.
  PooledVector<int64_t> first_calls_;
};

}  // namespace lodflow
