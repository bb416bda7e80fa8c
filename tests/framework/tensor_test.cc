#include "framework/tensor.h"

#include <bit>
#include <cmath>
#include <limits>

#include "framework/scope.h"
#include "tests/support/environment.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

TEST(Tensor, SaysWhatIsMissing) {
  Tensor tensor;
  EXPECT_ERROR(tensor.mutable_data<float>(Place::Cpu()), "no dims");
  EXPECT_ERROR(tensor.Resize({2, 3}).data<float>(), "no memory");
  tensor.mutable_data<float>(Place::Cpu());
  EXPECT_ERROR(tensor.data<int64_t>(), "holds float32, not int64");
  EXPECT_ERROR(tensor.Resize({2000, 3}).data<float>(), "beyond its memory");
  EXPECT_ERROR(tensor.Resize({-1, 3}).mutable_data<float>(Place::Cpu()), "not all known");
  EXPECT_ERROR(tensor.Resize({1LL << 40, 0, 1LL << 40}), "too large");
  EXPECT_ERROR(tensor.mutable_data<float>({1LL << 50}, Place::Cpu()), "out of memory");
}

class TensorOn : public OnEachPlace {};
ON_EACH_PLACE(TensorOn);

TEST_P(TensorOn, ReusesMemoryThatIsLargeEnough) {
  Tensor tensor;
  const void* first = tensor.mutable_data<double>({10, 10}, place());
  EXPECT_EQ(tensor.place(), place());
  EXPECT_EQ(tensor.mutable_data<int32_t>({3, 4}, place()), first);
  EXPECT_EQ(tensor.numel(), 12);
  EXPECT_EQ(tensor.mutable_data<double>({100}, place()), first);
  const Tensor keeps_it = tensor;
  EXPECT_NE(tensor.mutable_data<double>({1000}, place()), first);
}

TEST_P(TensorOn, CopiesEveryTypeBetweenAnyTwoPlaces) {
  const std::vector<Place> places = place().is_host()
                                        ? std::vector{Place::Cpu()}
                                        : std::vector{Place::Cpu(), Place::Pinned(), place()};
  for (int type = 0; type < kNumDataTypes; ++type) {
    const LoDTensor original = Dense("[[1, 0, 1], [0, 0, 1]]", static_cast<DataType>(type));
    for (const Place from : places) {
      for (const Place to : places) {
        LoDTensor source;
        LoDTensor copy;
        source.CopyFrom(original, from);
        copy.CopyFrom(source, to);
        EXPECT_EQ(copy.place(), to);
        EXPECT_NE(copy.raw_data(), source.raw_data());
        EXPECT_TENSOR(copy, original);
      }
    }
  }
}

TEST(Tensor, ViewsShareMemory) {
  const LoDTensor whole = Dense("[[1, 2], [3, 4], [5, 6]]");
  Tensor middle = whole.Slice(1, 2);
  middle.mutable_data<double>(Place::Cpu())[1] = 9;
  EXPECT_EQ(ToString(LoDTensor(whole.Reshape({-1, 3}))), "[[1, 2, 3], [9, 5, 6]]");
  EXPECT_EQ(Tensor().ShareData(whole).data<double>(), whole.data<double>());
  EXPECT_EQ(whole.Slice(3, 3).numel(), 0);

  // A slice that grows must not spill into its neighbours.
  middle.mutable_data<double>({2, 2}, Place::Cpu())[2] = 0;
  EXPECT_EQ(whole.data<double>()[4], 5);
  EXPECT_ERROR(whole.Slice(2, 4), "[2, 4)", "3 rows");
  EXPECT_ERROR(whole.Reshape({4, -1}), "cannot reshape [3, 2] to [4, -1]");
  EXPECT_ERROR(Tensor().ShareData(Tensor()), "no memory");
}

TEST(Tensor, CopiesFromItsOwnSlice) {
  LoDTensor tensor = Dense("[1, 2, 3]");
  tensor.CopyFrom(tensor.Slice(1, 3), Place::Cpu());
  EXPECT_EQ(ToString(tensor), "[2, 3]");
}

template <class Half>
void ExpectExactRoundTripsAndTiesToEven() {
  for (uint16_t bits = 0; bits < 0x7fff; ++bits) {
    const float value = std::bit_cast<Half>(bits);
    if (std::isinf(value)) break;
    ASSERT_EQ(std::bit_cast<uint16_t>(Half(value)), bits);
    ASSERT_EQ(std::bit_cast<uint16_t>(Half(-value)), bits | 0x8000);
    const double tie = (double{value} + std::bit_cast<Half>(static_cast<uint16_t>(bits + 1))) / 2;
    if (std::isinf(tie)) break;
    ASSERT_EQ(std::bit_cast<uint16_t>(Half(tie)), bits + bits % 2);
    ASSERT_EQ(std::bit_cast<uint16_t>(Half(std::nextafter(tie, 1e300))), bits + 1);
  }
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(std::nan("")))));
  EXPECT_EQ(static_cast<float>(Half(-1e300)), -std::numeric_limits<float>::infinity());
}

TEST(HalfFloat, RoundsAsIeeeDoes) {
  ExpectExactRoundTripsAndTiesToEven<float16>();
  ExpectExactRoundTripsAndTiesToEven<bfloat16>();
  EXPECT_EQ(std::bit_cast<uint16_t>(float16(65504)), 0x7bff);
  EXPECT_EQ(std::bit_cast<uint16_t>(float16(0x1p-24)), 1);
  EXPECT_EQ(std::bit_cast<uint16_t>(bfloat16(1)), 0x3f80);
}

TEST(Variable, UnwrapsALoDTensorAndNothingElse) {
  Variable variable;
  EXPECT_ERROR(variable.Get<Tensor>(), "holds nothing, not a tensor");
  const Tensor* rows = variable.GetMutable<Tensor>();
  EXPECT_EQ(rows, &variable.Get<LoDTensor>());
  variable.Set(TensorArray());
  EXPECT_ERROR(variable.Get<Tensor>(), "holds an array, not a tensor");
  EXPECT_ERROR(variable.GetMutable<RankTable>(), "holds an array, not a rank table");
}

TEST(Scope, FindsTheNearestVariable) {
  Scope outer;
  const Variable* a = &outer.Var("a");
  const Variable* b = &outer.Var("b");
  Scope& inner = outer.NewScope();
  const Variable* hiding = &inner.Var("b");
  inner.Var("c");
  EXPECT_EQ(inner.NewScope().FindVar("a"), a);
  EXPECT_EQ(inner.FindVar("b"), hiding);
  EXPECT_EQ(inner.parent(), &outer);
  EXPECT_THAT(inner.LocalNames(), testing::ElementsAre("b", "c"));
  outer.DropKids();
  EXPECT_EQ(outer.FindVar("b"), b);
  EXPECT_EQ(outer.FindVar("c"), nullptr);
}

}  // namespace
}  // namespace lodflow::test
