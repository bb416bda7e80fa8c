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

}  // namespace lodflow::recurrent
