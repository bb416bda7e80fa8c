#include "framework/lod.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "platform/cpu/offsets.h"
#include "platform/error.h"
#include "platform/support/limits.h"

namespace lodflow {

static_assert(LoD::kMaxLevels == kDefaultLoDLevels);

struct LoD::Shared {
  // Each context has its own copy, since only its own stream is sure to see the upload.
  struct Upload {
    const DeviceContext* device;
    int level;
    Buffer offsets;
  };

  Levels levels;
  Mutex mutex;
  PooledVector<Upload> uploads;
};

namespace {

std::string Abridged(std::span<const int64_t> numbers) {
  constexpr size_t kShown = 16;
  if (numbers.size() <= kShown) return Format("[{}]", Join(numbers));
  return Format("[{}, ..., {}]", Join(numbers.first(kShown - 1)), numbers.back());
}

void CheckLevel(std::span<const int64_t> offsets, size_t level) {
  LODFLOW_CHECK(!offsets.empty(), "LoD level {} is empty; a level with no sequences is [0]", level);
  if (offsets[0] != 0) {
    std::vector<int64_t> from_lengths(offsets.size() + 1);
    std::partial_sum(offsets.begin(), offsets.end(), from_lengths.begin() + 1);
    Fail("LoD level {} does not start at 0; if {} are lengths, the offsets are [{}]", level,
         Abridged(offsets), Abridged(from_lengths));
  }
  if (simd::LongestStep(offsets) >= 0) return;
  const auto fall = std::ranges::is_sorted_until(offsets);
  Fail("LoD level {} falls from {} to {}; offsets must not decrease", level, fall[-1], fall[0]);
}

template <class Lists>
LoD::Levels ToLevels(const Lists& lists) {
  LoD::Levels levels;
  for (const auto& list : lists) levels.emplace_back(list.begin(), list.end());
  return levels;
}

}  // namespace

LoD::LoD(Levels offsets) {
  if (offsets.empty()) return;
  LODFLOW_CHECK(std::ssize(offsets) <= MaxLoDLevels().value, "a LoD has {} levels, more than {}",
                offsets.size(), MaxLoDLevels());
  for (size_t level = 0; level < offsets.size(); ++level) {
    CheckLevel(offsets[level], level);
    LODFLOW_CHECK(level == 0 || offsets[level - 1].back() == std::ssize(offsets[level]) - 1,
                  "LoD level {} ends at {} but level {} has {} sequences", level - 1,
                  offsets[level - 1].back(), level, offsets[level].size() - 1);
  }
  shared_ = MakePooled<Shared>();
  shared_->levels = std::move(offsets);
}

LoD::LoD(std::initializer_list<std::initializer_list<int64_t>> offsets) : LoD(ToLevels(offsets)) {}

LoD LoD::FromOffsets(const Lists& offsets) { return LoD(ToLevels(offsets)); }

LoD LoD::FromLengths(const Lists& lengths) {
  LoDBuilder builder(static_cast<int>(lengths.size()));
  for (int level = 0; level < std::ssize(lengths); ++level) {
    for (const int64_t length : lengths[level]) {
      LODFLOW_CHECK(length >= 0, "LoD level {} has the negative length {}", level, length);
      builder.AddLength(level, length);
    }
  }
  return builder.Build();
}

LoD LoD::Empty(int levels) {
  LODFLOW_CHECK(levels >= 0 && levels <= MaxLoDLevels().value,
                "lod_level is {}; it must be from 0 to {}", levels, MaxLoDLevels());
  return LoDBuilder(levels).Build();
}

int LoD::NumLevels() const { return empty() ? 0 : static_cast<int>(shared_->levels.size()); }

std::span<const int64_t> LoD::operator[](int level) const {
  LODFLOW_CHECK(level >= 0 && level < NumLevels(), "a LoD of {} levels has no level {}",
                NumLevels(), level);
  return shared_->levels[level];
}

bool LoD::operator==(const LoD& other) const {
  return shared_ == other.shared_ ||
         (!empty() && !other.empty() && shared_->levels == other.shared_->levels);
}

Range LoD::Rows(int level, Range elements) const {
  for (; level < NumLevels(); ++level) {
    elements = {(*this)[level][elements.begin], (*this)[level][elements.end]};
  }
  return elements;
}

LoD LoD::SliceLevels(int begin, int end) const {
  LODFLOW_CHECK(0 <= begin && begin < end && end <= NumLevels(),
                "cannot slice levels [{}, {}) from a LoD of {} levels", begin, end, NumLevels());
  Levels levels(shared_->levels.begin() + begin, shared_->levels.begin() + end);
  for (int64_t& offset : levels.back()) offset = Rows(end, {0, offset}).end;
  return LoD(std::move(levels));
}

LoD LoD::SliceInLevel(int level, int64_t begin, int64_t end) const {
  LODFLOW_CHECK(0 <= begin && begin <= end && end <= NumElements(level),
                "cannot slice elements [{}, {}) from level {}, which has {}", begin, end, level,
                NumElements(level));
  if (level == 0 && begin == 0 && end == NumElements()) return *this;
  LoDBuilder builder(NumLevels() - level);
  builder.AddElements(*this, level, {begin, end});
  return builder.Build();
}

LoD LoD::Upper(int levels) const {
  LODFLOW_CHECK(levels >= 0 && levels <= NumLevels(), "a LoD of {} levels has no first {}",
                NumLevels(), levels);
  if (levels == 0) return {};
  return LoD(Levels(shared_->levels.begin(), shared_->levels.begin() + levels));
}

const int64_t* LoD::OffsetsOn(DeviceContext& device, int level) const {
  const std::span<const int64_t> offsets = (*this)[level];
  if (device.place().is_host()) return offsets.data();
  const std::lock_guard lock(shared_->mutex);
  for (const Shared::Upload& upload : shared_->uploads) {
    if (upload.device == &device && upload.level == level) return upload.offsets.data<int64_t>();
  }
  const auto bytes = static_cast<int64_t>(offsets.size_bytes());
  const Buffer copy = device.allocator().Allocate(bytes);
  device.Copy(copy.data(), device.place(), offsets.data(), Place::Cpu(), bytes);
  shared_->uploads.push_back({&device, level, copy});
  return copy.data<int64_t>();
}

std::string ToString(const LoD& lod) {
  std::vector<std::string> levels(lod.NumLevels());
  for (int level = 0; level < lod.NumLevels(); ++level) levels[level] = Abridged(lod[level]);
  return Format("[{}]", Join(levels));
}

Range LoDBuilder::AddElements(const LoD& source, int level, Range elements) {
  const int shift = static_cast<int>(levels_.size()) - source.NumLevels();
  for (; level < source.NumLevels(); ++level) {
    const std::span<const int64_t> offsets = source[level];
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      AddLength(level + shift, offsets[i + 1] - offsets[i]);
    }
    elements = {offsets[elements.begin], offsets[elements.end]};
  }
  return elements;
}

}  // namespace lodflow
