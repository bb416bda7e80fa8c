#include "framework/lod_tensor.h"
#include "tests/support/environment.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using std::vector;

LoDTensor Documents() {
  return LoDTensor::FromNested(
      vector<vector<vector<vector<int64_t>>>>{{{{1, 2}, {}}, {{3}}}, {}, {{{4}, {5, 6}}}});
}

TEST(LoD, IsBuiltFromOffsetsLengthsOrLists) {
  const LoD lod = {{0, 2, 2, 3}, {0, 2, 3, 5}, {0, 2, 2, 3, 4, 6}};
  EXPECT_EQ(LoD::FromLengths({{2, 0, 1}, {2, 1, 2}, {2, 0, 1, 1, 2}}), lod);
  EXPECT_EQ(Documents().lod(), lod);
  EXPECT_EQ(Documents().dims(), Dims({6, 1}));
  EXPECT_EQ(Documents().NumLevels(), 3);
  EXPECT_EQ(Documents().NumElements(), 3);
  EXPECT_EQ(Documents().NumElements(2), 5);
  EXPECT_EQ(ToString(Documents()), "[[[[1, 2], []], [[3]]], [], [[[4], [5, 6]]]]");
}

TEST(LoD, ListsMayHoldWideRows) {
  const vector<vector<vector<float>>> lists = {{{1, 2.5}}, {}, {{3, 4}, {5, 6}}};
  const LoDTensor tensor = LoDTensor::FromNested(lists, 1);
  EXPECT_EQ(Describe(tensor), "float32 [3, 2], lod_level 1");
  EXPECT_EQ(ToString(tensor), "[[[1, 2.5]], [], [[3, 4], [5, 6]]]");
  EXPECT_ERROR(LoDTensor::FromNested(lists, 2), "rows differ in length (1 and 0)");
}

TEST(LoD, SlicesLevelsOverTheSameRows) {
  EXPECT_EQ(ToString(Documents().SliceLevels(0, 1)), "[[1, 2, 3], [], [4, 5, 6]]");
  EXPECT_EQ(ToString(Documents().SliceLevels(0, 2)), "[[[1, 2], [3]], [], [[4, 5, 6]]]");
  EXPECT_EQ(ToString(Documents().SliceLevels(2, 3)), "[[1, 2], [], [3], [4], [5, 6]]");
  EXPECT_ERROR(Documents().SliceLevels(1, 4), "[1, 4)", "3 levels");
}

TEST(LoD, SlicesInALevelAsAView) {
  const LoDTensor documents = Documents();
  EXPECT_EQ(ToString(documents.SliceInLevel(0, 1, 3)), "[[], [[[4], [5, 6]]]]");
  EXPECT_EQ(ToString(documents.SliceInLevel(1, 1, 3)), "[[[3]], [[4], [5, 6]]]");
  EXPECT_EQ(ToString(documents.SliceInLevel(2, 1, 1)), "[]");
  EXPECT_EQ(documents.SliceInLevel(1, 1, 3).data<int64_t>(), documents.data<int64_t>() + 2);
  EXPECT_ERROR(documents.SliceInLevel(0, 2, 4), "[2, 4)", "has 3");
  EXPECT_ERROR(documents.SliceInLevel(3, 0, 1), "no level 3");
}

TEST(LoD, RefusesLevelsThatDoNotFit) {
  EXPECT_ERROR(LoD({{0, 3}, {0, 1, 2}}), "level 0 ends at 3 but level 1 has 2 sequences");
  EXPECT_ERROR(LoD::FromOffsets({{}}), "level 0 is empty");
  EXPECT_ERROR(LoD::FromLengths({{1, -1}}), "negative length -1");
}

TEST(LoD, CopiesShareTheirOffsets) {
  const LoDTensor a = Documents();
  const LoDTensor b(a.lod(), a);
  EXPECT_EQ(a.lod()[1].data(), b.lod()[1].data());
}

}  // namespace
}  // namespace lodflow::test
