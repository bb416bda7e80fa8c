// A save that is killed or runs out of room leaves a whole model, and stored files keep opening.
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <thread>

#include "tests/support/environment.h"
#include "tests/support/sanitizers.h"
#include "tests/support/scoped_setting.h"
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
      // Fluid reads a folder as it is.
      const Scratch as_it_is;
      copy(scratch / "m", as_it_is / "m", std::filesystem::copy_options::recursive);
      remove_all(as_it_is / "m/.lodflow-pending");
      if (exists(as_it_is / "m/__model__")) seen.insert(ResultOf(Model::Load(as_it_is / "m")));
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

TEST(Saving, ReplacesOnlyWhatASaveWrote) {
  const Scratch scratch;
  scratch.Write("m/a", "my words");
  EXPECT_ERROR(Version(1).Save(scratch / "m"), "m/a", "no part of a saved model");
  EXPECT_ERROR(Version(1).SaveCheckpoint(scratch / "m/a"), "not a checkpoint");
  EXPECT_EQ(CountEntries(scratch / "m"), 1);
  Version(1).Save(scratch / "m", Layout::kCombined);
  Version(3).Save(scratch / "m", Layout::kCombined);
  EXPECT_EQ(ReadFile(scratch / "m/a"), "my words");
}

TEST(Saving, RemovesTheRestOfTheModelThatItReplaces) {
  const Scratch scratch;
  scratch.Write("m/notes.txt", "mine");
  Version(1).Save(scratch / "m");
  Version(1).Export(scratch / "m", {}, {"a"});
  EXPECT_EQ(CountEntries(scratch / "m"), 3);
  Version(3).Save(scratch / "m", Layout::kCombined);
  EXPECT_FALSE(exists(scratch / "m/a"));
  Version(1).Save(scratch / "m");
  EXPECT_FALSE(exists(scratch / "m/__params__"));
  EXPECT_EQ(ReadFile(scratch / "m/notes.txt"), "mine");
}

TEST(Saving, AFolderStandsForTheModelThatWasSavedLast) {
  const Scratch scratch;
  Version(1).Save(scratch / "m");
  Version(3).Save(scratch / "m/net.pdmodel");
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m")), 18);
  Version(2).Save(scratch / "m");
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m")), 8);
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m/net.pdmodel")), 18);
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m/net")), 18);
}

TEST(Saving, KeepsModesAndLinks) {
  using std::filesystem::perms;
  const Scratch scratch;
  Version(1).Save(scratch / "m");
  Version(1).SaveCheckpoint(scratch / "disk/state", "old");
  create_symlink(scratch / "disk/state", scratch / "state");
  rename(scratch / "m/a", scratch / "disk/a");
  create_symlink(scratch / "disk/a", scratch / "m/a");
  const std::array files = {scratch / "m/sub/b", scratch / "disk/a", scratch / "disk/state"};
  for (const Path& file : files) permissions(file, perms::owner_read | perms::owner_write);

  Version(3).Save(scratch / "m");
  Version(3).SaveCheckpoint(scratch / "state", "new");
  EXPECT_EQ(ResultOf(Model::Load(scratch / "m")), 18);
  EXPECT_EQ(Version(1).LoadCheckpoint(scratch / "disk/state"), "new");
  EXPECT_TRUE(is_symlink(scratch / "m/a") && is_symlink(scratch / "state"));
  for (const Path& file : files) {
    EXPECT_EQ(status(file).permissions(), perms::owner_read | perms::owner_write) << file;
  }
}

TEST(Saving, TheNewFilesOfAPrivateModelArePrivate) {
  using std::filesystem::perms;
  const Scratch scratch;
  Version(1).Save(scratch / "m");
  permissions(scratch / "m/__model__", perms::owner_read | perms::owner_write);
  Version(3).Save(scratch / "m", Layout::kCombined);
  EXPECT_EQ(status(scratch / "m/__params__").permissions(), perms::owner_read | perms::owner_write);
}

TEST(Saving, RefusesANameThatStandsForAnotherFormat) {
  const Scratch scratch;
  for (const char* name : {"x.safetensors", "x.PT"}) {
    EXPECT_ERROR(Version(1).Export(scratch / name, {}, {"y"}), name, "does not write a model");
  }
  EXPECT_ERROR(Version(1).Save(scratch / "x.onnx"), "x.onnx", "export it instead");
  EXPECT_EQ(CountEntries(scratch / "."), 0);
}

TEST(Saving, TakesATildeForTheHomeFolder) {
  const Scratch scratch;
  const ScopedSetting home("HOME", scratch / "home");
  Version(3).Save("~/m");
  Version(3).SaveCheckpoint("~/state", "here");
  EXPECT_EQ(ResultOf(Model::Load("~/m")), 18);
  EXPECT_EQ(Version(1).LoadCheckpoint("~/state"), "here");
  EXPECT_TRUE(exists(scratch / "home/m/a") && exists(scratch / "home/state"));
}

TEST(Saving, AReaderAmongTwoWritersGetsOneWholeModel) {
  const Scratch scratch;
  Version(1).Save(scratch / "m");
  std::atomic<int> writers = 2;
  const auto write = [&](int version, Layout layout) {
    for (int i = 0; i < 30; ++i) Version(version).Save(scratch / "m", layout);
    --writers;
  };
  const std::jthread first(write, 1, Layout::kSeparate);
  const std::jthread second(write, 3, Layout::kCombined);
  while (writers > 0) EXPECT_THAT(ResultOf(Model::Load(scratch / "m")), testing::AnyOf(2, 18));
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
