// The engine on a CPU, data-parallel over sequences. Each thread takes a shard of one job's
// sequences, and runs all their steps without waiting for another. Only if there are too few
// sequences to be worth reading large weights for do all threads work on each GEMM.
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "framework/runtime/stopping.h"
#include "operators/recurrent/engine/row_tile.h"
#include "operators/recurrent/engine/workspace.h"
#include "platform/cpu/gemm.h"
#include "platform/cpu/threads.h"

namespace lodflow::recurrent {
namespace {

// More sequences are run in turns, so that their sums stay in the cache.
constexpr int64_t kMaxRows = 96;
// With this many rows, a GEMM is no longer bound by reading the weights.
constexpr int64_t kEnoughRows = 12;
// Beyond this, two jobs would push each other's weights out of the cache that cores share.
constexpr int64_t kSharedCacheBytes = int64_t{8} << 20;
constexpr int64_t kStepsBetweenStops = 8;

// Beyond this size, weights do not stay in a core's own cache.
int64_t CachedBytes() {
  static const int64_t bytes = std::max<int64_t>(512 << 10, sysconf(_SC_LEVEL2_CACHE_SIZE) / 2);
  return bytes;
}

int64_t WeightsOf(const Job& job) {
  int64_t count = 0;
  for (int s = 0; s < job.StageCount(); ++s) {
    if (job.code->stages[s].op == CrossUnitOp::kGemm)
      count += job.OperandWidth(s) * job.SumsWidth(s);
  }
  return count;
}

// The work of one row, as operations on elements.
int64_t CostOf(const Job& job) {
  int64_t cost = WeightsOf(job) / 8;
  for (const Expression& formula : job.code->formulas) {
    cost += job.stages[0].units * std::ssize(formula.instructions()) / 4;
  }
  return cost;
}

// The most inputs and outputs of any of its formulas.
int64_t MaxValuesOf(const CellCode& code) {
  int64_t most = 1;
  for (size_t s = 0; s < code.stages.size(); ++s) {
    const Stage& stage = code.stages[s];
    most = std::max(most, stage.sums + stage.loads + stage.constants + code.states() +
                              std::ssize(code.formulas[s].results()));
  }
  return most;
}

// Gives each of the values their sum, or their maximum. Separate chains let this be vectorised.
template <class T, class Combine>
void Reduce(T* values, int count, T none, const Combine& combine) {
  constexpr int kChains = 16;
  std::array<T, kChains> chains;
  chains.fill(none);
  int i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int k = 0; k < kChains; ++k) chains[k] = combine(chains[k], values[i + k]);
  }
  const T rest = std::accumulate(values + i, values + count, none, combine);
  std::fill_n(values, count, std::accumulate(chains.begin(), chains.end(), rest, combine));
}

// Reorders sorted sequences into sorted shards of about equally many rows. Returns their bounds.
PooledVector<int64_t> Shard(Sequences& sequences, int shards) {
  PooledVector<int64_t> bounds = {0};
  if (shards > 1) {
    PooledVector<Sequences> lists(shards);
    PooledVector<int64_t> rows(shards);
    for (const Sequence& sequence : sequences) {
      const auto least = std::ranges::min_element(rows);
      *least += sequence.length;
      lists[least - rows.begin()].push_back(sequence);
    }
    for (const Sequences& list : lists) {
      std::ranges::copy(list, sequences.begin() + bounds.back());
      bounds.push_back(bounds.back() + std::ssize(list));
    }
  } else {
    bounds.push_back(std::ssize(sequences));
  }
  return bounds;
}

