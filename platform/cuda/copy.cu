// Batched copies: many ranges of memory in one launch, with the widest words that their alignment
// allows.
#include <algorithm>
#include <cstring>

#include "platform/cuda/dependent_launch.h"
#include "platform/device_context_pool.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

// Each thread copies at most so many words, so that one long range does not hold up the rest.
constexpr int kThreadWords = 8;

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

// blockDim.x threads share a piece.
template <class Word>
__global__ void CopyPiecesKernel(const CopyRange* pieces, int64_t count) {
  __shared__ CopyRange mine[kBlockThreads / Team::kSize];
  BeginChunk();
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (threadIdx.x == 0) mine[threadIdx.y] = index < count ? pieces[index] : CopyRange{};
  __syncthreads();
  const CopyRange piece = mine[threadIdx.y];
  const int words = piece.bytes / sizeof(Word);
  Word values[kThreadWords] = {};
#pragma unroll
  for (int k = 0; k < kThreadWords; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i < words && piece.from != nullptr)
      values[k] = reinterpret_cast<const Word*>(piece.from)[i];
  }
#pragma unroll
  for (int k = 0; k < kThreadWords; ++k) {
    const int i = k * blockDim.x + threadIdx.x;
    if (i < words) reinterpret_cast<Word*>(piece.to)[i] = values[k];
  }
  EndChunk();
}

// Long ranges get a block for each piece, and short ones a warp. The kernel reads the list from the
// host's memory, unless that would take longer than the copies and an upload.
template <class Word>
Buffer CopyPieces(DeviceContext& device, std::span<const CopyRange> ranges, int64_t bytes,
                  bool follows) {
  const bool long_ranges = bytes / std::ssize(ranges) >= kBlockThreads * 2 * sizeof(Word);
  const int threads = long_ranges ? kBlockThreads : Team::kSize;
  const int64_t max_bytes = threads * kThreadWords * sizeof(Word);
  const int64_t list_bytes = (std::ssize(ranges) + bytes / max_bytes) * sizeof(CopyRange);
  const Buffer list = DeviceContextPool::AllocatorOf(Place::Pinned()).Allocate(list_bytes);
  CopyRange* end = list.data<CopyRange>();
  for (const CopyRange& range : ranges) {
    for (int64_t done = 0; done < range.bytes; done += max_bytes) {
      *end++ = {range.to + done, range.from != nullptr ? range.from + done : nullptr,
                std::min(max_bytes, range.bytes - done)};
    }
  }
  const int64_t count = end - list.data<CopyRange>();
  constexpr int64_t kShortList = 512;
  Buffer read = list;
  if (!long_ranges && count > kShortList) {
    read = device.allocator().Allocate(list_bytes);
    CheckCuda(cudaMemcpyAsync(read.data(), list.data(), count * sizeof(CopyRange),
                              cudaMemcpyDefault, StreamOf(device)),
              "copy memory");
  }
  const dim3 block(threads, kBlockThreads / threads);
  LaunchChunk(device, follows && read == list, CopyPiecesKernel<Word>,
              (count + block.y - 1) / block.y, block, read.data<CopyRange>(), count);
  return list;
}

template <class Word>
struct StridedWords {
  StridedCopy copies[kMaxMerged];

  __device__ void operator()(int64_t i) const {
    const StridedCopy* copy = copies;
    const auto words = [&] { return copy->bytes / static_cast<int64_t>(sizeof(Word)); };
    for (; i >= copy->rows * words(); ++copy) i -= copy->rows * words();
    const int64_t row = i / words();
    CopyWord<Word>({copy->to + row * copy->to_pitch, copy->from + row * copy->from_pitch, 0},
                   i % words());
  }
};

template <class Word>
void FillWords(DeviceContext& device, Word* to, int64_t count, Word value) {
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { to[i] = value; });
}

}  // namespace

Buffer CopyRanges(DeviceContext& device, std::span<const CopyRange> ranges, bool follows) {
  uint64_t bits = 0;
  int64_t bytes = 0;
  for (const CopyRange& range : ranges) {
    bits |= Bits(range.to) | Bits(range.from) | range.bytes;
    bytes += range.bytes;
  }
  Buffer list;
  if (bytes == 0) return list;
  VisitWord(bits, [&]<class Word>(Word) {
    if (ranges.size() > 2) {
      list = CopyPieces<Word>(device, ranges, bytes, follows);
    } else {
      CopyPair<Word>(device, ranges[0], ranges.size() == 2 ? ranges[1] : CopyRange{});
    }
  });
  return list;
}

void CopyStrided(DeviceContext& device, std::span<const StridedCopy> copies) {
  uint64_t bits = 0;
  int64_t bytes = 0;
  for (const StridedCopy& copy : copies) {
    bits |= Bits(copy.to) | Bits(copy.from) | copy.to_pitch | copy.from_pitch | copy.bytes;
    bytes += copy.rows * copy.bytes;
  }
  VisitWord(bits, [&]<class Word>(Word) {
    StridedWords<Word> all = {};
    std::copy(copies.begin(), copies.end(), all.copies);
    ForEach(device, bytes / sizeof(Word), all);
  });
}

void Fill(DeviceContext& device, DataType type, void* to, int64_t count, const void* element) {
  VisitWord(SizeOf(type), [&]<class Word>(Word value) {
    std::memcpy(&value, element, SizeOf(type));
    FillWords(device, static_cast<Word*>(to), count, value);
  });
}

}  // namespace lodflow::cuda
