#include "tools/common/command_line.h"

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <sstream>

DECLARE_bool(help);

namespace lodflow {
namespace {

void PrintHelp(std::string_view usage, std::string_view source_file) {
  constexpr size_t kIndent = 20;
  constexpr size_t kWidth = 100;
  std::cout << usage << "\nFlags:\n";
  std::vector<gflags::CommandLineFlagInfo> flags;
  gflags::GetAllFlags(&flags);
  for (const gflags::CommandLineFlagInfo& flag : flags) {
    if (flag.filename != source_file) continue;
    std::string line = Format("  --{:<{}}", flag.name, kIndent - 5);
    std::istringstream words(flag.description);
    for (std::string word; words >> word; line += " " + word) {
      if (line.size() + 1 + word.size() <= kWidth) continue;
      std::cout << std::exchange(line, std::string(kIndent - 1, ' ')) << '\n';
    }
    std::cout << line << '\n';
  }
}

}  // namespace

int RunCommand(int argc, char** argv, std::string_view usage, std::string_view source_file,
               const std::function<int(const Names&)>& run) {
  const std::string name = std::filesystem::path(argv[0]).filename();
  std::ios::sync_with_stdio(false);
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails like any other.
  FLAGS_logtostderr = true;
  google::InitGoogleLogging(argv[0]);
  gflags::ParseCommandLineNonHelpFlags(&argc, &argv, true);
  try {
    if (FLAGS_help) PrintHelp(usage, source_file);
    const int status = FLAGS_help ? 0 : WithinMemory("", [&] {
      return run({argv + 1, argv + argc});
    });
    LODFLOW_CHECK(std::cout.flush(), "cannot write to standard output: {}", std::strerror(errno));
    return status;
  } catch (const std::exception& error) {
    std::cerr << name << ": " << error.what() << '\n';
  }
  return 1;
}

bool WasGiven(const char* flag) { return !gflags::GetCommandLineFlagInfoOrDie(flag).is_default; }

Names SplitList(std::string_view list) {
  Names items;
  std::istringstream stream{std::string(list)};
  for (std::string item; std::getline(stream >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1);
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

}  // namespace lodflow
