#include "framework/lod_tensor.h"

#include <numeric>
#include <ostream>

namespace lodflow {
namespace {

// Prints `items` of depth `depth`, where the depths are the LoD's levels, then the tensor's axes.
template <class T>
void PrintList(const LoD& lod, const Dims& dims, const T* values, int depth, Range items,
               std::string& text) {
  const int axis = depth - lod.NumLevels();
  text += '[';
  for (int64_t i = items.begin; i < items.end; ++i) {
    if (i > items.begin) text += ", ";
    if (axis < 0) {
      PrintList(lod, dims, values, depth + 1, {lod[depth][i], lod[depth][i + 1]}, text);
    } else if (axis + 1 < dims.rank()) {
      PrintList(lod, dims, values, depth + 1, {i * dims[axis + 1], (i + 1) * dims[axis + 1]}, text);
    } else {
      text +=
          Format("{}", static_cast<std::conditional_t<std::is_class_v<T>, float, T>>(values[i]));
    }
  }
  text += ']';
}

}  // namespace

bool LoDTensor::Fits(const LoD& lod) const {
  return lod.empty() || (dims().rank() > 0 && MayEqual(lod.NumRows(), dims()[0]));
}

void LoDTensor::CheckFits(const LoD& lod) const {
  LODFLOW_CHECK(Fits(lod), "LoD level {} ends at {} but there are {} rows", lod.NumLevels() - 1,
                lod.NumRows(), dims()[0]);
}

void LoDTensor::set_lod(LoD lod) {
  CheckFits(lod);
  lod_ = std::move(lod);
}

LoDTensor LoDTensor::SliceInLevel(int level, int64_t begin, int64_t end) const {
  LoD sliced = lod_.SliceInLevel(level, begin, end);
  const Range rows = lod_.Rows(level, {begin, end});
  return {std::move(sliced), Slice(rows.begin, rows.end)};
}

std::string ToString(const LoDTensor& tensor) {
  if (!tensor.has_memory()) return Describe(tensor);
  LoDTensor host;
  host.CopyFrom(tensor, Place::Cpu());
  host.set_lod(tensor.lod());
  if (host.dims().is_scalar()) {
    const std::string list = ToString(LoDTensor(host.Reshape({1})));
    return list.substr(1, list.size() - 2);
  }
  Dims dims = host.dims();
  if (dims.rank() > 1 && dims.back() == 1) dims = Dims(std::span(dims.begin(), dims.end() - 1));
  std::string text;
  VisitType(host.dtype(), [&]<class T>(T) {
    PrintList(host.lod(), dims, host.data<T>(), 0, {0, host.NumItems()}, text);
  });
  return text;
}

std::ostream& operator<<(std::ostream& out, const LoDTensor& tensor) {
  return out << ToString(tensor);
}

std::string Describe(const LoDTensor& tensor) {
  const std::string text = Format("{} {}", tensor.dtype(), tensor.dims());
  return tensor.lod().empty() ? text : Format("{}, lod_level {}", text, tensor.NumLevels());
}

std::pair<LoD, Dims> ShapeOfLists(const LoD::Lists& lengths, int levels) {
  LODFLOW_CHECK(levels >= 0 && levels < std::ssize(lengths),
                "lists nested {} deep cannot have {} LoD levels", lengths.size(), levels);
  const auto rows = lengths.begin() + levels;
  Dims dims = {std::reduce(rows->begin(), rows->end())};
  for (auto axis = rows + 1; axis != lengths.end(); ++axis) {
    const auto odd = std::ranges::adjacent_find(*axis, std::not_equal_to<>());
    LODFLOW_CHECK(odd == axis->end(),
                  "rows differ in length ({} and {}); ragged lists need a higher lod_level than {}",
                  odd[0], odd[1], levels);
    dims.push_back(axis->empty() ? 0 : axis->front());
  }
  return {LoD::FromLengths({lengths.begin() + 1, rows + 1}), dims};
}

}  // namespace lodflow
