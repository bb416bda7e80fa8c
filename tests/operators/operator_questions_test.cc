// Questions that each operator of cases/ is asked, with no work on the part of its case. An
// operator to which one does not apply is named in the `exempt` of a case.
#include <algorithm>
#include <cmath>
#include <optional>

#include "api/builder.h"
#include "api/model.h"
#include "compiler/analysis/formulas_of.h"
#include "framework/registry.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/operator_samples.h"
#include "tests/support/relative_error.h"
#include "tests/support/sanitizers.h"

namespace lodflow::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Nothing if the work is refused.
template <class Work>
std::optional<Batch> Attempt(const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    return std::nullopt;
  }
}

Batch Results(const OperatorSample& sample, const Batch& feeds) {
  return Model(sample.Program(feeds)).Run(sample.op.Writes())(feeds);
}

LoDTensor Like(const LoDTensor& tensor, const std::vector<double>& values) {
  return FromDoubles(values, tensor.dtype(), tensor.dims(), tensor.lod());
}

Batch With(Batch feeds, const std::string& name, int64_t element, double value) {
  std::vector<double> values = ToDoubles(feeds.at(name));
  values[element] = value;
  feeds[name] = Like(feeds.at(name), values);
  return feeds;
}

bool HasNan(const LoDTensor& tensor) {
  return std::ranges::any_of(ToDoubles(tensor), [](double value) { return std::isnan(value); });
}

// Its forward operator has met the same inputs, and has shown or refused what is wrong with them.
bool IsGradient(const OperatorSample& sample) { return sample.op.type.ends_with("_grad"); }

class EveryOperator : public OnEachPlace {};
ON_EACH_PLACE(EveryOperator);

// A result depends on an element if it changes when the element is made very large or very small.
void ExpectNanComesOut(const Function& run, const Batch& feeds, const std::string& input,
                       int64_t element) {
  const auto results_for = [&](double value) {
    return Attempt([&] { return run(With(feeds, input, element, value)); });
  };
  const std::optional<Batch> with_nan = results_for(kNan);
  if (!with_nan) return;
  const Batch usual = run(feeds);
  for (const double extreme : {-1000.0, 1000.0}) {
    const Batch changed = results_for(extreme).value_or(usual);
    for (const auto& [result, value] : usual) {
      const bool depends = IsFloat(value.dtype()) && !Difference(changed.at(result), value).empty();
      EXPECT_TRUE(!depends || HasNan(with_nan->at(result)))
          << result << " hides a NaN in element " << element << " of " << input;
    }
  }
}

TEST_P(EveryOperator, ShowsANan) {
  for (const OperatorSample& sample : OperatorSamples()) {
    if (IsGradient(sample) || IsExempt(sample, &Case::Exemptions::nan)) continue;
    SCOPED_TRACE(sample.name);
    for (const DataType real : {kFloat32, kFloat64}) {
      const Batch feeds = WithReal(real, sample.feeds);
      const Model model(sample.Program(feeds), {.place = place()});
      const Function run = model.Run(sample.op.Writes());
      for (const std::string& input : RealFeeds(sample.feeds)) {
        const int64_t count = feeds.at(input).numel();
        if (count == 0) continue;
        for (const int64_t element : std::set<int64_t>{0, count / 2, count - 1}) {
          ExpectNanComesOut(run, feeds, input, element);
        }
      }
    }
  }
}

// As when `where` does not select the result.
TEST_P(EveryOperator, WithAFormulaPassesOnAGradientOfZero) {
  for (const OperatorSample& sample : OperatorSamples()) {
    const std::optional<Formulas> formulas = FormulasOf(sample.op);
    if (!formulas || formulas->derivatives.empty() || RealFeeds(sample.feeds).empty()) continue;
    SCOPED_TRACE(sample.name);
    Batch feeds;
    for (const auto& [name, tensor] : sample.feeds) {
      feeds[name] = Dense("[NaN, Infinity, -Infinity, 0, -1]", kFloat32);
    }
    ProgramDesc program = sample.Program(feeds);
    program.blocks[0].ops.push_back(
        {"scale", {{"X", sample.op.Writes()}}, {{"Out", {"loss"}}}, {{"scale", 0.0}}});
    Names gradients;
    std::ranges::transform(NamesOf(feeds), std::back_inserter(gradients), GradientName);
    const Model model(program, {.place = place(), .optimize = false});
    for (const auto& [name, gradient] : model.Differentiate("loss", gradients)(feeds)) {
      EXPECT_TENSOR(gradient, Dense("[0, 0, 0, 0, 0]", kFloat32)) << name;
    }
  }
}

