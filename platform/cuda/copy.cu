#include <algorithm>
#include <cstring>

#include "platform/cuda/primitives.h"
#include "platform/for_each.h"
#include "platform/pooled.h"

namespace lodflow::cuda {
namespace {

// A warp copies at most this much, so that one long range does not hold up the rest.
constexpr int64_t kPieceBytes = 8192;

uint64_t Bits(const void* address) { return reinterpret_cast<uint64_t>(address); }

// Calls `visit(Word{})` with the widest word that divides every number ORed into `bits`.
template <class Visit>
void VisitWord(uint64_t bits, const Visit& visit) {
  if (bits % 16 == 0) return visit(uint4{});
  if (bits % 8 == 0) return visit(uint64_t{});
  if (bits % 4 == 0) return visit(uint32_t{});
  if (bits % 2 == 0) return visit(uint16_t{});
  visit(uint8_t{});
}

template <class Word>
__device__ void CopyWord(const CopyRange& range, int64_t i) {
  const auto* from = reinterpret_cast<const Word*>(range.from);
  reinterpret_cast<Word*>(range.to)[i] = from != nullptr ? from[i] : Word{};
}

// One or two ranges, which travel as arguments of the launch.
template <class Word>
void CopyPair(DeviceContext& device, CopyRange first, CopyRange second) {
  const int64_t split = first.bytes / sizeof(Word);
  ForEach(
      device, split + second.bytes / sizeof(Word), LODFLOW_LAMBDA(int64_t i) {
        i < split ? CopyWord<Word>(first, i) : CopyWord<Word>(second, i - split);
      });
}

template <class Word>
void CopyPieces(DeviceContext& device, std::span<const CopyRange> ranges) {
  PooledVector<CopyRange> pieces;
  pieces.reserve(ranges.size());
  for (const CopyRange& range : ranges) {
    for (int64_t done = 0; done < range.bytes; done += kPieceBytes) {
      pieces.push_back({range.to + done, range.from != nullptr ? range.from + done : nullptr,
                        std::min(kPieceBytes, range.bytes - done)});
    }
  }
  const int64_t bytes = pieces.size() * sizeof(CopyRange);
  const Buffer list = device.allocator().Allocate(bytes);
  device.Copy(list.data(), device.place(), pieces.data(), Place::Cpu(), bytes);
  const CopyRange* listed = list.data<CopyRange>();
  ForEachRow(
      device, pieces.size(), kPieceBytes, LODFLOW_LAMBDA(int64_t row, Team team) {
        const CopyRange piece = listed[row];
        const int words = piece.bytes / sizeof(Word);
        for (int i = team.lane; i < words; i += Team::kSize) CopyWord<Word>(piece, i);
      });
}

template <class Word>
void CopyStridedWords(DeviceContext& device, StridedCopy copy) {
  const int64_t words = copy.bytes / sizeof(Word);
  ForEachStrip(
      device, copy.rows, words, 1, LODFLOW_LAMBDA(int64_t row, int64_t word, int) {
        CopyWord<Word>({copy.to + row * copy.to_pitch, copy.from + row * copy.from_pitch, 0}, word);
      });
}

template <class Word>
void FillWords(DeviceContext& device, Word* to, int64_t count, Word value) {
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { to[i] = value; });
}

}  // namespace

void CopyRanges(DeviceContext& device, std::span<const CopyRange> ranges) {
  if (ranges.empty()) return;
  uint64_t bits = 0;
  for (const CopyRange& range : ranges) bits |= Bits(range.to) | Bits(range.from) | range.bytes;
  VisitWord(bits, [&]<class Word>(Word) {
    if (ranges.size() > 2) return CopyPieces<Word>(device, ranges);
    CopyPair<Word>(device, ranges[0], ranges.size() == 2 ? ranges[1] : CopyRange{});
  });
}

void CopyStrided(DeviceContext& device, const StridedCopy& copy) {
  VisitWord(Bits(copy.to) | Bits(copy.from) | copy.to_pitch | copy.from_pitch | copy.bytes,
            [&]<class Word>(Word) { CopyStridedWords<Word>(device, copy); });
}

void Fill(DeviceContext& device, DataType type, void* to, int64_t count, const void* element) {
  VisitWord(SizeOf(type), [&]<class Word>(Word value) {
    std::memcpy(&value, element, SizeOf(type));
    FillWords(device, static_cast<Word*>(to), count, value);
  });
}

}  // namespace lodflow::cuda
