//   Model model = Model::Load("uci-housing/model");
//   const Function predict = model.Predict();
//   Batch results = predict({{"x", LoDTensor::FromValues(features, {1, 13})}});
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "api/function.h"
#include "framework/io/model_io.h"
#include "framework/runtime/executor.h"

namespace lodflow {

class OptimizersInUse;

/// A verified program and its parameters, on one place. Copies share both, and so do its Functions.
class Model {
 public:
  /// The parameters start unset.
  explicit Model(ProgramDesc program, const Options& options = {});

  /// Opens a program file or a model's folder, with the parameters stored beside the program. An
  /// ONNX file becomes a program and its parameters.
  static Model Load(const Path& path, const Options& options = {});

  const ProgramDesc& program() const { return *program_; }

  /// Where it runs. A distributed model has the GPU of its rank.
  Place place() const { return executor_->options().place; }
  /// This process among those that train the model: 0 of 1, unless it is distributed.
  int rank() const;
  int num_ranks() const;

  /// Runs the program as it is written, and so in train mode. No `fetches` means the program's own.
  Function Run(const Names& fetches = {}) const;
  /// As Run, in eval mode: `dropout`, `batch_norm` and any other operator with an `is_test`
  /// attribute have it set. A program of Fluid's, or with its own optimizer, keeps its own mode.
  Function Predict(const Names& fetches = {}) const;
  /// Always in eval mode. Only what leads to a fetch runs, and no parameter changes.
  Function Evaluate(const Names& fetches = {}) const;
  /// As Run, and any `x@GRAD` among the fetches is the gradient of the sum of `loss`.
  Function Differentiate(const std::string& loss, const Names& fetches) const;
  /// As Differentiate, and each call takes one step of the optimizer. A fetched parameter has its
  /// value after the step.
  Function Minimize(const std::string& loss, const Optimizer& optimizer = {},
                    const Names& fetches = {}) const;
  /// For a caller that computes the loss itself. Function::Forward runs the program once, as Run
  /// does, and returns a Pullback, which takes the gradients of `fetches` to those of `wanted`.
  /// With `read_only`, a run changes no parameter, so parameters can be fed without a copy.
  Function Split(const Names& fetches, const Names& wanted, bool read_only = false) const;

  /// Runs a program that gives parameters their first values.
  void RunStartup(ProgramDesc startup);
  /// Sets those parameters that a folder or a combined file holds, and logs and returns the names
  /// of the others. It refuses a saved model that has lost a file, or in which an automatic name
  /// such as `linear_0` is another layer's.
  Names LoadParameters(const Path& path);
  /// The model keeps copies.
  void SetParameters(Batch values);
  /// Copies on the CPU of those that are set.
  Batch Parameters() const;
  /// A copy on the CPU of one, which must be set.
  LoDTensor Parameter(const std::string& name) const;

  /// Writes the program, without any gradient or optimizer operators, and the parameters.
  void Save(const Path& path, Layout layout = Layout::kSeparate) const;
  /// As Save, for just what Evaluate needs to compute `fetches` from `feeds`, which become the
  /// program's own. A feed may be a computed variable. No `feeds` means the inputs that are needed.
  /// A path that ends in .onnx selects ONNX (docs/onnx_export.md), whatever `layout` is.
  void Export(const Path& path, const Names& feeds, const Names& fetches,
              Layout layout = Layout::kSeparate) const;

  /// Replaces `file`, in one step, by the parameters, the optimizers' state, the random state and
  /// `position`: any bytes that tell the caller where to go on, and at what learning rate.
  void SaveCheckpoint(const Path& file, const std::string& position = "") const;
  /// May throw, to refuse a checkpoint by its position and the types of its optimizers.
  using CheckpointCheck = std::function<void(const std::string& position, const Names& optimizers)>;
  /// Returns to that state, and gives back the position. The same steps then give the same bits.
  /// A checkpoint of another optimizer is refused, here or else by the first call of Minimize.
  std::string LoadCheckpoint(const Path& file, const CheckpointCheck& check = {});

  /// Internal. All that a model of the same program needs to become an exact copy of this one.
  ModelState State() const { return executor_->Snapshot(); }
  void SetState(ModelState state);

 private:
  friend class Streams;

  Function Make(Goal goal) const;
  Model With(ProgramDesc program) const;
  void CheckParameters(const Batch& values) const;

  std::shared_ptr<const ProgramDesc> program_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<OptimizersInUse> optimizers_;
};

}  // namespace lodflow
