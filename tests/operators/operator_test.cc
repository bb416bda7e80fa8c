// Runs the table of cases/. On each place, in float64 and float32, with and without `optimize`, a
// case must give its expected values, and the gradients that finite differences give on the CPU.
#include <algorithm>

#include "compiler/fluid/fluid_gradients.h"
#include "compiler/passes/pair_operators.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "framework/runtime/plan.h"
#include "tests/cases/case.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"

namespace lodflow::test {
namespace {

// The items of `tensor` in `order`, where -1 is an empty sequence or a row of `pad`.
LoDTensor Rearranged(const LoDTensor& tensor, const std::vector<int64_t>& order, double pad) {
  const std::vector<double> old = ToDoubles(tensor);
  const int64_t width = tensor.dims().With(0, 1).Product();
  LoDBuilder lod(tensor.NumLevels());
  std::vector<double> values;
  for (const int64_t item : order) {
    if (item >= 0) {
      const Range rows = lod.AddElements(tensor.lod(), 0, {item, item + 1});
      values.insert(values.end(), old.begin() + rows.begin * width, old.begin() + rows.end * width);
    } else if (tensor.lod().empty()) {
      values.insert(values.end(), width, pad);
    } else {
      lod.AddLength(0, 0);
    }
  }
  return FromDoubles(values, tensor.dtype(), tensor.dims().With(0, std::ssize(values) / width),
                     lod.Build());
}

// The case itself, and for one over sequences: empty ones first, in the middle, last, alone, and no
// sequences at all.
Cases Variants(const Case& original) {
  Cases variants = {original};
  if (!original.sequences) return variants;
  int64_t count = 0;
  for (const auto& [name, tensor] : original.feeds)
    count = tensor.lod().empty() ? count : tensor.NumElements();
  std::vector<std::vector<int64_t>> orders = {{-1, -1}, {}};
  for (const int64_t position : {int64_t{0}, int64_t{1}, count}) {
    std::vector<int64_t>& order = orders.emplace_back();
    for (int64_t i = 0; i < count; ++i) order.push_back(i);
    order.insert(order.begin() + position, -1);
  }
  for (const std::vector<int64_t>& order : orders) {
    Case& variant = variants.emplace_back(original);
    variant.name += Format(" with the sequences [{}]", Join(order));
    for (Batch* batch : {&variant.feeds, &variant.expected}) {
      for (auto& [name, tensor] : *batch) {
        if (tensor.lod().empty() && std::ranges::count(original.per_sequence, name) == 0) continue;
        tensor = Rearranged(tensor, order, original.pad);
      }
    }
  }
  return variants;
}

// The case with one more result, `loss`: one of its own, times random weights.
Case WithLoss(Case c, const std::string& result) {
  c.script += Format("; loss! = elementwise_mul({}, weights!)", result);
  c.feeds["weights!"] = Noise(c.expected.at(result).dims(), 7);
  return c;
}

Names Differentiated(const Case& c) {
  return c.gradients && !RealFeeds(c.feeds).empty() ? RealFeeds(c.expected) : Names();
}

class OperatorTable : public testing::TestWithParam<std::tuple<size_t, Place>> {
 protected:
  void SetUp() override { SKIP_WITHOUT(place()); }
  static Place place() { return std::get<Place>(GetParam()); }

