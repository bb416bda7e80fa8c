// Counts calls of the system's allocators between feed and fetch, once the largest batch has been
// seen. The model is the word classifier of examples/, and the counters are totals: for the
// first and largest batch, for smaller ones of new shapes, and for those again.
#include <benchmark/benchmark.h>

#include <atomic>
#include <cerrno>
#include <random>

#include "api/model.h"
#include "framework/io/program_io.h"
#include "platform/device_context_pool.h"

namespace {
std::atomic<int64_t> host_allocations = 0;
}

// These take the place of the C library's in every library of the process, operator new's too.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* memory, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

void* malloc(size_t bytes) noexcept { return ++host_allocations, __libc_malloc(bytes); }
void* calloc(size_t count, size_t bytes) noexcept {
  return ++host_allocations, __libc_calloc(count, bytes);
}
void* realloc(void* memory, size_t bytes) noexcept {
  return ++host_allocations, __libc_realloc(memory, bytes);
}
void* memalign(size_t alignment, size_t bytes) noexcept {
  return ++host_allocations, __libc_memalign(alignment, bytes);
}
void* aligned_alloc(size_t alignment, size_t bytes) noexcept { return memalign(alignment, bytes); }
int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = memalign(alignment, bytes);
  return *memory != nullptr ? 0 : ENOMEM;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

namespace lodflow {
namespace {

constexpr int kMaxWords = 128;
constexpr int kMaxLetters = 16;

Batch Words(std::mt19937& random, bool largest) {
  using Lists = std::vector<std::vector<int64_t>>;
  const auto count = static_cast<int64_t>(largest ? kMaxWords : 1 + random() % kMaxWords);
  Lists letters(count);
  for (std::vector<int64_t>& word : letters) {
    word.resize(largest ? kMaxLetters : random() % (kMaxLetters + 1));
    for (int64_t& letter : word) letter = static_cast<int64_t>(random() % 256);
  }
  return {{"letters", LoDTensor::FromNested(letters)},
          {"start", LoDTensor::FromNested(Lists(count, {0}))},
          {"end", LoDTensor::FromNested(Lists(count, {1}))},
          {"language", LoDTensor::FromValues(std::vector<int64_t>(count, 2), {count, 1})}};
}

int64_t GpuAllocations(Place place) {
  if (place.is_host()) return 0;
  return DeviceContextPool::MemoryOf(place).system_allocations +
         DeviceContextPool::MemoryOf(Place::Pinned()).system_allocations;
}

void Count(benchmark::State& state, Place place, bool train) {
  Model model = Model::Load("examples/word_language/model.pbtxt", {.place = place});
  model.RunStartup(ReadProgram("examples/word_language/startup.pbtxt"));
  const Function function = train ? model.Minimize("loss") : model.Predict();
  std::mt19937 random(1);
  std::vector<LoDTensor> results;
  const auto run = [&](bool largest, const std::string& counter) {
    const Batch batch = Words(random, largest);
    const int64_t gpu_before = GpuAllocations(place);
    const int64_t host_before = host_allocations;
    function.Run(batch, results);
    const int64_t host = host_allocations - host_before;
    state.counters[counter + "_malloc"].value += static_cast<double>(host);
    state.counters[counter + "_cuda"].value +=
        static_cast<double>(GpuAllocations(place) - gpu_before);
  };
  run(true, "first");
  const std::mt19937 start = random;
  for ([[maybe_unused]] const auto iteration : state) run(false, "new");
  random = start;
  for (int64_t i = 0; i < state.iterations(); ++i) run(false, "seen");
}

void Allocations(benchmark::State& state, Place place, bool train) {
  try {
    Count(state, place, train);
  } catch (const Error& error) {
    state.SkipWithError(error.what());
  }
}
BENCHMARK_CAPTURE(Allocations, cpu_infer, Place::Cpu(), false)->Iterations(1000);
BENCHMARK_CAPTURE(Allocations, cpu_train, Place::Cpu(), true)->Iterations(1000);
BENCHMARK_CAPTURE(Allocations, cuda_infer, Place::Cuda(), false)->Iterations(1000);
BENCHMARK_CAPTURE(Allocations, cuda_train, Place::Cuda(), true)->Iterations(1000);

}  // namespace
}  // namespace lodflow
