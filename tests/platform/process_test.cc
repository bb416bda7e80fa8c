// What a process meets: a container's limits, bound threads, a fork and subnormal numbers.
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <limits>
#include <thread>

#include "platform/cpu/cores.h"
#include "platform/cpu/threads.h"
#include "platform/support/cgroup.h"
#include "tests/support/environment.h"
#include "tests/support/scoped_setting.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

TEST(Cgroup, TheTightestLimitOfVersion2Counts) {
  const Scratch root;
  root.Write("proc/self/cgroup", "0::/slurm/job\n");
  root.Write("sys/fs/cgroup/slurm/cpu.max", "250000 100000\n");
  root.Write("sys/fs/cgroup/slurm/memory.max", "max\n");
  root.Write("sys/fs/cgroup/slurm/job/cpu.max", "max 100000\n");
  root.Write("sys/fs/cgroup/slurm/job/memory.max", "4096\n");
  const CgroupLimits limits = ReadCgroupLimits(root / ".");
  EXPECT_EQ(limits.cores, 2.5);
  EXPECT_EQ(limits.memory_bytes, 4096);
  EXPECT_EQ(limits.swap_bytes, std::nullopt);
}

// Docker mounts the container's own group as the top.
TEST(Cgroup, ReadsVersion1) {
  const Scratch root;
  EXPECT_EQ(ReadCgroupLimits(root / ".").cores, std::nullopt);
  root.Write("proc/self/cgroup", "5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab\n3:pids:/\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n");
  EXPECT_EQ(ReadCgroupLimits(root / ".").cores, 0.5);
  EXPECT_EQ(ReadCgroupLimits(root / ".").memory_bytes, 8192);
  root.Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(ReadCgroupLimits(root / ".").cores, std::nullopt);
}

TEST(DefaultThreads, FollowTheAffinityUnlessTheyAreSet) {
  const std::jthread bound([] {
    RunOnCores(std::array{UsableCores().back()});
    const ScopedSetting unset("OMP_NUM_THREADS", "");
    EXPECT_EQ(DefaultThreads(), 1);
    const ScopedSetting nested("OMP_NUM_THREADS", "3,2");
    EXPECT_EQ(DefaultThreads(), 3);
  });
}

// Calls `work(part)` for two parts that wait for each other, so that a worker takes one.
template <class Work>
void OnTwoThreads(const Work& work) {
  std::atomic<int> started = 0;
  ParallelFor(2, 2, kParallelWork, [&](int64_t part, int64_t /*end*/) {
    for (++started; started < 2;) std::this_thread::yield();
    work(part);
  });
}

// Whether a child gets through `work` in good time.
bool ChildFinishes(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    work();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, AChildHasWorkersOfItsOwn) {
  OnTwoThreads([](int64_t /*part*/) {});
  EXPECT_TRUE(ChildFinishes([] { OnTwoThreads([](int64_t /*part*/) {}); }));
}

TEST(Fork, AChildGetsAWholeModelThoughAnotherThreadWasTraining) {
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
  GTEST_SKIP() << "AddressSanitizer's own allocator can be locked at a fork";
#endif
#endif
  const Batch zeros = {{"a", Dense("[0]")}, {"b", Dense("[0]")}};
  Model model(Script("param a; param b; loss = sum([a b]); gap = elementwise_sub(a, b)", zeros));
  model.SetParameters(zeros);
  const Function step = model.Minimize("loss", {"sgd", 1});
  const std::jthread trainer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) step();
  });
  for (int i = 0; i < 50; ++i) {
    ASSERT_TRUE(ChildFinishes([&] {
      step();
      EXPECT_TENSOR(model.Predict({"gap"})()["gap"], Dense("[0]"), 0);
    }));
  }
}

TEST(Subnormals, OfFloat16AreKept) {
  const Batch feeds = {{"x", LoDTensor::FromValues(std::vector{float16(0x3p-24F)}, {1, 1})},
                       {"w", LoDTensor::FromValues(std::vector{float16(-1024.0F)}, {1, 1})}};
  const Model model(
      Script("y = cast(x, out_dtype=5); p = mul(x, w); z = cast(p, out_dtype=5)", feeds));
  const Batch results = model.Predict({"y", "z"})(feeds);
  EXPECT_EQ(results.at("y").ToVector<float>(), std::vector{0x3p-24F});
  EXPECT_EQ(results.at("z").ToVector<float>(), std::vector{-0x3p-14F});
}

TEST(Subnormals, AreZerosInARunAndOnlyThere) {
  constexpr float kSmallest = std::numeric_limits<float>::min();
  constexpr int64_t kCount = 1 << 20;
  const Batch feeds = {{"x", LoDTensor::FromValues(std::vector(kCount, kSmallest), {kCount})}};
  const Model model(Script("y = scale(x, scale=0.5)", feeds), {.threads = 2});
  EXPECT_TRUE(model.Predict({"y"})(feeds)["y"].ToVector<float>() == std::vector(kCount, 0.0F));
  const volatile float callers = kSmallest;
  EXPECT_GT(callers / 2, 0);
}

}  // namespace
}  // namespace lodflow::test
