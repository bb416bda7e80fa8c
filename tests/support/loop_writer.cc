#include "tests/support/loop_writer.h"

#include <cctype>
#include <cmath>

#include "tests/support/dice.h"
#include "tests/support/gradients.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

NameSet WordsOf(std::string_view text) {
  NameSet words;
  std::string word;
  for (const char c : std::string(text) + ' ') {
    if (std::isalnum(c) != 0 || c == '_') {
      word += c;
    } else if (!word.empty()) {
      words.insert(std::exchange(word, ""));
    }
  }
  return words;
}

struct Statement {
  explicit Statement(const std::string& text)
      : text(text), uses(WordsOf(text)), writes(WordsOf(text.substr(0, text.find(" = ")))) {}

  bool Affects(const Statement& other) const {
    return std::ranges::any_of(writes, [&](const auto& name) { return other.uses.contains(name); });
  }

  std::string text;
  NameSet uses;
  NameSet writes;
};

// Moves each statement ahead of some of those before it, as far as neither affects the other.
Names Shuffled(const Names& texts, uint64_t seed) {
  Dice dice(seed);
  std::vector<Statement> order;
  for (const std::string& text : texts) {
    const Statement statement(text);
    const auto bound = std::find_if(order.rbegin(), order.rend(), [&](const Statement& earlier) {
      return earlier.Affects(statement) || statement.Affects(earlier);
    });
    order.insert(order.end() - dice.Between(0, bound - order.rbegin()), statement);
  }
  Names shuffled;
  for (const Statement& statement : order) shuffled.push_back(statement.text);
  return shuffled;
}

}  // namespace

LoopWriter::LoopWriter(const LoopForm& form)
    : form_(form),
      now_(form.count == LoopForm::Count::kFirst ? "now" : "t"),
      then_(form.count == LoopForm::Count::kLast ? "then" : "t") {
  before_ = {"t = fill_constant(shape=[1], dtype=3, force_cpu=true)",
             "zero = fill_constant(shape=[1], dtype=3)"};
  if (form.count == LoopForm::Count::kFirst) step_ = {"now = assign(t)", "t = increment(t)"};
}

std::string LoopWriter::Fed(std::string_view prefix, Feed feed) {
  return feeds_.emplace(Name(prefix), std::move(feed)).first->first;
}

std::string LoopWriter::RowForEachSequence(std::string_view prefix, int64_t width) {
  return Fed(prefix, [=](const LoD& lod, uint64_t seed) {
    return Noise({lod.NumElements(), width}, seed);
  });
}

Term LoopWriter::StepInput(int64_t width, Feed feed) {
  const std::string x = Fed("x", std::move(feed));
  const std::string source = form_.reversed ? x + "_reversed" : x;
  if (form_.reversed) before_.push_back(Format("{} = sequence_reverse({})", source, x));
  if (first_input_.empty()) {
    first_input_ = x;
    before_.insert(before_.end(), {Format("table = lod_rank_table({})", source),
                                   "n = max_sequence_len(table)", "more = less_than(t, n)"});
  }
  before_.push_back(Format("{}_steps = lod_tensor_to_array({}, table)", x, source));
  return Call(width, Format("read_from_array(X={}_steps, I={})", x, now_));
}

Term LoopWriter::Input(int64_t width) {
  return StepInput(width, [=](const LoD& lod, uint64_t seed) {
    return Noise({lod.NumRows(), width}, seed, lod);
  });
}

Term LoopWriter::Ids(int64_t height) {
  return StepInput(1, [=](const LoD& lod, uint64_t seed) {
    Dice dice(seed);
    std::vector<double> ids(lod.NumRows());
    for (double& id : ids) id = dice.Between(0, height - 1);
    return FromDoubles(ids, kInt64, {lod.NumRows(), 1}, lod);
  });
}

Term LoopWriter::Static(int64_t width) {
  const std::string s = RowForEachSequence("s", width);
  before_.push_back(Format("{0}_ranked = reorder_lod_tensor_by_rank({0}, table)", s));
  return Call(width, Format("shrink_rnn_memory({}_ranked, table, {})", s, now_));
}

// The call that makes a state's first value.
std::string LoopWriter::Initial(int64_t width, Start start) {
  if (start == Start::kGiven || start == Start::kGivenRanked) {
    return Format(start == Start::kGiven ? "reorder_lod_tensor_by_rank({}, table)" : "assign({})",
                  RowForEachSequence("initial", width));
  }
  std::string like = first_input_;
  if (start == Start::kConstantIfRunning) {
    like = Name("first");
    before_.push_back(Format("{} = read_from_array(X={}_steps, I=zero)", like, first_input_));
  }
  return Format("fill_constant_batch_size_like({}, shape=[-1 {}], value={}, dtype=REAL)", like,
                width, homes_.size() % 2 == 0 ? 0 : 0.25);
}

