// lodflow.h. tests/c/ has the tests that need a process of their own.
#include <lodflow.h>

#include <span>

#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Empty for success.
std::string Message(lodflow_error* error) {
  std::string message = lodflow_error_message(error);
  lodflow_error_free(error);
  return message;
}

class CApi : public OnEachPlace {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(place());
    const std::string where = ToString(place());
    const lodflow_model_options options = {.size = sizeof options, .place = where.c_str()};
    ASSERT_EQ(Message(lodflow_model_load("examples/sensors/model.pbtxt", &options, &model_)), "");
    ASSERT_EQ(Message(lodflow_streams_create(model_, nullptr, &streams_)), "");
    ASSERT_EQ(Message(lodflow_results_create(&results_)), "");
  }
  void TearDown() override {
    lodflow_model_free(model_);
    lodflow_streams_free(streams_);
    lodflow_results_free(results_);
  }

  std::vector<float> Smooth() const {
    const lodflow_tensor* tensor = lodflow_results_find(results_, "smooth");
    const auto* data = static_cast<const float*>(tensor->data);
    return {data, data + tensor->shape[0]};
  }
  std::string Feed(const lodflow_tensor& chunks) {
    return Message(lodflow_streams_run(streams_, keys_, 2, &chunks, 1, results_));
  }

  const char* keys_[2] = {"a", "b"};
  const float values_[3] = {4, 8, 12};
  const int64_t offsets_[3] = {0, 2, 3};
  const lodflow_tensor input_ = {"reading", values_, LODFLOW_FLOAT32, 2, {3, 1}, offsets_, 2};
  lodflow_model* model_ = nullptr;
  lodflow_streams* streams_ = nullptr;
  lodflow_results* results_ = nullptr;
};
ON_EACH_PLACE(CApi);

TEST_P(CApi, ListsAndRuns) {
  size_t count = 0;
  const lodflow_tensor* input = lodflow_model_inputs(model_, &count);
  ASSERT_EQ(count, 1);
  EXPECT_STREQ(input->name, "reading");
  EXPECT_EQ(
      std::tuple(input->dtype, input->rank, input->shape[0], input->shape[1], input->lod_level),
      std::tuple(LODFLOW_FLOAT32, 2, -1, 1, 1));
  const lodflow_tensor* outputs = lodflow_model_outputs(model_, &count);
  ASSERT_EQ(count, 2);
  EXPECT_STREQ(outputs[1].name, "highest");
  EXPECT_EQ(outputs[1].lod_level, 0);

  ASSERT_EQ(Message(lodflow_model_run(model_, &input_, 1, results_)), "");
  EXPECT_THAT(Smooth(), ElementsAre(4, 5, 6));
  const lodflow_tensor* results = lodflow_results_tensors(results_, &count);
  ASSERT_EQ(count, 2);
  EXPECT_THAT(std::span(results[0].offsets, results[0].num_sequences + 1), ElementsAre(0, 2, 3));
  EXPECT_EQ(results[1].offsets, nullptr);

  // A result may be the next input.
  lodflow_tensor again = results[0];
  again.name = "reading";
  ASSERT_EQ(Message(lodflow_model_run(model_, &again, 1, results_)), "");
  EXPECT_THAT(Smooth(), ElementsAre(3.25, 3.5, 3));
}

TEST_P(CApi, StreamsSavesAndResets) {
  lodflow_model_free(std::exchange(model_, nullptr));
  ASSERT_EQ(Feed(input_), "");
  EXPECT_THAT(Smooth(), ElementsAre(4));
  size_t size = 0;
  ASSERT_EQ(Message(lodflow_streams_save(streams_, "a", nullptr, 0, &size)), "");
  std::vector<char> saved(size);
  EXPECT_THAT(Message(lodflow_streams_save(streams_, "a", saved.data(), 9, &size)),
              HasSubstr("buffer 9"));
  ASSERT_EQ(Message(lodflow_streams_save(streams_, "a", saved.data(), size, &size)), "");
  ASSERT_EQ(Message(lodflow_streams_restore(streams_, "b", saved.data(), size)), "");
  ASSERT_EQ(Message(lodflow_streams_reset(streams_, "a")), "");
  EXPECT_EQ(lodflow_streams_count(streams_), 2);
  ASSERT_EQ(Message(lodflow_streams_close(streams_, keys_, 2, nullptr, 0, results_)), "");
  EXPECT_THAT(Smooth(), ElementsAre(5));
  EXPECT_EQ(lodflow_streams_count(streams_), 0);
}

TEST_P(CApi, GivesErrorsAsValues) {
  const auto with = [&](const auto& change) {
    lodflow_tensor input = input_;
    change(input);
    return Feed(input);
  };
  ASSERT_EQ(Feed(input_), "");
  EXPECT_THAT(with([](auto& x) { x.name = nullptr; }), HasSubstr("name is NULL"));
  EXPECT_THAT(with([](auto& x) { x.name = "readings"; }), HasSubstr("no input 'readings'"));
  EXPECT_THAT(with([](auto& x) { x.data = nullptr; }), HasSubstr("data is NULL"));
  EXPECT_THAT(with([](auto& x) { x.dtype = 0; }), HasSubstr("dtype is 0"));
  EXPECT_THAT(with([](auto& x) { x.dtype = LODFLOW_INT32; }), HasSubstr("int32"));
  EXPECT_THAT(with([](auto& x) { x.rank = 10; }), HasSubstr("rank is 10"));
  EXPECT_THAT(with([](auto& x) { x.shape[0] = -1; }), HasSubstr("negative"));
  EXPECT_THAT(with([](auto& x) { x.shape[0] = 2; }), HasSubstr("input 'reading'"));
  EXPECT_THAT(with([](auto& x) { x.offsets = nullptr; }), HasSubstr("no offsets"));
  EXPECT_EQ(lodflow_results_find(results_, "smooth"), nullptr);
  EXPECT_THAT(Message(lodflow_streams_run(nullptr, keys_, 2, &input_, 1, results_)),
              HasSubstr("streams is NULL"));
  EXPECT_THAT(Message(lodflow_model_run(model_, &input_, 1, nullptr)),
              HasSubstr("results is NULL"));

  lodflow_model* other = model_;
  EXPECT_THAT(Message(lodflow_model_load("nowhere", nullptr, &other)), HasSubstr("nowhere"));
  EXPECT_EQ(other, nullptr);
  const lodflow_model_options unsized = {};
  EXPECT_THAT(Message(lodflow_model_load("nowhere", &unsized, &other)), HasSubstr("sizeof"));
}

// Programs that were compiled with any earlier header rely on these.
TEST(CApiLayout, NeverChanges) {
  EXPECT_EQ(sizeof(lodflow_tensor), 120);
  EXPECT_THAT((std::array{offsetof(lodflow_tensor, dtype), offsetof(lodflow_tensor, shape),
                          offsetof(lodflow_tensor, offsets), offsetof(lodflow_tensor, lod_level)}),
              ElementsAre(16, 24, 96, 112));
  EXPECT_EQ(offsetof(lodflow_model_options, threads), 24);
  EXPECT_EQ(offsetof(lodflow_stream_options, window), 64);
}

}  // namespace
}  // namespace lodflow::test