LoDTensor Rotated(const LoDTensor& tensor) {
  std::vector<double> values = ToDoubles(tensor);
  std::rotate(values.begin(), values.begin() + tensor.numel() / tensor.dims()[0], values.end());
  return Like(tensor, values);
}

// A plain tensor of nearly the same values, so that no two rows are alike by chance.
LoDTensor WithoutSymmetry(const LoDTensor& tensor) {
  std::vector<double> values = ToDoubles(tensor);
  for (size_t i = 0; IsFloat(tensor.dtype()) && i < values.size(); ++i) {
    values[i] *= 1 - static_cast<double>(i % 16) / 100;
  }
  return FromDoubles(values, tensor.dtype(), tensor.dims());
}

// Of plain tensors: whether moving the rows of all inputs alike at most moves those of the results,
// while it matters if only `a` or only `b` is moved.
bool PairsRows(const OperatorSample& sample, const Batch& feeds, const std::string& a,
               const std::string& b) {
  const int64_t rows = feeds.at(a).dims()[0];
  const std::optional<Batch> usual = Attempt([&] { return Results(sample, feeds); });
  const auto only_moves = [&](const std::string& chosen) {
    Batch moved = feeds;
    for (auto& [name, tensor] : moved) {
      if (chosen.empty() ? tensor.dims()[0] == rows : name == chosen) tensor = Rotated(tensor);
    }
    const std::optional<Batch> results = Attempt([&] { return Results(sample, moved); });
    return results && std::ranges::all_of(*results, [&](const auto& result) {
             const LoDTensor& before = usual->at(result.first);
             if (Difference(result.second, before).empty()) return true;
             return chosen.empty() && before.dims()[0] == rows &&
                    Difference(result.second, Rotated(before)).empty();
           });
  };
  return usual && only_moves("") && !only_moves(a) && !only_moves(b);
}

// Returns whether the question applies to the two inputs: they are sequences that line up, or rows
// that the operator pairs.
bool ExpectMisalignmentIsRefused(const OperatorSample& sample, const std::string& a,
                                 const std::string& b) {
  Batch feeds = sample.feeds;
  const int64_t rows = feeds.at(a).dims()[0];
  if (rows < 2 || feeds.at(b).dims()[0] != rows) return false;
  LoD lod = feeds.at(a).lod();
  if (lod.empty() || lod != feeds.at(b).lod()) {
    for (auto& [name, tensor] : feeds) tensor = WithoutSymmetry(tensor);
    if (feeds.at(a).dims().rank() != feeds.at(b).dims().rank() || !PairsRows(sample, feeds, a, b))
      return false;
    lod = {{0, 1, rows}};
  }
  // The first sequence takes all rows, or gives all of its own to the last.
  LoD::Lists offsets;
  for (int level = 0; level < lod.NumLevels(); ++level) {
    offsets.emplace_back(lod[level].begin(), lod[level].end());
  }
  std::vector<int64_t>& last = offsets.back();
  if (last.size() < 3) return false;
  std::fill(last.begin() + 1, last.end() - 1, last[1] < rows ? rows : 0);
  feeds.at(a).set_lod(lod);
  feeds.at(b).set_lod(LoD::FromOffsets(offsets));
  EXPECT_ERROR(Results(sample, feeds), "do not line up");
  return true;
}

// This is a matter of InferShape, which is the same for each place.
TEST(EveryOperatorThatPairsRows, RefusesSequencesThatDoNotLineUp) {
  NameSet asked;
  for (const OperatorSample& sample : OperatorSamples()) {
    const Schema schema = Instantiate(sample.op)->schema();
    const auto updates = [](const Schema::SlotSpec& slot) { return slot.in_place_of >= 0; };
    if (IsGradient(sample) || IsExempt(sample, &Case::Exemptions::alignment) ||
        std::ranges::any_of(schema.slots, updates)) {
      continue;
    }
    // Sizes and lengths are no rows.
    Names inputs;
    for (const Slot& slot : sample.op.inputs) {
      if (schema.FindSlot(slot.name, false)->Is(kHostValue)) continue;
      inputs.insert(inputs.end(), slot.arguments.begin(), slot.arguments.end());
    }
    for (auto a = inputs.begin(); a != inputs.end(); ++a) {
      for (auto b = a + 1; b != inputs.end(); ++b) {
        SCOPED_TRACE(Format("{}: {} and {}", sample.name, *a, *b));
        if (ExpectMisalignmentIsRefused(sample, *a, *b)) asked.insert(sample.op.type);
      }
    }
  }
  for (const char* type :
       {"elementwise_add", "logical_and", "sum", "concat", "where", "accuracy", "cos_sim",
        "softmax_with_cross_entropy", "linear_chain_crf", "lstm_unit"}) {
    EXPECT_TRUE(asked.contains(type)) << type;
  }
}

