// True scalars, which have a shape but no axes.
#include "framework/io/tensor_io.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

LoDTensor Number(double value) { return LoDTensor::FromValues(std::vector{value}, Dims::Scalar()); }

Model WithScalar(std::string_view script, const Options& options) {
  ProgramDesc program = Script(script, {{"s", Dense("[0]")}, {"x", Dense("[[1, 2]]")}});
  program.blocks[0].FindVar("s")->dims = Dims::Scalar();
  return Model(std::move(program), options);
}

TEST(Scalar, IsNeitherUnsetNorAVector) {
  EXPECT_FALSE(Dims().is_set());
  EXPECT_NE(Dims::Scalar(), Dims());
  EXPECT_NE(Dims::Scalar(), Dims{1});
  EXPECT_EQ(Number(2.5).numel(), 1);
  EXPECT_EQ(ToString(Number(2.5)), "2.5");
  EXPECT_EQ(Dense("[3]").Reshape(Dims::Scalar()).dims(), Dims::Scalar());
  EXPECT_ERROR(Number(1).Slice(0, 1), "a scalar has no rows");
  EXPECT_ERROR(Number(1).set_lod(LoD::FromLengths({{1}})), "rows");
  EXPECT_ERROR(Tensor().mutable_data<float>(Place::Cpu()), "no dims");
}

TEST(Scalar, IsStoredInTheShapeThatFluidKnows) {
  std::string bytes;
  WriteLoDTensor(Number(2), bytes);
  std::string_view stream = bytes;
  EXPECT_TENSOR(ReadLoDTensor(stream), Dense("[2]"));
}

class Scalars : public OnEachPlace {};
ON_EACH_PLACE(Scalars);

TEST_P(Scalars, StayScalarsOnlyInOperatorsThatTakeThem) {
  for (const bool optimize : {false, true}) {
    const Model model = WithScalar(
        "same = assign(s); twice = sum([s same]); e = exp(s); scaled = elementwise_mul(x, s); "
        "loss = tanh(scaled)",
        {.place = place(), .optimize = optimize});
    const Batch feeds = {{"s", Number(0)}, {"x", Dense("[[1, 2]]")}};
    const Batch results = model.Differentiate("loss", {"same", "twice", "e", "s", "s@GRAD"})(feeds);
    EXPECT_EQ(results.at("s").dims(), Dims::Scalar());
    EXPECT_EQ(results.at("same").dims(), Dims::Scalar());
    EXPECT_TENSOR(results.at("twice"), Dense("[0]"));
    EXPECT_TENSOR(results.at("e"), Dense("[1]"));
    EXPECT_EQ(ToDoubles(results.at("s@GRAD")), std::vector{3.0});
    EXPECT_ERROR(model.Run({"e"})({{"s", Dense("[0]")}}),
                 "has the shape [1], but is declared as []");
  }
}

TEST_P(Scalars, CanBeTrained) {
  for (const bool optimize : {false, true}) {
    Model model = WithScalar("param s; loss = square(s)", {.place = place(), .optimize = optimize});
    model.SetParameters({{"s", Number(4)}});
    const Function step = model.Minimize("loss", {"sgd", 0.25}, {"loss"});
    step();
    step();
    EXPECT_EQ(ToString(model.Parameter("s")), "1");
  }
}

}  // namespace
}  // namespace lodflow::test
