#include "framework/io/json.h"

#include <bit>
#include <random>

#include "tests/support/environment.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

LoDTensor ParseAs(std::string_view json, DataType dtype, const Dims& dims, int levels = 0) {
  BlockDesc block;
  block.AddVar({"x", VarDesc::Kind::kTensor, dtype, dims, levels});
  return ParseBatch(json, block)["x"];
}

LoDTensor Value(std::string_view value, DataType dtype, const Dims& dims = {-1}, int levels = 0) {
  return ParseAs(Format("{{\"x\": {}}}", value), dtype, dims, levels);
}

std::string Line(const LoDTensor& tensor) { return ToJson({"x"}, {&tensor, 1}); }

TEST(Json, ReadsBothFormsOfATensor) {
  const std::string full =
      R"({"x": {"dtype": "int64", "shape": [3, 1], "lod": [[0, 2, 2, 3]], "data": [75, 64, 48]}})";
  for (const std::string_view json :
       {std::string_view(full),
        {R"({"x": [[75, 64], [], [48]]})"},
        {R"({"x": [[[75], [64]], [], [[48]]]})"},
        {"\xEF\xBB\xBF{\r\n \"x\": [[75.0, 6.4e1], [], [48]]\r\n}\r\n"}}) {
    EXPECT_EQ(Line(ParseAs(json, kInt64, {-1, 1}, 1)), full);
  }
}

TEST(Json, EmptyListsTakeTheDeclaredWidth) {
  EXPECT_TENSOR(Value("[[], []]", kFloat64, {-1, 4, 2}, 1), Noise({0, 4, 2}, 0, {{0, 0, 0}}));
  EXPECT_TENSOR(Value("[]", kFloat64, {-1, 4}, 2), Noise({0, 4}, 0, {{0}, {0}}));
  EXPECT_TENSOR(Value("[[], []]", kFloat64, {-1, 4}), Noise({2, 0}, 0));
  EXPECT_TENSOR(Value("3", kFloat64, {1}), Dense("[3]"));
}

TEST(Json, SpellsValuesAsPythonDoes) {
  EXPECT_THAT(
      Line(Value("[NaN, Infinity, -Infinity, -0.0, 1, 0.1, 1e-400]", kFloat32)),
      testing::HasSubstr(R"("lod": [], "data": [NaN, Infinity, -Infinity, -0.0, 1.0, 0.1, 0.0])"));
  EXPECT_THAT(Line(Value("[true, 0]", kBool)), testing::HasSubstr("[true, false]"));
  EXPECT_THAT(Line(Value("[-9223372036854775807]", kInt64)),
              testing::HasSubstr("[-9223372036854775807]"));
  EXPECT_EQ(ToJson("a\"\\\n\x01é"), R"("a\"\\\n\u0001é")");
  EXPECT_EQ(ToJson("a\xff"), "\"a?\"");
}

TEST(Json, FloatsReadBackExactly) {
  std::mt19937_64 random(1);
  // Its shortest digits round to a double that lies exactly between two floats.
  std::vector<float> narrow = {7.038531e-26F};
  std::vector<double> wide;
  for (int i = 0; i < 5000; ++i) {
    narrow.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
    wide.push_back(std::bit_cast<double>(random()));
  }
  for (const LoDTensor& tensor :
       {LoDTensor::FromValues(narrow, {5001}), LoDTensor::FromValues(wide, {5000})}) {
    EXPECT_TENSOR(ParseAs(Line(tensor), tensor.dtype(), {-1}), tensor, 0);
  }
}

TEST(Json, IdsAboveTwoToThe53Survive) {
  BlockDesc block;
  block.AddVar({"id", VarDesc::Kind::kTensor, DataType::kInt64, {-1}});
  const LoDTensor ids = ParseBatch(R"({"id": [9007199254740993, 3.0]})", block)["id"];
  EXPECT_THAT(ToJson({"id"}, {&ids, 1}), testing::HasSubstr("[9007199254740993, 3]"));
  EXPECT_ERROR(ParseBatch(R"({"id": [9007199254740993.0]})", block), "not an exact int64");
}