// `tensor` repeated along its first or last axis. Each sequence is repeated on its own.
LoDTensor Repeated(const LoDTensor& tensor, bool first_axis, int64_t times) {
  const int axis = first_axis ? 0 : tensor.dims().rank() - 1;
  const AxisSplit split = tensor.dims().Around(axis);
  const int levels = tensor.NumLevels();
  const bool by_sequence = axis == 0 && levels > 0;
  const int64_t runs = by_sequence ? tensor.NumElements(levels - 1) : split.outer;
  LoDBuilder lod(by_sequence ? tensor.lod().Upper(levels - 1) : tensor.lod(), by_sequence ? 1 : 0);
  LoDTensor result(Tensor(tensor.dtype(), tensor.dims().With(axis, split.count * times)));
  std::byte* to = result.Allocate(HostAllocator());
  const int64_t bytes = split.inner * SizeOf(tensor.dtype());
  for (int64_t run = 0; run < runs; ++run) {
    const Range rows = by_sequence ? tensor.lod().Rows(levels - 1, {run, run + 1})
                                   : Range{run * split.count, (run + 1) * split.count};
    if (by_sequence) lod.AddLength(levels - 1, rows.size() * times);
    const int64_t total = rows.size() * bytes * times;
    int64_t done = rows.size() * bytes;
    std::copy_n(tensor.raw_data() + rows.begin * bytes, done, to);
    for (; done < total; done *= 2) std::copy_n(to, std::min(done, total - done), to + done);
    to += total;
  }
  result.set_lod(lod.Build());
  return result;
}

int64_t Largest(const Batch& batch) {
  int64_t largest = 1;
  for (const auto& [name, tensor] : batch) largest = std::max(largest, tensor.numel());
  return largest;
}

// A sample in which one axis of the first input grows, with the axes of that size in the others.
class Lengthened {
 public:
  Lengthened(const OperatorSample& sample, bool first_axis, Place place)
      : sample_(sample), first_axis_(first_axis), place_(place) {}

  // The real results, and the gradients of the first one's cubes if it has any.
  Batch Run(DataType real, int64_t times) const {
    const Batch feeds = Feeds(real, times);
    ProgramDesc program = sample_.Program(feeds);
    const Names results = RealFeeds(Results(sample_, sample_.feeds));
    const GradientFunction gradient = OperatorInfo(sample_.op.type).gradient;
    if (results.empty() || gradient == NoGradient || gradient == NotDifferentiable) {
      return Model(program, {.place = place_}).Run(sample_.op.Writes())(feeds);
    }
    // The squares of a normalized result would have a constant sum.
    program.blocks[0].ops.push_back(
        {"pow", {{"X", {results[0]}}}, {{"Out", {"loss"}}}, {{"factor", 3.0}}});
    Names fetches = results;
    std::ranges::transform(RealFeeds(sample_.feeds), std::back_inserter(fetches), GradientName);
    return Model(program, {.place = place_}).Differentiate("loss", fetches)(feeds);
  }

 private:
  Batch Feeds(DataType real, int64_t times) const {
    const auto size_of = [&](const Tensor& t) -> int64_t {
      if (t.dims().is_scalar()) return 0;
      return first_axis_ ? t.dims()[0] : t.dims().back();
    };
    const int64_t size = size_of(sample_.feeds.at(sample_.op.Reads()[0]));
    Batch feeds = sample_.feeds;
    for (auto& [name, tensor] : feeds) {
      if (tensor.dtype() == kFloat64) {
        // Sums of small whole numbers would be exact. Both types get the same values.
        std::vector<double> values = ToDoubles(tensor);
        for (double& value : values) value = static_cast<float>(0.9 * value);
        tensor = As(real, Like(tensor, values));
      }
      if (size > 0 && size_of(tensor) == size) tensor = Repeated(tensor, first_axis_, times);
    }
    return feeds;
  }

  const OperatorSample& sample_;
  bool first_axis_;
  Place place_;
};

