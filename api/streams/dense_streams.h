// Streams of a dense model that names its state, as ONNX models do. The chunks are cut into single
// calls (framed_inputs.h), which run in rounds (dense_rounds.cc), and whose outputs are joined
// (call_outputs.h).
#pragma once

#include "api/streams/batched_plans.h"
#include "api/streams/framing.h"
#include "api/streams/stream_model.h"

namespace lodflow {

class DenseStreams : public StreamModel {
 public:
  DenseStreams(const ProgramDesc& program, Executor& executor, const StreamOptions& options);

  bool IsState(std::string_view input) const override;
  std::string ExplainBatching() const override { return plans_->Explain(); }
  PooledVector<LoDTensor> Run(StreamCall& call) override;

 private:
  class Rounds;

  struct State {
    std::string input;
    Tensor initial;
    bool shape_is_guessed;
  };

  void AddState(const ProgramDesc& program, const std::string& output, const std::string& input,
                const Batch& initial, Place place);
  void CheckState(int slot, const Tensor& result, const Dims& dims) const;

  ProgramDesc program_;
  std::vector<State> states_;
  std::vector<Tensor> declared_outputs_;
  Mutex mutex_;
  std::vector<Dims> last_output_dims_;
  std::optional<BatchedPlans> plans_;
  std::atomic<Framing::FirstAxis> first_axis_ = Framing::FirstAxis::kNotKnown;
};

}  // namespace lodflow