class Runner {
 public:
  Runner(DeviceContext& device, const Job& job, int shards)
      : job_(job),
        allocator_(device.allocator()),
        sequences_(SortedSequences(job)),
        bounds_(Shard(sequences_, shards)),
        workspace_(device, {&job, 1}, sequences_),
        tile_rows_(RowTile<float>::Height(workspace_.units(), MaxValuesOf(*job.code))),
        sums_bytes_(std::min(kMaxRows, std::ssize(sequences_)) * workspace_.sums_width() *
                    SizeOf(job.type)),
        sums_(allocator_.Allocate(shards * sums_bytes_)) {
    for (int stage = 0; stage < job.StageCount() && !sequences_.empty(); ++stage) {
      if (job.code->stages[stage].op != CrossUnitOp::kGemm) continue;
      // Two stages may share one tensor, and a gradient's stages share the forward ones'.
      const int slot = (stage + job.stages[stage].transposed) % Buffer::kDerivedSlots;
      packed_[stage] = PackedWeights(job.GemmOf(stage), slot, allocator_, device.threads);
    }
  }

  void Run(int shard, int threads, StopSignal& stop) const {
    const int64_t first = bounds_[shard];
    const int64_t count = bounds_[shard + 1] - first;
    const int64_t turns = (count + kMaxRows - 1) / kMaxRows;
    std::byte* sums = sums_.data() + shard * sums_bytes_;
    for (int64_t turn = 0; turn < turns; ++turn) {
      Range rows = {first + count * turn / turns, first + count * (turn + 1) / turns};
      for (int64_t step = 0; step < sequences_[rows.begin].length; ++step) {
        if (step % kStepsBetweenStops == 0) stop.Check();
        while (sequences_[rows.end - 1].length <= step) --rows.end;
        for (int stage = 0; stage < job_.StageCount();) {
          stage = RunStages(stage, step, rows, sums, threads);
        }
      }
    }
  }

  void Finish() const { workspace_.Finish(); }

 private:
  // Runs a stage, and those up to the next GEMM, whose number it returns. A row goes through all
  // of them while it is in the cache.
  int RunStages(int first, int64_t step, Range rows, std::byte* sums, int threads) const {
    if (workspace_.Multiplies(first, step)) {
      Gemm(workspace_.GemmOf(first, rows, sums), packed_[first], allocator_, threads);
    } else {
      std::fill_n(sums, rows.size() * job_.SumsWidth(first) * SizeOf(job_.type), std::byte{});
    }
    int last = first + 1;
    while (last < job_.StageCount() && job_.code->stages[last].op != CrossUnitOp::kGemm) ++last;
    ParallelFor(threads, rows.size(), 4 * job_.SumsWidth(first), [&](int64_t begin, int64_t end) {
      VisitAmong<float, double>(job_.type, [&]<class T>(T) {
        for (int64_t top = begin; top < end; top += tile_rows_) {
          for (int stage = first; stage < last; ++stage) {
            RowTile<T>::Run(job_.code->formulas[stage], std::min(tile_rows_, end - top),
                            job_.stages[stage].units, [&](int64_t i, RowPlaces<T>& places) {
                              const int64_t place = rows.begin + top + i;
                              const T* own = reinterpret_cast<const T*>(sums) +
                                             (top + i) * job_.SumsWidth(first);
                              Locate(stage, step, place,
                                     stage == first ? own : Reduced<T>(stage, place), places);
                            });
          }
        }
      });
    });
    return last;
  }

  template <class T>
  const T* Reduced(int stage, int64_t place) const {
    const Stage& shape = job_.code->stages[stage];
    const int units = job_.stages[stage].units;
    T* operands = reinterpret_cast<T*>(workspace_.Operand(stage, place));
    for (int k = 0; k < shape.operands; ++k) {
      if (shape.op == CrossUnitOp::kSum) {
        Reduce(operands + k * units, units, T(0), std::plus<T>());
      } else {
        Reduce(operands + k * units, units, -std::numeric_limits<T>::infinity(),
               [](T a, T b) { return a < b || b != b ? b : a; });
      }
    }
    return operands;
  }

  // -1 if there is no such step.
  int64_t RowOf(int64_t place, int64_t step) const {
    if (place == std::ssize(sequences_) || step >= sequences_[place].length) return -1;
    return sequences_[place].RowAt(job_, step);
  }

