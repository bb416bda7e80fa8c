// A save that is killed or runs out of room leaves a whole model, and stored files keep opening.
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>

#include "tests/support/environment.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// Its program and each of its parameters tell which version it is: y is 2 × version².
Model Version(int version) {
  const LoDTensor value = FromDoubles(std::vector<double>(100, version), kFloat64, {100});
  const Batch parameters = {{"a", value}, {"sub/b", value}};
  Model model(Script(Format("param a; param sub/b; s = sum([a sub/b]); m = mean(s); "
                            "y = scale(m, scale={})",
                            version),
                     parameters));
  model.SetParameters(parameters);
  return model;
}

double ResultOf(const Model& model) { return ToDoubles(model.Predict({"y"})()["y"])[0]; }

// Runs `work` in a child, which is killed just before its system call of that number. Returns
// whether it got that far.
bool KilledAt(int call, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) _exit(1);
    raise(SIGSTOP);
    _exit(ErrorOf(work) == ErrorOf([] {}) ? 0 : 1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  // A call stops the child twice: on the way in, and on the way out.
  for (int stop = 0; stop <= 2 * call && WIFSTOPPED(status); ++stop) {
    ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
    waitpid(child, &status, 0);
  }
  if (!WIFSTOPPED(status)) {
    EXPECT_EQ(status, 0) << "the child could not be traced, or could not save";
    return false;
  }
  kill(child, SIGKILL);
  waitpid(child, &status, 0);
  return true;
}

int64_t CountEntries(const Path& folder) {
  const std::filesystem::recursive_directory_iterator entries(folder);
  return std::distance(begin(entries), end(entries));
}

TEST(Saving, AKillAtAnyMomentLeavesTheOldModelOrTheNew) {
  const Model old_model = Version(1);
  const Model new_model = Version(3);
  for (const auto& layouts : {std::pair(Layout::kSeparate, Layout::kSeparate),
                              std::pair(Layout::kCombined, Layout::kSeparate),
                              std::pair(Layout::kSeparate, Layout::kCombined),
                              std::pair(Layout::kPdmodel, Layout::kPdmodel)}) {
    const Scratch scratch;
    const Path path = scratch / (layouts.first == Layout::kPdmodel ? "m/net.pdmodel" : "m");
    std::set<double> seen;
    bool killed = true;
    for (int call = 0; killed; call += TrialStride()) {
      remove_all(scratch / "m");
      old_model.Save(path, layouts.first);
      killed = KilledAt(call, [&] { new_model.Save(path, layouts.second); });
      seen.insert(ResultOf(Model::Load(path)));
      // The next save clears up.
      old_model.Save(path, layouts.second);
      EXPECT_EQ(ResultOf(Model::Load(path)), 2);
      EXPECT_FALSE(exists(scratch / "m/.lodflow-draft") || exists(scratch / "m/.lodflow-pending"));
    }
    EXPECT_THAT(seen, testing::ElementsAre(2, 18));
  }
}

TEST(Saving, AKillAtAnyMomentLeavesTheOldCheckpointOrTheNew) {
  const Scratch scratch;
  const Model new_model = Version(3);
  std::set<std::string> seen;
  bool killed = true;
  for (int call = 0; killed; ++call) {
    Model model = Version(1);
    model.SaveCheckpoint(scratch / "state", "old");
    killed = KilledAt(call, [&] { new_model.SaveCheckpoint(scratch / "state", "new"); });
    const std::string position = model.LoadCheckpoint(scratch / "state");
    seen.insert(Format("{} {}", position, ResultOf(model)));
  }
  EXPECT_THAT(seen, testing::ElementsAre("new 6", "old 2"));
}

// A limit on the size of files makes writes fail part-way, as a full disk does.
TEST(Saving, AFailedWriteLeavesEverythingAsItWas) {
  const Scratch scratch;
  Model model = Version(1);
  model.Save(scratch / "m");
  model.SaveCheckpoint(scratch / "m/state", "old");
  const int64_t entries = CountEntries(scratch / "m");

  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tight = {500, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &tight);
  const Names errors = {ErrorOf([&] { Version(3).Save(scratch / "m"); }),
                        ErrorOf([&] { Version(3).Save(scratch / "m", Layout::kCombined); }),
                        ErrorOf([&] { Version(3).Export(scratch / "m", {}, {"y"}); }),
                        ErrorOf([&] { Version(3).SaveCheckpoint(scratch / "m/state", "new"); })};
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  for (const std::string& error : errors) ExpectMentions(error, {"cannot write", "File too large"});
  EXPECT_EQ(CountEntries(scratch / "m"), entries);
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m")), 2);
  EXPECT_EQ(model.LoadCheckpoint(scratch / "m/state"), "old");
}

TEST(Saving, ALinkInTheFolderLeadsNothingOutside) {
  const Scratch scratch;
  scratch.Write("outside/b", "mine");
  create_directory(scratch / "m");
  create_directory_symlink(scratch / "outside", scratch / "m/sub");
  EXPECT_ERROR(Version(1).Save(scratch / "m"), "m/sub is a link");
  scratch.Write("m/.lodflow-pending/new/sub/b", "theirs");
  EXPECT_ERROR(Version(1).Save(scratch / "m", Layout::kCombined), "m/sub is a link");
  EXPECT_EQ(ReadFile(scratch / "outside/b"), "mine");
}

// Release 0.1 wrote the files of tests/compatibility, and they must never be written again.
class Compatibility : public OnEachPlace {
 protected:
  static Model Open() { return Model::Load("tests/compatibility/model", {place()}); }
  const Batch feeds_ = {{"words", Seqs("[[1, 3, 2], [], [0, 3]]", kInt64)}};
};
ON_EACH_PLACE(Compatibility);

TEST_P(Compatibility, TheFirstModelStillGivesItsResults) {
  EXPECT_TENSOR(Open().Evaluate()(feeds_)["scores"],
                Column("[0.12719814, 0, 0.19956136]", kFloat32));
}

TEST_P(Compatibility, TheFirstCheckpointStillResumes) {
  Model model = Open();
  EXPECT_EQ(model.LoadCheckpoint("tests/compatibility/checkpoint"), "2");
  EXPECT_TENSOR(
      model.Minimize("scores", {"adam", 0.1}, {"table"})(feeds_)["table"],
      Dense("[[-0.06329113, -0.181641, 0.7099267], [-1.0458548, 0.035780065, 0.2537471], "
            "[-0.14834832, -0.85628253, 0.5301433], [0.79280293, -0.28208774, -0.33587915]]",
            kFloat32),
      1e-4);
}

}  // namespace
}  // namespace lodflow::test
