// What tests need from the machine: a GPU, the shared files, a scratch folder, the built commands.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "framework/io/files.h"
#include "platform/error.h"
#include "platform/place.h"

namespace lodflow {
inline void PrintTo(Place place, std::ostream* out) { *out << ToString(place); }
}  // namespace lodflow

namespace lodflow::test {

/// Empty if `place` can be used; else why not. With LODFLOW_REQUIRE_GPU set, that fails the test.
std::string Unavailable(Place place);

#define SKIP_WITHOUT(place)                                                            \
  if (const std::string reason = ::lodflow::test::Unavailable(place); !reason.empty()) \
  GTEST_SKIP() << reason

/// A test that runs on the CPU and on the GPU.
class OnEachPlace : public testing::TestWithParam<Place> {
 protected:
  void SetUp() override { SKIP_WITHOUT(place()); }
  static Place place() { return GetParam(); }
};

#define ON_EACH_PLACE(Suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Place::Cpu(), Place::Cuda()), \
                           [](const auto& test) { return test.param.is_host() ? "cpu" : "cuda"; })

/// $LODFLOW_SHARED, or empty.
Path SharedFolder();

#define SKIP_WITHOUT_SHARED_FILES()            \
  if (::lodflow::test::SharedFolder().empty()) \
  GTEST_SKIP() << "LODFLOW_SHARED does not name the folder that holds models/"

/// A new folder, which is removed afterwards.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  ~Scratch();

  Path operator/(const Path& name) const { return path_ / name; }
  Path Write(const Path& name, std::string_view contents) const;

 private:
  Path path_;
};

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

/// The build folder.
Path BuildFolder();
/// Runs a command of the build's bin/.
Outcome Command(const std::string& name, const std::vector<std::string>& arguments,
                std::string_view input = "");

/// The message of the Error that `work` throws.
template <class Work>
std::string ErrorOf(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

void ExpectMentions(const std::string& text, std::initializer_list<std::string_view> parts);

}  // namespace lodflow::test

/// The statement throws an Error whose message has all of these parts.
#define EXPECT_ERROR(statement, ...)                                                              \
  do {                                                                                            \
    SCOPED_TRACE(#statement);                                                                     \
    ::lodflow::test::ExpectMentions(::lodflow::test::ErrorOf([&] { statement; }), {__VA_ARGS__}); \
  } while (false)
