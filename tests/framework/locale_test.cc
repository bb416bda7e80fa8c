// A program that embeds lodflow may have chosen a locale that writes one half as 0,5.
#include <clocale>

#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/scoped_setting.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class DecimalComma : public testing::Test {
 protected:
  void SetUp() override {
    const Path source = scratch_.Write(
        "source",
        "LC_NUMERIC\ndecimal_point \",\"\nthousands_sep \"\"\ngrouping -1\nEND LC_NUMERIC\n");
    Command("/usr/bin/env", {"localedef", "--force", "--inputfile", source, scratch_ / "comma"});
    const ScopedSetting folder("LOCPATH", scratch_ / "");
    if (std::setlocale(LC_NUMERIC, "comma") == nullptr)
      GTEST_SKIP() << "localedef cannot make a locale";
    ASSERT_STREQ(std::localeconv()->decimal_point, ",");
  }
  void TearDown() override { std::setlocale(LC_NUMERIC, "C"); }

  const Scratch scratch_;
  const Batch feeds_ = {{"x", Seqs("[[1, 2]]")}};
  const ProgramDesc program_ = Script(
      "h0 = fill_constant_batch_size_like(x, shape=[-1, 1], dtype=6, str_value='0.5)" +
          Rnn("c = fill_constant_batch_size_like(h, shape=[-1, 1], dtype=6, str_value='0.25); "
              "s = sum([h xt c]); next = scale(s, scale=1.5); out = assign(next)"),
      feeds_);
  const LoDTensor expected_ = Seqs("[[2.625, 7.3125]]");
};

TEST_F(DecimalComma, ChangesNoNumberOfAProgramOrAFeed) {
  const ProgramDesc program = ParseProgramText(ProgramText(program_));
  EXPECT_TENSOR(Model(program).Predict({"y"})(feeds_)["y"], expected_);
  const LoDTensor x = ParseBatch(R"({"x": [[0.5, 1.5e-400]]})", program.blocks[0])["x"];
  EXPECT_THAT(ToJson({"x"}, {&x, 1}), testing::HasSubstr("[0.5, 0.0]"));
}

}  // namespace
}  // namespace lodflow::test
