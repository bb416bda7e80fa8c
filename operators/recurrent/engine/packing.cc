#include "operators/recurrent/engine/packing.h"

#include <algorithm>
#include <functional>

namespace lodflow::recurrent {

// Each sequence, longest first, goes to the shortest pack of the cluster with the least work.
PooledVector<Segment> PackSequences(std::span<const Sequence> sequences, int clusters, int packs) {
  // Passing operands around takes about as long as the GEMMs of this many rows.
  constexpr int64_t kRowsPerStep = 2;
  PooledVector<Segment> segments(int64_t{clusters} * packs, Segment{.next = -1});
  const auto segment_of = [](const Sequence& sequence) {
    const auto length = static_cast<int>(sequence.length);
    return Segment{static_cast<int>(sequence.first_row), length, static_cast<int>(sequence.index),
                   -1, length};
  };
  if (packs == 1 && std::ssize(sequences) <= clusters) {
    std::ranges::transform(sequences, segments.begin(), segment_of);
    return segments;
  }

  PooledVector<int> last_segments(segments.size());
  PooledVector<std::pair<int64_t, int>> work(clusters);
  for (int cluster = 0; cluster < clusters; ++cluster) work[cluster] = {0, cluster};
  const auto packs_of = [&](int cluster) {
    return std::span(segments).subspan(int64_t{cluster} * packs, packs);
  };

  for (const Sequence& sequence : sequences) {
    std::ranges::pop_heap(work, std::greater<>());
    auto& [load, cluster] = work.back();
    const std::span<Segment> own = packs_of(cluster);
    const auto [shortest, longest] = std::ranges::minmax_element(own, {}, &Segment::steps);
    const int length = static_cast<int>(sequence.length);
    const int steps = shortest->steps + length;
    load += length + kRowsPerStep * std::max(steps - longest->steps, 0);

    const auto pack = static_cast<int>(&*shortest - segments.data());
    int place = pack;
    if (shortest->steps > 0) {
      place = segments[last_segments[pack]].next = static_cast<int>(segments.size());
      segments.emplace_back();
    }
    segments[place] = segment_of(sequence);
    segments[pack].steps = steps;
    last_segments[pack] = place;
    std::ranges::push_heap(work, std::greater<>());
  }
  for (int cluster = 0; cluster < clusters; ++cluster) {
    std::ranges::sort(packs_of(cluster), std::greater<>(), &Segment::steps);
  }
  return segments;
}

// Of the longest k × packs + 1 sequences, some pack has k + 1.
int64_t StepsOf(std::span<const Sequence> sequences, int64_t rows, int64_t packs) {
  int64_t steps = (rows + packs - 1) / packs;
  for (int64_t k = 0; k * packs < std::ssize(sequences); ++k)
    steps = std::max<int64_t>(steps, (k + 1) * sequences[k * packs].length);
  return steps;
}

// A sequence must be shorter than a pack, so that its first piece ends before the second begins.
int64_t WrappedSteps(std::span<const Sequence> sequences, int64_t rows, int64_t packs) {
  return std::max<int64_t>((rows + packs - 1) / packs, sequences[0].length + 2);
}

// The packs fill from the last down, so that each waits only for one that has started before it.
PooledVector<Piece> WrapSequences(std::span<const Sequence> sequences, int64_t rows, int packs) {
  const auto steps = static_cast<int>(WrappedSteps(sequences, rows, packs));
  PooledVector<Piece> pieces(packs, Piece{{.next = -1}});
  int pack = packs - 1;
  int last = pack;
  const auto append = [&](const Sequence& sequence, int begin, int end, int handover) {
    const int before = pieces[pack].steps;
    if (before > 0) {
      last = pieces[last].next = static_cast<int>(pieces.size());
      pieces.emplace_back();
    }
    pieces[last] = {{static_cast<int>(sequence.first_row), static_cast<int>(sequence.length),
                     static_cast<int>(sequence.index), -1},
                    begin,
                    end,
                    handover};
    pieces[pack].steps = before + end - begin;
    if (pieces[pack].steps == steps) last = --pack;
  };
  for (const Sequence& sequence : sequences) {
    const auto length = static_cast<int>(sequence.length);
    const int overflow = std::max(pieces[pack].steps + length - steps, 0), handover = pack;
    append(sequence, overflow, length, handover);
    if (overflow > 0) append(sequence, 0, overflow, handover);
  }
  return pieces;
}

}  // namespace lodflow::recurrent
