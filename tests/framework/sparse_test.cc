// Sparse gradients of embeddings.
#include <bit>

#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class Sparse : public OnEachPlace {
 protected:
  static LoDTensor Ids(std::string_view lists) { return Seqs(lists, kInt64); }

  // The table after a step on each batch of ids.
  static LoDTensor Trained(const std::string& script, const std::string& optimizer, bool optimize,
                           const std::vector<std::string_view>& batches) {
    const Batch table = {{"w", Dense("[[1, 2], [3, 4], [5, 6], [7, 8]]")}};
    Model model(Script(script + "; param w", {{"ids", Ids("[[0]]")}, *table.begin()}),
                {.place = place(), .optimize = optimize});
    model.SetParameters(table);
    const Function step = model.Minimize("loss", {optimizer, 0.1}, {"loss"});
    for (const std::string_view ids : batches) step({{"ids", Ids(ids)}});
    return model.Parameters()["w"];
  }
};
ON_EACH_PLACE(Sparse);

// Reading the table through a product makes its gradient dense.
TEST_P(Sparse, TrainsAsADenseGradientDoes) {
  const std::string twice =
      "a = lookup_table({0}, ids, is_sparse={1}); "
      "b = lookup_table({0}, ids, is_sparse={1}, padding_idx=3); loss = elementwise_mul(a, b)";
  const std::string dense =
      "one = assign_value(shape=[2, 2], dtype=6, fp32_values=[1, 0, 0, 1]); "
      "v = mul(w, one);" +
      Format(twice, "v", false);
  const std::vector<std::string_view> batches = {"[[2, 0, 2], [3]]", "[[]]", "[[1, 2]]"};
  for (const std::string optimizer : {"sgd", "adagrad", "momentum", "adam"}) {
    for (const bool optimize : {true, false}) {
      EXPECT_TENSOR(Trained(Format(twice, "w", true), optimizer, optimize, batches),
                    Trained(dense, optimizer, optimize, batches), 1e-12)
          << optimizer;
    }
  }
}

TEST_P(Sparse, LazyAdamLeavesOtherRowsAlone) {
  const std::string script = "loss = lookup_table(w, ids)";
  for (const bool optimize : {true, false}) {
    EXPECT_TENSOR(Trained(script, "lazy_adam", optimize, {"[[0, 0]]", "[[3]]"}),
                  Dense("[[0.9, 1.9], [3, 4], [5, 6], [6.925586, 7.925586]]"));
    EXPECT_TENSOR(Trained(script, "adam", optimize, {"[[0, 0]]", "[[3]]"}),
                  Dense("[[0.832994, 1.832994], [3, 4], [5, 6], [6.925586, 7.925586]]"));
  }
}

TEST_P(Sparse, ALookupInsideALoop) {
  const std::string script =
      "x = cast(ids, out_dtype=3); h0 = fill_constant_batch_size_like(x, shape=[-1, 2], dtype=6)" +
      Rnn("e = lookup_table(w, xt); next = sum([h e]); out = assign(next)") + "loss = assign(y)";
  EXPECT_TENSOR(Trained(script, "sgd", true, {"[[2, 0, 2], [3]]"}),
                Dense("[[0.8, 1.8], [3, 4], [4.6, 5.6], [6.9, 7.9]]"));
}

// Any arithmetic on a signaling NaN changes its bits.
TEST_P(Sparse, AStepTouchesOnlyTheRowsThatWereRead) {
  constexpr uint32_t kSignaling = 0x7fa00000;
  const std::vector<float> rows = {1, std::bit_cast<float>(kSignaling), 3};
  const Batch table = {{"w", LoDTensor::FromValues(rows, {3, 1})}};
  const Batch feeds = {{"ids", Ids("[[2, 0, 2]]")}};
  const std::string script =
      "a = lookup_table(w, ids); b = lookup_table(w, ids); loss = sum([a b]); param w";
  for (const std::string optimizer : {"sgd", "adagrad", "lazy_adam"}) {
    Model model(Script(script, {*feeds.begin(), *table.begin()}, kFloat32), {.place = place()});
    model.SetParameters(table);
    model.Minimize("loss", {optimizer, 0.1, /*clip_norm=*/1}, {"loss"})(feeds);
    const std::vector<float> after = model.Parameter("w").ToVector<float>();
    EXPECT_LT(after[0], 1) << optimizer;
    EXPECT_EQ(std::bit_cast<uint32_t>(after[1]), kSignaling) << optimizer;
  }
}

}  // namespace
}  // namespace lodflow::test