TEST_P(EveryOperator, KeepsItsAccuracyInLongSums) {
  const int64_t elements = (1 << 16) / TrialStride();
  for (const OperatorSample& sample : OperatorSamples()) {
    const bool is_map = sample.op.Reads().size() == 1 && FormulasOf(sample.op);
    if (is_map || RealFeeds(sample.feeds).empty() || IsExempt(sample, &Case::Exemptions::long_sums))
      continue;
    for (const bool first_axis : {true, false}) {
      SCOPED_TRACE(Format("{}, along the {} axis", sample.name, first_axis ? "first" : "last"));
      const Lengthened lengthened(sample, first_axis, place());
      const auto exact = Attempt([&] { return lengthened.Run(kFloat64, 3); });
      const auto rounded = Attempt([&] { return lengthened.Run(kFloat32, 3); });
      const auto twice = Attempt([&] { return lengthened.Run(kFloat64, 6); });
      // It may not take longer inputs, or give a result for each pair of their elements.
      if (!exact || !rounded || !twice || Largest(*twice) > 2 * Largest(*exact)) continue;
      const int64_t times = elements / std::max(Largest(sample.feeds), Largest(*exact) / 3);
      if (times == 0) continue;
      const Batch long_exact = lengthened.Run(kFloat64, times);
      const Batch long_rounded = lengthened.Run(kFloat32, times);
      for (const std::string& name : RealFeeds(*exact)) {
        if (rounded->at(name).dtype() != kFloat32) continue;
        // Where terms cancel, even a short sum is less accurate.
        const double allowed = 1e-5 + 30 * RelativeError(rounded->at(name), exact->at(name));
        EXPECT_LE(RelativeError(long_rounded.at(name), long_exact.at(name)), allowed) << name;
      }
    }
  }
}

// The operator's program with its state as parameters, and with no name for their next values.
ProgramDesc WithStateLeftOut(const OperatorSample& sample,
                             std::map<std::string, std::string>& state) {
  const auto instance = Instantiate(sample.op);
  ProgramDesc program = sample.Program(sample.feeds);
  for (const Schema::SlotSpec& slot : instance->schema().slots) {
    if (slot.state_of < 0 || slot.Is(kSummary)) continue;
    state[slot.name] = instance->arguments()[slot.state_of].name;
    program.blocks[0].FindVar(state[slot.name])->persistable = true;
    if (slot.Is(kOptional)) program.blocks[0].ops[0].SetOutput(slot.name, {});
  }
  return program;
}

TEST(EveryOperatorWithState, HasItConnectedFromAProgramAndFromTheBuilder) {
  NameSet asked;
  for (const OperatorSample& sample : OperatorSamples()) {
    SCOPED_TRACE(sample.name);
    std::map<std::string, std::string> state;
    const ProgramDesc written = WithStateLeftOut(sample, state);
    if (state.empty()) continue;
    asked.insert(sample.op.type);

    Builder builder;
    for (const VarDesc& var : written.blocks[0].vars()) {
      const Dims& dims = sample.feeds.at(var.name).dims();
      var.persistable ? builder.Parameter(var.name, dims, Constant(0), var.dtype)
                      : builder.Input(var.name, var.dims, var.lod_level, var.dtype);
    }
    Builder::Arguments inputs;
    for (const Slot& slot : sample.op.inputs) inputs.emplace_back(slot.name, slot.arguments);
    builder.Op(sample.op.type, inputs, sample.op.attrs);

    const OpDesc verified = Model(written).program().blocks[0].ops[0];
    for (const auto& [slot, parameter] : state) {
      EXPECT_EQ(builder.program().blocks[0].ops.back().Output(slot), Names{parameter});
      if (!written.blocks[0].ops[0].Output(slot).empty()) continue;
      EXPECT_EQ(verified.Output(slot), Names{parameter});
    }
  }
  for (const char* type : {"auc", "batch_norm", "adam"}) EXPECT_TRUE(asked.contains(type)) << type;
}

// A new operator cannot forget to declare its state, if it names the output as Fluid does.
TEST(EveryOperatorWithState, DeclaresIt) {
  for (const std::string& type : OperatorTypes()) {
    const Schema schema = OperatorInfo(type).schema();
    for (const Schema::SlotSpec& slot : schema.slots) {
      if (!slot.is_output || !slot.name.ends_with("Out") || slot.name == "Out") continue;
      if (schema.FindSlot(slot.name.substr(0, slot.name.size() - 3), false) == nullptr) continue;
      EXPECT_GE(slot.state_of, 0) << type << " " << slot.name;
    }
  }
}

}  // namespace
}  // namespace lodflow::test
