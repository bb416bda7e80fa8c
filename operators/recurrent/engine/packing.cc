#include "operators/recurrent/engine/packing.h"

#include <algorithm>
#include <functional>

namespace lodflow::recurrent {

// Each sequence, longest first, goes to the shortest track of the cluster with the least work.
PooledVector<Segment> LayTracks(std::span<const Sequence> sequences, int clusters, int tracks) {
  // Passing operands around takes about as long as the products of this many rows.
  constexpr int64_t kRowsPerStep = 2;
  PooledVector<Segment> legs(int64_t{clusters} * tracks, Segment{.next = -1});
  const auto leg_of = [](const Sequence& sequence) {
    const auto length = static_cast<int>(sequence.length);
    return Segment{static_cast<int>(sequence.first_row), length, static_cast<int>(sequence.index),
                   -1, length};
  };
  if (tracks == 1 && std::ssize(sequences) <= clusters) {
    std::ranges::transform(sequences, legs.begin(), leg_of);
    return legs;
  }

  PooledVector<int> last_legs(legs.size());
  PooledVector<std::pair<int64_t, int>> work(clusters);
  for (int cluster = 0; cluster < clusters; ++cluster) work[cluster] = {0, cluster};
  const auto tracks_of = [&](int cluster) {
    return std::span(legs).subspan(int64_t{cluster} * tracks, tracks);
  };

  for (const Sequence& sequence : sequences) {
    std::ranges::pop_heap(work, std::greater<>());
    auto& [load, cluster] = work.back();
    const std::span<Segment> own = tracks_of(cluster);
    const auto [shortest, longest] = std::ranges::minmax_element(own, {}, &Segment::steps);
    const int length = static_cast<int>(sequence.length);
    const int steps = shortest->steps + length;
    load += length + kRowsPerStep * std::max(steps - longest->steps, 0);

    const auto track = static_cast<int>(&*shortest - legs.data());
    int place = track;
    if (shortest->steps > 0) {
      place = legs[last_legs[track]].next = static_cast<int>(legs.size());
      legs.emplace_back();
    }
    legs[place] = leg_of(sequence);
    legs[track].steps = steps;
    last_legs[track] = place;
    std::ranges::push_heap(work, std::greater<>());
  }
  for (int cluster = 0; cluster < clusters; ++cluster) {
    std::ranges::sort(tracks_of(cluster), std::greater<>(), &Segment::steps);
  }
  return legs;
}

}  // namespace lodflow::recurrent
