// Writes the script of a dynamic RNN from the mathematics of its step, and makes up the feeds:
//
//   LoopWriter loop;
//   const Term h = loop.State(8);
//   const Term next = Tanh(Product(loop.Input(4), 8) + Product(h, 8));
//   loop.Update(h, next);
//   loop.Output(next);
//   const LoopProgram program = loop.Finish({{3, 0, 5}});
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "tests/support/plain_path.h"

namespace lodflow::test {

class LoopWriter;

/// A tensor that the step can read.
struct Term {
  LoopWriter* loop;
  std::string name;
  int64_t width;
};
inline std::string ToString(const Term& term) { return term.name; }

/// The lengths of the sequences of a batch.
using Lengths = std::vector<int64_t>;

/// Choices that leave the step's mathematics as it is.
struct LoopForm {
  enum class Count {
    kAfterOutputs,  ///< The counter is incremented between outputs and states, as Fluid does it.
    kFirst,         ///< The step works with a copy of its old value.
    kLast,          ///< The states are written at a copy of its new value.
  };

  bool reversed = false;
  Count count = Count::kAfterOutputs;
  /// Selects another order of the operators that computes the same.
  std::optional<uint64_t> shuffle;
};

class LoopWriter {
 public:
  enum class Start {
    kGiven,
    kGivenRanked,       ///< It is not reordered.
    kConstant,          ///< With a row for each sequence.
    kConstantIfRunning  ///< With none for the empty ones, as the builder does it.
  };
  enum class Home { kArray, kVariable };

  explicit LoopWriter(const LoopForm& form = {});
  LoopWriter(const LoopWriter&) = delete;

  Term Input(int64_t width);
  /// A step input of int64, from 0 to height - 1.
  Term Ids(int64_t height);
  Term Static(int64_t width);
  /// After an input.
  Term State(int64_t width, Start start = Start::kGiven, Home home = Home::kArray);
  /// Its values are between -limit and limit.
  Term Weight(const Dims& dims, double limit = 1);
  /// The number of the step, as an int64 of shape [1].
  Term Now();

  /// Adds `call`, such as "tanh(v3)", and gives its result a new name.
  Term Call(int64_t width, const std::string& call);
  std::vector<Term> Call(const std::vector<int64_t>& widths, const std::string& call);
  void Add(const std::string& statement) { step_.push_back(statement); }

  void Update(const Term& state, const Term& next);
  void Output(const Term& value);
  /// Returns only each sequence's last.
  void FinalOutput(const Term& value);

  /// Scores every output, and differentiates for every floating feed.
  LoopProgram Finish(const std::vector<Lengths>& batches) const;

 private:
  using Feed = std::function<LoDTensor(const LoD& lod, uint64_t seed)>;

  std::string Name(std::string_view prefix) { return Format("{}{}", prefix, names_++); }
  std::string Fed(std::string_view prefix, Feed feed);
  std::string RowForEachSequence(std::string_view prefix, int64_t width);
  Term StepInput(int64_t width, Feed feed);
  std::string Initial(int64_t width, Start start);
  std::string Collected(const Term& value);
  std::string Text() const;

  LoopForm form_;
  std::string now_;
  std::string then_;
  int names_ = 0;
  std::map<std::string, Feed> feeds_;
  std::string first_input_;
  std::map<std::string, Home> homes_;
  Names before_;
  Names step_;
  Names updates_;
  Names after_;
  Names outputs_;
};

/// `type(x, arguments)`, for an operator that keeps the width.
Term Apply(std::string_view type, const Term& x, const std::string& arguments = "");
/// `elementwise_<operation>(x, y)`.
Term Combine(std::string_view operation, const Term& x, const Term& y);

inline Term operator+(const Term& x, const Term& y) { return Combine("add", x, y); }
inline Term operator-(const Term& x, const Term& y) { return Combine("sub", x, y); }
inline Term operator*(const Term& x, const Term& y) { return Combine("mul", x, y); }
inline Term operator/(const Term& x, const Term& y) { return Combine("div", x, y); }
inline Term Sigmoid(const Term& x) { return Apply("sigmoid", x); }
inline Term Tanh(const Term& x) { return Apply("tanh", x); }
/// factor × x + offset.
Term Scaled(const Term& x, double factor, double offset = 0);

/// A new weight, whose products are about as large as their operands.
Term Matrix(LoopWriter& loop, int64_t rows, int64_t columns);
/// With a new Matrix.
Term Product(const Term& x, int64_t width);
Term Concat(const Term& x, const Term& y);

}  // namespace lodflow::test
