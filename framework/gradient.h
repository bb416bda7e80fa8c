// A gradient maker adds the operators that turn the gradients of an operator's outputs into those
// of its inputs:
//
//   void SplitGradient(GradientMaker& g) {
//     g.Add({"concat", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}},
//     g.attrs()});
//   }
//
// It need not care whether a variable is used twice or overwritten, or a gradient is missing.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "framework/program.h"

namespace lodflow {

class GradientMaker {
 public:
  /// The forward operator's name and attributes.
  std::string type() const;
  const OpDesc::Attributes& attrs() const { return op_.attrs; }

  /// The values that the forward operator read and wrote.
  const Names& Input(std::string_view slot) const { return values_.Input(slot); }
  const Names& Output(std::string_view slot) const { return values_.Output(slot); }

  /// The gradients to read.
  Names OutputGradient(std::string_view slot) const;
  /// New variables to write, which are then added to the gradients of the inputs. An unwanted one
  /// is kEmptyName.
  Names InputGradient(std::string_view slot);
  /// The inputs' gradients themselves, for an operator that adds to them.
  Names InputAccumulator(std::string_view slot) const;
  /// The gradient of the operator's sub-block.
  Attribute BlockGradient() const { return Attribute::Block(block_gradient_()); }

  /// The type of `<type>_grad`.
  std::string GradientType() const;

  /// Adds an operator, unless all its outputs are unwanted. A built-in operator's maker gets
  /// built-in operators, even if a plug-in has namesakes of them.
  void Add(OpDesc op);

 private:
  friend class Backward;
  GradientMaker(const OpDesc& op, const OpDesc& values, const NameSet& active, int& next_name,
                std::function<int()> block_gradient)
      : op_(op),
        values_(values),
        active_(active),
        next_name_(next_name),
        block_gradient_(std::move(block_gradient)) {}

  struct Contribution {
    std::string variable;
    std::string name;
  };

  const OpDesc& op_;
  const OpDesc& values_;
  const NameSet& active_;
  int& next_name_;
  std::function<int()> block_gradient_;
  std::vector<Contribution> contributions_;
  Ops ops_;
};

using GradientFunction = void (*)(GradientMaker&);

/// The gradient is `<type>_grad`, with the same attributes. Its schema says what it needs: each
/// slot is named after one of the forward operator's, with or without "@GRAD".
void PlainGradient(GradientMaker& g);
/// The gradient of Out is the gradient of X.
void IdentityGradient(GradientMaker& g);
/// The outputs are constants, as far as gradients go.
void NoGradient(GradientMaker& g);
/// A gradient through the operator is an error. Gradient operators and optimizers say this.
void NotDifferentiable(GradientMaker& g);

// The operators that gradients are plumbed with. An unset gradient is zero.

/// `to` becomes a view of `from`.
OpDesc AssignOp(const std::string& from, const std::string& to);
OpDesc SumOp(Names terms, const std::string& to);
/// `to` is `gradient`, with the shape and LoD of `like` and zeros for what is missing.
OpDesc CompleteGradientOp(const std::string& gradient, const std::string& like,
                          const std::string& to);
OpDesc UnsetOp(const std::string& name);

}  // namespace lodflow