Term LoopWriter::State(int64_t width, Start start, Home home) {
  const std::string h = Name("h");
  const std::string initial = Initial(width, start);
  before_.push_back(Format("{}_{} = {}", h, home == Home::kArray ? "first" : "all", initial));
  if (home == Home::kArray) {
    before_.push_back(Format("{0}_steps = write_to_array(X={0}_first, I=zero)", h));
    Add(Format("{0}_all = read_from_array(X={0}_steps, I={1})", h, now_));
  }
  Add(Format("{0} = shrink_rnn_memory({0}_all, table, {1})", h, now_));
  homes_[h] = home;
  return {this, h, width};
}

Term LoopWriter::Weight(const Dims& dims, double limit) {
  const std::string w = Fed("w", [=](const LoD&, uint64_t seed) {
    std::vector<double> values = ToDoubles(Noise(dims, seed));
    for (double& value : values) value *= limit;
    return FromDoubles(values, kFloat64, dims);
  });
  before_.push_back("param " + w);
  return {this, w, dims[dims.rank() - 1]};
}

Term LoopWriter::Now() { return {this, now_, 1}; }

Term LoopWriter::Call(int64_t width, const std::string& call) {
  Term result = {this, Name("v"), width};
  Add(Format("{} = {}", result, call));
  return result;
}

std::vector<Term> LoopWriter::Call(const std::vector<int64_t>& widths, const std::string& call) {
  std::vector<Term> results;
  results.reserve(widths.size());
  for (const int64_t width : widths) results.push_back({this, Name("v"), width});
  // A list fills one slot, and commas go from slot to slot.
  Add(Format(call.starts_with("split") ? "[{}] = {}" : "{} = {}", Join(results), call));
  return results;
}

void LoopWriter::Update(const Term& state, const Term& next) {
  updates_.push_back(homes_.at(state.name) == Home::kArray
                         ? Format("{}_steps = write_to_array(X={}, I={})", state, next, then_)
                         : Format("{}_all = assign({})", state, next));
}

std::string LoopWriter::Collected(const Term& value) {
  std::string y = Name("y");
  Add(Format("{}_steps = write_to_array(X={}, I={})", y, value, now_));
  after_.push_back(Format("{0} = array_to_lod_tensor({0}_steps, table)", y));
  return y;
}

void LoopWriter::Output(const Term& value) {
  const std::string y = Collected(value);
  outputs_.push_back(form_.reversed ? y + "_reversed" : y);
  if (form_.reversed) after_.push_back(Format("{0}_reversed = sequence_reverse({0})", y));
}

void LoopWriter::FinalOutput(const Term& value) {
  const std::string y = Collected(value);
  outputs_.push_back(y + "_last");
  after_.push_back(Format("{0}_last = sequence_pool({0}, pooltype=LAST)", y));
}

std::string LoopWriter::Text() const {
  Names step = step_;
  if (form_.count != LoopForm::Count::kFirst) step.push_back(then_ + " = increment(t)");
  step.insert(step.end(), updates_.begin(), updates_.end());
  if (form_.count == LoopForm::Count::kLast) step.emplace_back("t = increment(t)");
  step.emplace_back("more = less_than(t, n)");
  const auto lines = [&](const Names& statements, std::string_view between) {
    return Join(form_.shuffle ? Shuffled(statements, *form_.shuffle) : statements, between);
  };
  return Format("{}\nwhile(more) {{\n  {}\n}}\n{}\n", lines(before_, "\n"), lines(step, "\n  "),
                lines(after_, "\n"));
}

LoopProgram LoopWriter::Finish(const std::vector<Lengths>& batches) const {
  LoopProgram program = {.script = Text(), .outputs = outputs_, .scored = outputs_};
  uint64_t seed = 0;
  for (const Lengths& lengths : batches) {
    const LoD lod = LoD::FromLengths({lengths});
    Batch& batch = program.batches.emplace_back();
    for (const auto& [name, feed] : feeds_) batch[name] = feed(lod, ++seed);
  }
  program.differentiated = RealFeeds(program.batches.at(0));
  return program;
}

Term Apply(std::string_view type, const Term& x, const std::string& arguments) {
  return x.loop->Call(x.width,
                      Format("{}({}{}{})", type, x, arguments.empty() ? "" : ", ", arguments));
}

Term Combine(std::string_view operation, const Term& x, const Term& y) {
  return x.loop->Call(std::max(x.width, y.width),
                      Format("elementwise_{}({}, {})", operation, x, y));
}

Term Scaled(const Term& x, double factor, double offset) {
  return Apply("scale", x, Format("scale={}, bias={}", factor, offset));
}

Term Matrix(LoopWriter& loop, int64_t rows, int64_t columns) {
  return loop.Weight({rows, columns}, 1.5 / std::sqrt(rows));
}

Term Product(const Term& x, int64_t width) {
  return x.loop->Call(width, Format("mul({}, {})", x, Matrix(*x.loop, x.width, width)));
}

Term Concat(const Term& x, const Term& y) {
  return x.loop->Call(x.width + y.width, Format("concat([{} {}], axis=1)", x, y));
}

}  // namespace lodflow::test