  template <class T>
  void Locate(int stage, int64_t step, int64_t place, const T* sums, RowPlaces<T>& places) const {
    const StageCode& code = job_.code->stages[stage];
    const int units = job_.stages[stage].units;
    const int64_t row = RowOf(place, step);
    const auto at = [&](Location location, int64_t in_row) {
      const Columns& columns = job_.tensors[location.tensor];
      T* top = static_cast<T*>(columns.data);
      return top != nullptr ? top + in_row * columns.pitch + location.chunk * units : nullptr;
    };
    // The rows of many sequences are too scattered for the processor to foresee. A narrow one is
    // fetched a step ahead, and a wide one while that of the sequence before is worked on.
    const int64_t later = tile_rows_ > 1 ? RowOf(place, step + 1) : RowOf(place + 1, step);
    const auto in_row = [&](Location location) {
      const T* ahead = later >= 0 ? at(location, later) : nullptr;
      for (int i = 0; ahead != nullptr && i < units; i += 64 / sizeof(T))
        __builtin_prefetch(ahead + i, 0, 2);
      return at(location, row);
    };
    T* state = reinterpret_cast<T*>(workspace_.State(place));
    T* next = reinterpret_cast<T*>(workspace_.Operand(job_.After(stage), place));

    const T** in = places.inputs.data();
    T** out = places.outputs.data();
    for (int k = 0; k < code.sums; ++k) *in++ = sums + k * units;
    for (const Location location : code.load_locations) *in++ = in_row(location);
    for (const Location location : code.constant_locations) *in++ = at(location, 0);
    for (const Location location : code.store_locations) *out++ = in_row(location);
    for (int k = 0; k < job_.code->stages[job_.After(stage)].operands; ++k) {
      *out++ = next + k * units;
    }
    for (int k = 0; k < job_.code->states(); ++k) {
      *in++ = state + k * workspace_.units();
      if (code.Writes(k)) *out++ = state + k * workspace_.units();
    }
    places.input_count = static_cast<int>(in - places.inputs.data());
    places.output_count = static_cast<int>(out - places.outputs.data());
  }

  const Job& job_;
  Allocator& allocator_;
  Sequences sequences_;
  PooledVector<int64_t> bounds_;
  Workspace workspace_;
  int64_t tile_rows_;
  int64_t sums_bytes_;
  Buffer sums_;
  std::array<Buffer, kMaxStages> packed_;
};

}  // namespace

void RunOnCpu(DeviceContext& device, std::span<const Job> jobs) {
  const int count = static_cast<int>(jobs.size());
  const int64_t sequences = std::ssize(jobs[0].lod.last()) - 1;
  const int64_t weights = WeightsOf(jobs[0]);
  // With an odd number of threads, each takes a shard of every job.
  int shards = device.threads % count == 0 ? device.threads / count : device.threads;
  const int64_t bytes = weights * SizeOf(jobs[0].type);
  const bool cooperate =
      sequences < kEnoughRows * shards && bytes > (shards > 1 ? CachedBytes() : kSharedCacheBytes);
  shards = cooperate ? 1 : static_cast<int>(std::clamp<int64_t>(sequences, 1, shards));

  PooledVector<Runner> runners;
  runners.reserve(count);
  for (const Job& job : jobs) runners.emplace_back(device, job, shards);
  const int64_t cost = jobs[0].lod.NumRows() * CostOf(jobs[0]) / shards;
  StopSignal stop;
  ParallelFor(cooperate ? 1 : device.threads, count * shards, cost,
              [&](int64_t begin, int64_t end) {
                for (auto task = static_cast<int>(begin); task < end; ++task) {
                  runners[task % count].Run(task / count, cooperate ? device.threads : 1, stop);
                }
              });
  for (const Runner& runner : runners) runner.Finish();
}

}  // namespace lodflow::recurrent
