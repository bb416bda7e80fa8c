// Changes to a trial that runs. One that finds nothing to change throws an Error.
#pragma once

#include <functional>
#include <limits>

#include "tests/fuzz/trial.h"
#include "tests/support/dice.h"

namespace lodflow::test {

// feed_edits.cc. The first three change all feeds together, so that they are likely still to fit.
void ChangeASize(Trial& trial, Dice& dice);
void ChangeALoD(Trial& trial, Dice& dice);
void ChangeAType(Trial& trial, Dice& dice);
void MisshapeAFeed(Trial& trial, Dice& dice);
void ChangeValues(Trial& trial, Dice& dice);

// operator_edits.cc
void ChangeAnAttribute(Trial& trial, Dice& dice);
void ChangeAnOperator(Trial& trial, Dice& dice);
void FillAnOptionalSlot(Trial& trial, Dice& dice);
void Rewire(Trial& trial, Dice& dice);
void ChangeADeclaration(Trial& trial, Dice& dice);
void ChangeTheGoal(Trial& trial, Dice& dice);

// program_edits.cc
/// Feeds a result to another program, or takes a feed from one.
void Chain(Trial& trial, Dice& dice);
/// Puts some operators in a loop or a branch.
void Enclose(Trial& trial, Dice& dice);
/// Makes the whole program the step of a dynamic RNN.
void MakeItAStep(Trial& trial, Dice& dice);
/// Leaves one operator of the backward pass, fed with what it would have read.
void IsolateAGradient(Trial& trial, Dice& dice);

/// Gives a feed the type, sizes and LoD of `like`, and changes the other feeds to match.
void Refit(Trial& trial, const std::string& name, const LoDTensor& like, Dice& dice);
/// The values of `tensor`, repeated as needed.
LoDTensor Reshaped(const LoDTensor& tensor, const Dims& dims, const LoD& lod, Dice& dice);
/// Cuts `count` items into sequences, some of them empty.
std::vector<int64_t> AnyOffsets(int64_t count, Dice& dice);
LoD::Lists OffsetsOf(const LoD& lod);

template <class Items>
auto& Pick(Items& items, Dice& dice) {
  LODFLOW_CHECK(!items.empty(), "there is nothing to pick");
  return *std::next(items.begin(), dice.Between(0, std::ssize(items) - 1));
}

/// Most are small. The others are where sums and products overflow.
inline int64_t AnyInteger(Dice& dice) {
  if (!dice.OneIn(4)) return dice.OneIn(4) ? dice.Between(-9, 20) : dice.Between(-2, 4);
  const uint64_t power = uint64_t{1} << dice.Among({8, 16, 30, 31, 31, 32, 40, 55, 62, 63, 63});
  return static_cast<int64_t>((dice.OneIn(3) ? -power : power) + dice.Between(-1, 1));
}

inline double AnyReal(Dice& dice) {
  using Limits = std::numeric_limits<double>;
  if (!dice.OneIn(3)) return static_cast<double>(dice.Between(-8, 12)) / 4;
  const double size =
      dice.Among({1e-40, 1e-7, 100.0, 3e9, 1e19, 1e300, Limits::infinity(), Limits::quiet_NaN()});
  return dice.OneIn(3) ? -size : size;
}

}  // namespace lodflow::test
