// The engine on a CPU, data-parallel over sequences. Each thread takes a shard of one job's
// sequences, and runs all their steps without waiting for another. Only if there are too few
// sequences to be worth reading large weights for do all threads work on each GEMM.
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "framework/runtime/stopping.h"
#include "operators/recurrent/engine/workspace.h"
#include "platform/cpu/gemm.h"
#include "platform/cpu/narrow_gemm.h"
#include "platform/cpu/simd.h"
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

// The work of one row, as operations on elements.
int64_t CostOf(const Job& job) {
  int64_t cost = job.Weights() / 8;
  for (const Expression& formula : job.code->formulas) {
    cost += job.stages[0].units * std::ssize(formula.instructions()) / 4;
  }
  return cost;
}

// How many rows are worth taking through the formulas at once.
int64_t TileRowsOf(const Job& job, int64_t units) {
  int64_t rows = job.type == DataType::kFloat32 ? kMaxRows : 1;
  for (const Expression& formula : job.code->formulas)
    rows = std::min(rows, simd::TileOf(formula) / units);
  return rows >= 4 ? rows : 1;
}

constexpr auto kConsecutive = [] {
  std::array<int64_t, kMaxRows> positions = {};
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}();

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
  // Equally long sequences stay with their neighbours, whose rows may be next to theirs.
  if (shards > 1 && !sequences.empty() && sequences.front().length > sequences.back().length) {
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
    for (int k = 1; k <= shards; ++k) bounds.push_back(std::ssize(sequences) * k / shards);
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
        tile_rows_(TileRowsOf(job, workspace_.units())),
        sums_bytes_(std::min(kMaxRows, std::ssize(sequences_)) * workspace_.sums_width() *
                    SizeOf(job.type)),
        sums_(allocator_.Allocate(shards * sums_bytes_)) {
    for (int stage = 0; stage < job.StageCount() && !sequences_.empty(); ++stage) {
      if (job.code->stages[stage].op != CrossUnitOp::kGemm) continue;
      // Two stages may share one tensor, and a gradient's stages share the forward ones'.
      const int slot = (stage + job.stages[stage].transposed) % Buffer::kDerivedSlots;
      const Product gemm = job.GemmOf(stage);
      const DotKernel* kernel = kernels_[stage] = job.narrowing.KernelFor(gemm);
      packed_[stage] = kernel != nullptr
                           ? NarrowWeights(*kernel, gemm, slot, allocator_, device.threads)
                           : PackedWeights(gemm, slot, allocator_, device.threads);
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
    if (!workspace_.Multiplies(first, step)) {
      std::fill_n(sums, rows.size() * job_.SumsWidth(first) * SizeOf(job_.type), std::byte{});
    } else if (const DotKernel* kernel = kernels_[first]) {
      NarrowGemm(*kernel, workspace_.GemmOf(first, rows, sums), packed_[first], allocator_,
                 threads);
    } else {
      Gemm(workspace_.GemmOf(first, rows, sums), packed_[first], allocator_, threads);
    }
    int last = first + 1;
    while (last < job_.StageCount() && job_.code->stages[last].op != CrossUnitOp::kGemm) ++last;
    ParallelFor(threads, rows.size(), 4 * job_.SumsWidth(first), [&](int64_t begin, int64_t end) {
      VisitAmong<float, double>(job_.type, [&]<class T>(T) {
        for (int64_t top = begin; top < end; top += tile_rows_) {
          const Range places = {rows.begin + top, rows.begin + std::min(top + tile_rows_, end)};
          const int64_t pitch = job_.SumsWidth(first);
          RunTile<T>(first, step, places, reinterpret_cast<const T*>(sums) + top * pitch, pitch);
          for (int stage = first + 1; stage < last; ++stage)
            RunTile<T>(stage, step, places, Reduced<T>(stage, places), workspace_.pitch());
        }
      });
    });
    return last;
  }

  template <class T>
  const T* Reduced(int stage, Range places) const {
    const Stage& shape = job_.code->stages[stage];
    const int units = job_.stages[stage].units;
    for (int64_t place = places.begin; place < places.end; ++place) {
      T* operands = reinterpret_cast<T*>(workspace_.Operand(stage, place));
      for (int k = 0; k < shape.operands; ++k) {
        if (shape.op == CrossUnitOp::kSum) {
          Reduce(operands + k * units, units, T(0), std::plus<T>());
        } else {
          Reduce(operands + k * units, units, -std::numeric_limits<T>::infinity(),
                 [](T a, T b) { return a < b || b != b ? b : a; });
        }
      }
    }
    return reinterpret_cast<const T*>(workspace_.Operand(stage, places.begin));
  }

  // -1 if there is no such step.
  int64_t RowOf(int64_t place, int64_t step) const {
    if (place == std::ssize(sequences_) || step >= sequences_[place].length) return -1;
    return sequences_[place].RowAt(job_, step);
  }

  // Runs a stage's formula for the sequences at `places`.
  template <class T>
  void RunTile(int stage, int64_t step, Range places, const T* sums, int64_t sums_pitch) const {
    const StageCode& code = job_.code->stages[stage];
    const int units = job_.stages[stage].units;
    const auto count = static_cast<int>(places.size());
    // The rows of many sequences are too scattered for the processor to foresee. A narrow one is
    // fetched a step ahead, and a wide one while that of the sequence before is worked on.
    std::array<int64_t, kMaxRows> rows, later;
    for (int i = 0; i < count; ++i) {
      const int64_t place = places.begin + i;
      rows[i] = RowOf(place, step);
      later[i] = tile_rows_ > 1 ? RowOf(place, step + 1) : RowOf(place + 1, step);
    }
    const auto first_row = [&](Location location) {
      T* top = static_cast<T*>(job_.tensors[location.tensor].data);
      return top != nullptr ? top + location.chunk * units : nullptr;
    };
    const auto in_tensor = [&](Location location) {
      const simd::Rows<T> found = {first_row(location), job_.tensors[location.tensor].pitch,
                                   rows.data()};
      for (int i = 0; found.data != nullptr && i < count; ++i) {
        for (int j = 0; later[i] >= 0 && j < units; j += 64 / sizeof(T))
          __builtin_prefetch(found.data + later[i] * found.pitch + j, 0, 2);
      }
      return found;
    };
    const auto in_workspace = [&](std::byte* first, int64_t column) {
      return simd::Rows<T>{reinterpret_cast<T*>(first) + column, workspace_.pitch(),
                           kConsecutive.data()};
    };

    std::array<simd::Rows<const T>, Expression::kMaxInputs> inputs;
    std::array<simd::Rows<T>, Expression::kMaxInputs> outputs;
    int read = 0, written = 0;
    const auto input = [&](simd::Rows<T> r) { inputs[read++] = {r.data, r.pitch, r.positions}; };
    for (int k = 0; k < code.sums; ++k)
      inputs[read++] = {sums + k * units, sums_pitch, kConsecutive.data()};
    for (const Location location : code.load_locations) input(in_tensor(location));
    for (const Location location : code.constant_locations)
      input({first_row(location), 0, kConsecutive.data()});
    for (const Location location : code.store_locations) outputs[written++] = in_tensor(location);
    for (int k = 0; k < job_.code->stages[job_.After(stage)].operands; ++k)
      outputs[written++] =
          in_workspace(workspace_.Operand(job_.After(stage), places.begin), k * units);
    for (int k = 0; k < job_.code->states(); ++k) {
      const simd::Rows<T> state =
          in_workspace(workspace_.State(places.begin), k * workspace_.units());
      input(state);
      if (code.Writes(k)) outputs[written++] = state;
    }

    const Expression& formula = job_.code->formulas[stage];
    if constexpr (std::is_same_v<T, float>) {
      if (job_.code->simd_formula != nullptr && units % 16 == 0)
        return job_.code->simd_formula(inputs.data(), outputs.data(), count, units);
      if (count > 1)
        return simd::EvaluateRows(formula, inputs.data(), outputs.data(), count, units);
    }
    std::array<const T*, Expression::kMaxInputs> from;
    std::array<T*, Expression::kMaxInputs> to;
    for (int k = 0; k < read; ++k) from[k] = inputs[k].At(0);
    for (int k = 0; k < written; ++k) to[k] = outputs[k].At(0);
    formula.Evaluate(from.data(), to.data(), units);
  }

  const Job& job_;
  Allocator& allocator_;
  Sequences sequences_;
  PooledVector<int64_t> bounds_;
  Workspace workspace_;
  int64_t tile_rows_;
  int64_t sums_bytes_;
  Buffer sums_;
  std::array<const DotKernel*, kMaxStages> kernels_ = {};
  std::array<Buffer, kMaxStages> packed_;
};

}  // namespace

void RunOnCpu(DeviceContext& device, std::span<const Job> jobs) {
  const int count = static_cast<int>(jobs.size());
  const int64_t sequences = std::ssize(jobs[0].lod.last()) - 1;
  const int64_t weights = jobs[0].Weights();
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