  // `loss` may be empty.
  static void Check(const Case& c, const std::string& loss, const Batch& expected,
                    double tolerance) {
    for (const DataType real : {kFloat64, kFloat32}) {
      for (const bool optimize : {true, false}) {
        SCOPED_TRACE(Format("{}, in {}, optimize={}", c.name, real, optimize));
        const Batch feeds = WithReal(real, c.feeds);
        const Model model(Script(c.script, feeds, real), {.place = place(), .optimize = optimize});
        const Function run = loss.empty() ? model.Run(NamesOf(expected))
                                          : model.Differentiate(loss, NamesOf(expected));
        for (int again = 0; again < 2; ++again) {
          Batch results = run(feeds);
          for (const auto& [name, value] : WithReal(real, expected)) {
            EXPECT_TENSOR(results[name], value, real == kFloat32 ? 2 * tolerance : tolerance)
                << name;
          }
        }
      }
    }
  }
};

TEST_P(OperatorTable, ValuesAndGradients) {
  for (const Case& c : Variants(AllCases()[std::get<size_t>(GetParam())])) {
    Check(c, "", c.expected, c.tolerance);
    for (const std::string& result : Differentiated(c)) {
      SCOPED_TRACE("the gradient of " + result);
      const Case weighted = WithLoss(c, result);
      const ProgramDesc program = Script(weighted.script, weighted.feeds);
      Check(weighted, "loss!",
            FiniteDifferences(program, weighted.feeds, "loss!", RealFeeds(c.feeds)), 1e-5);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, OperatorTable,
                         testing::Combine(testing::Range(size_t{0}, AllCases().size()),
                                          testing::Values(Place::Cpu(), Place::Cuda())),
                         [](const auto& test) {
                           return AllCases()[std::get<size_t>(test.param)].name +
                                  (std::get<Place>(test.param).is_host() ? "_cpu" : "_cuda");
                         });

// Adds the operators that a run of the case really executes, for its values or for one gradient.
void AddOperatorsRun(const Case& c, const std::string& loss, NameSet& types) {
  ProgramDesc program = Script(c.script, c.feeds);
  Verify(program);
  AdoptFluidGradients(program);
  MakeNamesUnique(program);
  Names fetches = NamesOf(c.expected);
  if (!loss.empty()) {
    AppendBackward(program,
                   {.loss = loss, .wanted = RealFeeds(c.feeds), .feeds = NamesOf(c.feeds)});
    std::ranges::transform(RealFeeds(c.feeds), std::back_inserter(fetches), GradientName);
  }
  for (const bool optimize : {false, true}) {
    if (optimize) PairOperators(program, fetches);
    const Plan plan =
        MakePlan(program, {.feeds = NamesOf(c.feeds), .fetches = fetches, .optimize = false});
    for (const BlockPlan& block : plan.blocks) {
      for (const Instruction& each : block.instructions) types.insert(each.desc.type);
    }
  }
}

TEST(OperatorTableCoverage, EveryOperatorHasACase) {
  // These two are replaced before a run. static_rnn_test.cc and the Fluid fixtures have them.
  NameSet run = {"recurrent", "recurrent_grad"};
  NameSet run_with_empty_sequences;
  for (const Case& c : AllCases()) {
    NameSet types;
    AddOperatorsRun(c, "", types);
    for (const std::string& result : Differentiated(c))
      AddOperatorsRun(WithLoss(c, result), "loss!", types);
    run.insert(types.begin(), types.end());
    if (c.sequences) run_with_empty_sequences.insert(types.begin(), types.end());
  }
  for (const std::string& type : OperatorTypes()) {
    EXPECT_TRUE(run.contains(type)) << type << " has no case in tests/cases/";
    const bool over_sequences =
        type.starts_with("sequence_") || OperatorInfo(type).schema().FindSlot("RankTable", false);
    EXPECT_TRUE(!over_sequences || run_with_empty_sequences.contains(type))
        << type << " has no case with `sequences`";
  }
}

TEST(OperatorTableCoverage, EveryOperatorIsDocumented) {
  for (const std::string& type : OperatorTypes()) {
    const Schema schema = OperatorInfo(type).schema();
    EXPECT_FALSE(OperatorInfo(type).doc.empty()) << type;
    for (const auto& slot : schema.slots)
      EXPECT_FALSE(slot.doc.empty()) << type << " " << slot.name;
    for (const auto& attr : schema.attrs)
      EXPECT_FALSE(attr.doc.empty()) << type << " " << attr.name;
  }
}

TEST(OperatorTableCoverage, EveryKernelHasACudaTwin) {
  SKIP_WITHOUT(Place::Cuda());
  for (const std::string& type : OperatorTypes()) {
    const OpInfo& info = OperatorInfo(type);
    for (int t = 0; t < kNumDataTypes; ++t) {
      EXPECT_EQ(info.cpu.kernels.at(t) != nullptr, info.cuda.kernels.at(t) != nullptr) << type;
    }
  }
}

}  // namespace
}  // namespace lodflow::test