TEST(Json, NamesTheLineOfTheValueAtFault) {
  // In each, the mistake is on the third line.
  for (const auto& [value, cause] : std::map<std::string, std::string>{
           {"[[1, 2],\n[3,\nnull\n]]", "not null"},
           {"[[1, 2],\n[3,\n\"n/a\"\n]]", "not the text"},
           {"[[1, 2],\n[3,\n1e39\n]]", "does not fit"},
           {"[[1, 2],\n[3,\n{\"a\":\n1}]]", "not an object"},
           {"[[1, 2],\n[3, 4],\n[\n5],\n[6]]", "rows differ"},
           {"[[1, 2],\n[3, 4],\n5\n]", "equally deep"},
           {"\n\n[\n[[[1]]]]", "nested 4 deep"},
           {"[[1, 2]],\n\n\"y\":\n1", "feed 'y'"},
           {"{\"data\": [1],\n\"shape\": [1],\n\"lods\":\n[]}", "unknown field"},
           {"{\"data\": [1],\n\"shape\": [1],\n\"dtype\": \"real\"\n}", "real"},
           {"{\"data\": [1],\n\"shape\": [1],\n\"lod\": [\n[0, 2]]}", "ends at 2"},
           {"{\"shape\": [2],\n\"lod\": [],\n\"data\": [\n1]}", "do not fill"}}) {
    EXPECT_THAT(ErrorOf([&, &text = value] {
                  Value(text, kFloat32, {-1, 2});
                }),
                testing::AllOf(testing::StartsWith("line 3: feed '"), testing::HasSubstr(cause)));
  }
}

TEST(Json, RefusesWhatItWouldMisread) {
  EXPECT_ERROR(Value("[1.5]", kInt64), "feed 'x'", "1.5 is not an exact int64");
  EXPECT_ERROR(Value("[9223372036854775808]", kInt64), "not an exact int64");
  EXPECT_ERROR(Value("[]", kInt64, {-1}, 2'000'000'000), "LODFLOW_MAX_LOD_LEVELS");
  EXPECT_ERROR(Value("[300]", DataType::kUInt8), "300 does not fit in uint8");
  EXPECT_ERROR(Value("[1e39]", kFloat32), "does not fit in float32");
  EXPECT_ERROR(Value("[2]", kBool), "does not fit in bool");
  EXPECT_ERROR(Value(R"(["1"])", kFloat32), "not the text \"1\"");
  EXPECT_ERROR(Value("[null]", kFloat32), "not null");
  EXPECT_ERROR(Value("[[1], 2]", kFloat32, {-1, 1}), "nested equally deep");
  EXPECT_ERROR(Value("[1, [2]]", kFloat32, {-1, 1}), "nested equally deep");
  EXPECT_ERROR(Value("[[1], [2, 3]]", kFloat32, {-1, -1}), "rows differ in length");
  EXPECT_ERROR(Value("[1, 2]", kFloat32, {-1, 1}, 1), "nested 1 deep", "lod_level 1");
  EXPECT_ERROR(Value(std::string(100000, '[') + std::string(100000, ']'), kFloat32), "too deep");
  EXPECT_ERROR(Value(R"({"shape": [1000000000000], "data": [1]})", kFloat32),
               "1 values do not fill");
  EXPECT_ERROR(Value(R"({"shape": [1], "data": [1], "lods": []})", kFloat32),
               "unknown field \"lods\"");
  EXPECT_ERROR(ParseAs(R"({"x": [1], "x": [2]})", kFloat32, {-1}), "given twice");
  EXPECT_ERROR(ParseAs(R"({"y": [1]})", kFloat32, {-1}), "feed 'y'", "no such variable");
  EXPECT_ERROR(ParseAs("{\n\"x\": [1,]}", kFloat32, {-1}), "line 2, column 9");
  EXPECT_ERROR(ParseAs(std::string_view("{\"x\": [1]}\0{", 12), kFloat32, {-1}), "not UTF-8 text");
  EXPECT_ERROR(ParseAs("[1]", kFloat32, {-1}), "must be an object");
}

}  // namespace
}  // namespace lodflow::test
