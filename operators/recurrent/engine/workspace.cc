#include "operators/recurrent/engine/workspace.h"

#include <algorithm>
#include <numeric>

namespace lodflow::recurrent {

// A radix sort, one byte of the lengths at a time. A GPU waits for it, so it must be quick.
Sequences SortedSequences(const Job& job) {
  const std::span<const int64_t> offsets = job.lod.last();
  Sequences sequences;
  sequences.reserve(offsets.size());
  int64_t bits = 0;
  for (int64_t i = 0; i + 1 < std::ssize(offsets); ++i) {
    const int64_t length = offsets[i + 1] - offsets[i];
    if (length > 0) sequences.push_back({job.time_major ? i : offsets[i], length, i});
    bits |= length;
  }
  Sequences sorted(sequences.size());
  for (int shift = 0; bits >> shift != 0 && sequences.size() > 1; shift += 8) {
    const auto bucket = [&](const Sequence& sequence) { return ~sequence.length >> shift & 255; };
    std::array<int64_t, 256> places = {};
    for (const Sequence& sequence : sequences) ++places[bucket(sequence)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (const Sequence& sequence : sequences) sorted[places[bucket(sequence)]++] = sequence;
    sequences.swap(sorted);
  }
  for (int64_t i = 0; job.sorted_by_length && i < std::ssize(sequences); ++i)
    sequences[i].index = i;
  return sequences;
}

Workspace::Workspace(DeviceContext& device, std::span<const Job> jobs,
                     std::span<const Sequence> sequences)
    : device_(device),
      jobs_(jobs),
      job_(jobs[0]),
      has_first_operand_(std::ranges::any_of(
          jobs, [](const Job& job) { return job.first_operand.data != nullptr; })),
      sequences_(sequences) {
  const Job& job = job_;
  for (int stage = 0; stage < job.StageCount(); ++stage) {
    units_ = std::max<int64_t>(units_, job.stages[stage].units);
    if (job.code->stages[stage].op != CrossUnitOp::kGemm) continue;
    sums_width_ = std::max(sums_width_, job.SumsWidth(stage));
  }
  constexpr int64_t kLine = 64;
  const auto add = [&](int64_t elements) {
    const int64_t lines = (elements * SizeOf(job.type) + kLine - 1) / kLine;
    return std::exchange(row_bytes_, row_bytes_ + lines * kLine);
  };
  add(job.code->states() * units_);
  for (int stage = 0; stage < job.StageCount(); ++stage) {
    operands_[stage] = add(job.OperandWidth(stage));
  }
  // Rows that lie a multiple of 4 kB apart would compete for the same places in a CPU's cache.
  if (row_bytes_ % 1024 == 0 && device.place().is_host()) add(1);

  const int64_t bytes = std::ssize(jobs) * std::ssize(sequences) * row_bytes_;
  memory_ = device.allocator().Allocate(bytes);
  device.Zero(State(0), bytes);
  Exchange(true);
}

void Workspace::Finish() const { Exchange(false); }

void Workspace::Exchange(bool inwards) const {
  const int64_t size = SizeOf(job_.type);
  PooledVector<CopyRange> copies;
  const auto add = [&](const Columns& columns, std::byte* ours) {
    if (columns.data == nullptr) return;
    for (const Sequence& sequence : sequences_) {
      std::byte* theirs =
          static_cast<std::byte*>(columns.data) + sequence.index * columns.pitch * size;
      copies.push_back({inwards ? ours : theirs, inwards ? theirs : ours, columns.width * size});
      ours += row_bytes_;
    }
  };
  int64_t first = 0;
  for (const Job& job : jobs_) {
    add(inwards ? job.first_operand : job.last_operand, Operand(0, first));
    const std::vector<Location>& states = inwards ? job.code->first_states : job.code->last_states;
    for (int k = 0; k < std::ssize(states); ++k) {
      add(job.At(states[k]), State(first) + k * units_ * size);
    }
    first += std::ssize(sequences_);
  }
  device_.CopyRanges(copies);
}

Product Workspace::GemmOf(int stage, Range rows, void* sums) const {
  Product gemm = jobs_[rows.begin / std::ssize(sequences_)].GemmOf(stage);
  gemm.m = rows.size();
  gemm.a = Operand(stage, rows.begin);
  gemm.a_pitch = pitch();
  gemm.c = sums;
  return gemm;
}

}  // namespace lodflow::recurrent
