// The passes trust what an operator states of itself, so each statement is checked on the
// operator's cases.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "api/distributed/shards.h"
#include "api/model.h"
#include "compiler/analysis/properties.h"
#include "framework/paddle2.h"
#include "operators/common/axes.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/operator_samples.h"

namespace lodflow::test {
namespace {

using Of = Independence::Of;

// An operator may name an output that it does not write, as a frozen batch_norm does.
Batch Results(const OperatorSample& sample, const Batch& feeds) {
  const std::unique_ptr<Operator> op = Instantiate(sample.op);
  Names written = sample.op.Writes();
  std::erase_if(written, [&](const std::string& name) {
    return std::ranges::count(op->arguments(), name, &Operator::Argument::name) == 0;
  });
  return Model(sample.Program(feeds)).Run(written)(feeds);
}

// All inputs but the `fixed` ones have an unknown number of rows, as those of a batch do.
Properties PropertiesOf(const OperatorSample& sample, const NameSet& fixed = {}) {
  return {sample.op, [&](const std::string& name) {
            const LoDTensor& tensor = sample.feeds.at(name);
            const Dims dims =
                fixed.contains(name) ? tensor.dims() : tensor.dims().With(0, kUnknown);
            return LoDTensor(LoD::Empty(tensor.NumLevels()), Tensor(tensor.dtype(), dims));
          }};
}

Names BatchOf(const OperatorSample& sample, const Independence& stated) {
  const std::unique_ptr<Operator> op = Instantiate(sample.op);
  Names batch;
  for (const InputSlot slot : stated.batch) {
    for (int i = 0; i < slot.size; ++i) batch.push_back(op->arguments()[slot.first + i].name);
  }
  return batch;
}

// What looks like a batch and is none: a scalar of Paddle 2, a row that is broadcast to those of
// another input, or an empty term of a sum.
NameSet FixedAmong(const OperatorSample& sample, const Names& batch) {
  const auto rows = [&](const std::string& name) { return sample.feeds.at(name).dims()[0]; };
  NameSet fixed;
  for (const std::string& name : batch) {
    const auto is_taller = [&](const std::string& other) { return rows(other) > rows(name); };
    const bool stretched = rows(name) <= 1 && sample.feeds.at(name).NumLevels() == 0 &&
                           std::ranges::any_of(batch, is_taller);
    if (stretched || sample.op.FindAttr(kScalarInputs) != nullptr) fixed.insert(name);
  }
  return fixed;
}

LoDTensor WithoutLoD(const LoDTensor& tensor) { return LoDTensor(Tensor(tensor)); }

// The tensors of one name, one after another.
LoDTensor Joined(const std::vector<Batch>& parts, const std::string& name) {
  const LoDTensor& first = parts[0].at(name);
  LoDBuilder lod(first.NumLevels());
  std::vector<std::byte> bytes;
  int64_t rows = 0;
  for (const Batch& part : parts) {
    const LoDTensor& tensor = part.at(name);
    LODFLOW_CHECK(tensor.dims().With(0, 0) == first.dims().With(0, 0),
                  "the parts of {} have the shapes {} and {}", name, first.dims(), tensor.dims());
    if (first.NumLevels() > 0) lod.AddElements(tensor.lod(), 0, {0, tensor.NumElements()});
    std::copy_n(tensor.raw_data(), tensor.numel() * SizeOf(tensor.dtype()),
                std::back_inserter(bytes));
    rows += tensor.dims()[0];
  }
  Tensor joined(first.dtype(), first.dims().With(0, rows));
  std::ranges::copy(bytes, joined.Allocate(HostAllocator()));
  return {lod.Build(), std::move(joined)};
}

void ExpectPartsGiveTheWhole(const OperatorSample& sample, const Names& batch,
                             std::vector<Batch> parts) {
  Batch whole = sample.feeds;
  for (const std::string& name : batch) whole[name] = Joined(parts, name);
  for (Batch& part : parts) part = Results(sample, part);
  for (const auto& [name, result] : Results(sample, whole))
    EXPECT_TENSOR(Joined(parts, name), result) << name;
}

// A batch of the same shapes, with other real values.
Batch Shrunk(Batch feeds, const Names& batch) {
  for (const std::string& name : batch) {
    LoDTensor& tensor = feeds.at(name);
    if (!IsFloat(tensor.dtype())) continue;
    std::vector<double> values = ToDoubles(tensor);
    for (double& value : values) value = value > 0 ? value / 2 : value;
    tensor = FromDoubles(values, tensor.dtype(), tensor.dims(), tensor.lod());
  }
  return feeds;
}

// Nothing if data parallelism could not cut the batch either.
std::vector<Batch> Shards(const Batch& feeds, const Names& batch) {
  try {
    return {ShardOf(feeds, batch, 0, 2), ShardOf(feeds, batch, 1, 2)};
  } catch (const Error&) {
    return {};
  }
}

void ExpectEachRowIsComputedAlone(const OperatorSample& sample, const Names& batch) {
  const Batch whole = Results(sample, sample.feeds);
  const int64_t rows = sample.feeds.at(batch[0]).dims()[0];
  const auto row_of = [](const LoDTensor& tensor, int64_t row) {
    return LoDTensor(tensor.Slice(row, row + 1));
  };
  constexpr int64_t kMostRows = 16;
  for (int64_t row = rows - 1; row >= 0; row -= rows / kMostRows + 1) {
    Batch feeds = sample.feeds;
    for (const std::string& name : batch) feeds[name] = row_of(feeds[name], row);
    for (const auto& [name, result] : Results(sample, feeds)) {
      ASSERT_EQ(whole.at(name).dims()[0], rows) << name;
      EXPECT_TENSOR(result, row_of(whole.at(name), row)) << name << ", row " << row;
    }
  }
}

TEST(EveryOperatorThatStatesIndependence, GivesTheSameForPartsOfTheBatch) {
  NameSet stating;
  NameSet asked;
  for (const OperatorSample& sample : OperatorSamples()) {
    SCOPED_TRACE(sample.name);
    const NameSet fixed = FixedAmong(sample, BatchOf(sample, PropertiesOf(sample).Independent()));
    const auto is_fixed = [&](const std::string& name) { return fixed.contains(name); };
    const Independence stated = PropertiesOf(sample, fixed).Independent();
    if (stated.of == Of::kNothing) continue;
    stating.insert(sample.op.type);
    const Names batch = BatchOf(sample, stated);
    if (batch.empty() || std::ranges::any_of(batch, is_fixed)) continue;
    asked.insert(sample.op.type);
    EXPECT_NO_THROW({
      ExpectPartsGiveTheWhole(sample, batch, {sample.feeds, Shrunk(sample.feeds, batch)});
      const std::vector<Batch> shards = Shards(sample.feeds, batch);
      if (!shards.empty()) ExpectPartsGiveTheWhole(sample, batch, shards);
      if (stated.of == Of::kRows) ExpectEachRowIsComputedAlone(sample, batch);
    });
  }
  for (const std::string& type : stating) EXPECT_TRUE(asked.contains(type)) << type;
  for (const char* type : {"tanh", "elementwise_add", "less_than", "mul", "fc", "matmul", "concat",
                           "reshape2", "layer_norm", "lookup_table", "reduce_sum", "gru_unit",
                           "lstm", "sequence_pool", "sequence_attention", "linear_chain_crf"}) {
    EXPECT_TRUE(asked.contains(type)) << type;
  }
}

double Combine(ReducedAxes::By by, const std::vector<double>& terms) {
  using By = ReducedAxes::By;
  if (by == By::kMax) return std::ranges::max(terms);
  if (by == By::kMin) return std::ranges::min(terms);
  if (by == By::kProduct) return std::reduce(terms.begin(), terms.end(), 1.0, std::multiplies());
  return std::reduce(terms.begin(), terms.end()) / (by == By::kMean ? terms.size() : 1);
}

TEST(EveryOperatorThatStatesAReduction, ComputesIt) {
  NameSet asked;
  for (const OperatorSample& sample : OperatorSamples()) {
    SCOPED_TRACE(sample.name);
    const std::optional<ReducedAxes> reduced = PropertiesOf(sample).Reduces();
    if (!reduced) continue;
    const LoDTensor& x = sample.feeds.at(sample.op.Reads()[0]);
    const std::vector<double> values = ToDoubles(x);
    const auto is_nan = [](double value) { return std::isnan(value); };
    if (values.empty() || std::ranges::any_of(values, is_nan)) continue;
    asked.insert(sample.op.type);
    // The terms of one result differ only in their positions on the reduced axes.
    const Dims strides = StridesOf(x.dims());
    std::map<int64_t, std::vector<double>> groups;
    for (int64_t i = 0; i < x.numel(); ++i) {
      int64_t first = i;
      for (const int64_t axis : reduced->axes)
        first -= i / strides[axis] % x.dims()[axis] * strides[axis];
      groups[first].push_back(values[i]);
    }
    std::vector<double> expected;
    expected.reserve(groups.size());
    for (const auto& [first, terms] : groups) expected.push_back(Combine(reduced->by, terms));
    Dims dims = x.dims();
    for (const int64_t axis : reduced->axes) dims[axis] = 1;
    if (!reduced->kept) dims = WithoutAxes(dims, AxesOf(dims, reduced->axes));
    const LoDTensor result = Results(sample, sample.feeds).begin()->second;
    EXPECT_TENSOR(result, FromDoubles(expected, result.dtype(), dims, result.lod()));
  }
  for (const char* type : {"mean", "reduce_sum", "reduce_mean", "reduce_max", "reduce_prod"})
    EXPECT_TRUE(asked.contains(type)) << type;
}

TEST(EveryOperatorWithASparseGradient, StatesWhose) {
  for (const OperatorSample& sample : OperatorSamples()) {
    const std::vector<Schema::AttrSpec> attrs = OperatorInfo(sample.op.type).schema().attrs;
    const bool sparse = std::ranges::count(attrs, "is_sparse", &Schema::AttrSpec::name) > 0;
    if (sample.op.type.ends_with("_grad")) continue;
    EXPECT_EQ(SparseInputOf(sample.op).value_or(""), sparse ? sample.op.Input("W")[0] : "")
        << sample.name;
  }
}

ProgramDesc Decomposed(const OperatorSample& sample) {
  const Decomposition decomposition = PropertiesOf(sample).Decompose();
  ProgramDesc program = sample.Program(sample.feeds);
  program.blocks[0].ops = decomposition.ops;
  for (const VarDesc& var : decomposition.temporaries.vars()) program.blocks[0].AddVar(var);
  return program;
}

// The results, and the gradients of the sum of their cubes. The squares of a normalized result
// would have a constant sum.
Batch ResultsAndGradients(const OperatorSample& sample, ProgramDesc program) {
  std::vector<OpDesc>& ops = program.blocks[0].ops;
  Names fetches = sample.op.Writes();
  Names terms;
  for (const std::string& result : fetches) {
    const Names term = {terms.emplace_back(result + "_term")};
    ops.push_back({"pow", {{"X", {result}}}, {{"Out", {result + "_cubes"}}}, {{"factor", 3.0}}});
    ops.push_back({"mean", {{"X", {result + "_cubes"}}}, {{"Out", term}}});
  }
  ops.push_back(SumOp(terms, "loss"));
  std::ranges::transform(RealFeeds(sample.feeds), std::back_inserter(fetches), GradientName);
  return Model(program).Differentiate("loss", fetches)(sample.feeds);
}

OperatorSample SampleOf(const std::string& statement, const Batch& feeds) {
  return {statement, Script(statement, feeds).blocks[0].ops[0], feeds};
}

TEST(EveryDecomposition, GivesTheResultsAndGradientsOfItsOperator) {
  std::vector<OperatorSample> samples = OperatorSamples();
  const Batch gru = {{"x", Noise({3, 6}, 0)}, {"h", Noise({3, 2}, 1)}, {"w", Noise({2, 6}, 2)}};
  samples.push_back(SampleOf("y = gru_unit(x, h, w, origin_mode=true)", gru));
  samples.push_back(SampleOf("y = gru_unit(x, h, w, activation=3, gate_activation=0)", gru));
  samples.push_back(
      SampleOf("y m v = layer_norm(x, s, b, epsilon=0.1)",
               {{"x", Noise({2, 3, 2}, 0)}, {"s", Noise({6}, 1)}, {"b", Noise({6}, 2)}}));
  NameSet asked;
  for (const OperatorSample& sample : samples) {
    SCOPED_TRACE(sample.name);
    const ProgramDesc decomposed = Decomposed(sample);
    if (decomposed.blocks[0].ops.empty()) continue;
    asked.insert(sample.op.type);
    const Batch actual = ResultsAndGradients(sample, decomposed);
    for (const auto& [name, expected] : ResultsAndGradients(sample, sample.Program(sample.feeds)))
      EXPECT_TENSOR(WithoutLoD(actual.at(name)), WithoutLoD(expected), 1e-9) << name;
  }
  for (const char* type : {"softmax", "log_softmax", "layer_norm", "lstm_unit", "gru_unit"})
    EXPECT_TRUE(asked.contains(type)) << type;
}

// The first mean of most of these rows is rounded, and ε would magnify what is left.
TEST(TheDecompositionOfLayerNorm, KeepsAConstantRowAtZero) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kWidth = 7;
  std::vector<double> values;
  for (int64_t row = 1; row <= kRows; ++row) values.insert(values.end(), kWidth, 123.456 * row);
  const OperatorSample sample =
      SampleOf("y = layer_norm(x)", {{"x", FromDoubles(values, kFloat32, {kRows, kWidth})}});
  const Model model(Decomposed(sample), {.optimize = false});
  EXPECT_THAT(ToDoubles(model.Run({"y"})(sample.feeds)["y"]), testing::Each(0.0));
}

}  // namespace
}  // namespace lodflow::test
