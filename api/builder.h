//   Builder b;
//   const Var x = b.Input("x", {-1, 8}, 1);
//   const Var w = b.Parameter("w", {8, 2}, Uniform(0.1));
//   const Var y = b.Op("tanh", {{"X", b.Op("mul", {{"X", x}, {"Y", w}})}});
//   b.Fetch(y);
//   Model model(b.program());
//   model.RunStartup(b.startup());
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/analysis/inference.h"
#include "framework/program.h"

namespace lodflow {

/// A variable, by its name.
using Var = std::string;

/// The operator that gives a parameter its first value. The builder adds `shape` and `dtype`.
struct Initializer {
  std::string type;
  OpDesc::Attributes attrs;
};
Initializer Constant(double value);
/// Between -limit and limit.
Initializer Uniform(double limit);
Initializer Gaussian(double deviation);

/// Writes a program, and the startup program for its parameters. Each operator is checked as it is
/// added, so a mistake throws at the line that made it.
class Builder {
 public:
  /// A slot, with one variable or a list.
  struct Argument : Slot {
    Argument(std::string slot, Var variable) : Slot{std::move(slot), {std::move(variable)}} {}
    Argument(std::string slot, Names variables) : Slot{std::move(slot), std::move(variables)} {}
  };
  using Arguments = std::vector<Argument>;

  Builder() = default;
  /// Goes on from the programs that another builder has written.
  Builder(ProgramDesc program, ProgramDesc startup);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  const ProgramDesc& program() const { return program_; }
  const ProgramDesc& startup() const { return startup_; }

  Var Input(const std::string& name, const Dims& dims, int lod_level = 0,
            DataType dtype = DataType::kFloat32);
  Var Parameter(const std::string& name, const Dims& dims, const Initializer& initializer,
                DataType dtype = DataType::kFloat32);
  /// A new variable of the current block, for an operator to write.
  Var Local(const std::string& hint);
  void StopGradient(const Var& variable);
  /// Adds to the program's own fetches.
  void Fetch(const Var& variable);

  /// The type, dims and LoD depth of a tensor, as far as they are known before a run.
  LoDTensor ShapeOf(const Var& variable);

  /// Adds an operator with new variables for its outputs, and returns that of its first output
  /// slot that is not optional.
  Var Op(const std::string& type, const Arguments& inputs, const OpDesc::Attributes& attrs = {});
  /// Adds an operator that writes these variables.
  void Write(const std::string& type, const Arguments& inputs, const Arguments& outputs,
             const OpDesc::Attributes& attrs = {});

  /// `body` adds the operators of the block, and must update `condition`.
  void While(const Var& condition, const std::function<void()>& body);
  void If(const Var& condition, const std::function<void()>& body);
  /// A block of the operators that `body` adds, as the `sub_block` of an operator to be added next.
  Attribute Block(const std::function<void()>& body);

  /// Inside a block: what `add` adds comes before the operator that runs the block.
  void Outside(const std::function<void()>& add);

  /// `observer` is told where each further operator is inserted, so that a front end can note which
  /// line of its user's code it stands for.
  using Observer = std::function<void(int block, int index)>;
  void Observe(Observer observer) { observer_ = std::move(observer); }

 private:
  VarDesc& Declare(VarDesc var, int block);
  void Append(OpDesc op);
  void Insert(OpDesc op, int block, int64_t index);
  void In(int block, const std::function<void()>& add);

  ProgramDesc program_;
  ProgramDesc startup_;
  ShapeInference inference_{program_};
  Observer observer_;
  int block_ = 0;
  int next_name_ = 0;
};

}  // namespace lodflow
