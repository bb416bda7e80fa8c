#include "tests/support/environment.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "platform/device_context_pool.h"

namespace lodflow::test {

std::string Unavailable(Place place) {
  if (place == Place::Cpu()) return "";
  static const std::string reason = ErrorOf([] { DeviceContextPool::Get(Place::Cuda()); });
  if (reason == ErrorOf([] {})) return "";
  EXPECT_EQ(std::getenv("LODFLOW_REQUIRE_GPU"), nullptr) << reason;
  return reason;
}

Path SharedFolder() {
  const char* folder = std::getenv("LODFLOW_SHARED");
  return folder != nullptr ? folder : "";
}

Scratch::Scratch() {
  std::string pattern = std::filesystem::temp_directory_path() / "lodflow test é XXXXXX";
  LODFLOW_CHECK(mkdtemp(pattern.data()) != nullptr, "cannot make {}", pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  remove_all(path_, ignored);
}

Path Scratch::Write(const Path& name, std::string_view contents) const {
  WriteFile(path_ / name, contents);
  return path_ / name;
}

Path BuildFolder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

Outcome Command(const std::string& name, const std::vector<std::string>& arguments,
                std::string_view input) {
  const Scratch scratch;
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, scratch.Write("in", input).c_str(), O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, scratch.Write("out", "").c_str(), O_WRONLY, 0);
  posix_spawn_file_actions_addopen(&files, 2, scratch.Write("err", "").c_str(), O_WRONLY, 0);
  std::vector<std::string> words = {BuildFolder() / "bin" / name};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &files, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  LODFLOW_CHECK(error == 0, "cannot start {}", words[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), ReadFile(scratch / "out"),
          ReadFile(scratch / "err")};
}

void ExpectMentions(const std::string& text, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts)
    EXPECT_THAT(text, testing::HasSubstr(std::string(part)));
}

}  // namespace lodflow::test
