#include "operators/nn/window.h"

#include <algorithm>

#include "operators/common/axes.h"

namespace lodflow {
namespace {

// Keeps the arithmetic on positions from overflowing.
constexpr int64_t kLargest = int64_t{1} << 30;

}  // namespace

void CheckWindowSizes(std::string_view name, const std::vector<int64_t>& values, size_t count,
                      int64_t lowest) {
  const auto fits = [&](int64_t value) { return value >= lowest && value <= kLargest; };
  LODFLOW_CHECK(values.size() == count && std::ranges::all_of(values, fits),
                "{} is [{}]; it must be {} {}size(s)", name, Join(values), count,
                lowest > 0 ? "positive " : "");
}

Padding::Algorithm Padding::AlgorithmOf(Operator& op) {
  return static_cast<Algorithm>(
      op.Choice("padding_algorithm", {"EXPLICIT", "VALID", "SAME", "SAME_UPPER", "SAME_LOWER"},
                "VALID pads nothing. The last three pad for a result of ⌈size / stride⌉, with an "
                "odd cell at the end, but for SAME_LOWER. SAME also turns dilation off."));
}

Slide Padding::SlideOver(int64_t size, int64_t kernel, int64_t stride, int64_t dilation,
                         bool round_up) const {
  Slide slide = {size, kernel, stride, algorithm == kSame ? 1 : dilation, 0, kUnknown};
  if (algorithm == kExplicit) slide.padding = before;
  if (size == kUnknown || kernel == kUnknown) return slide;
  LODFLOW_CHECK(kernel > 0 && kernel <= kLargest, "a window cannot have the size {}", kernel);
  const int64_t reach = slide.Span() + 1;
  if (algorithm >= kSame) {
    slide.stops = (size + stride - 1) / stride;
    const int64_t total = std::max<int64_t>((slide.stops - 1) * stride + reach - size, 0);
    slide.padding = (total + (algorithm == kSameLower ? 1 : 0)) / 2;
    return slide;
  }
  const int64_t padded = size + (algorithm == kExplicit ? before + after : 0);
  const int64_t room = padded - reach + (round_up ? stride - 1 : 0);
  LODFLOW_CHECK(room >= 0, "a window that spans {} cells does not fit in {}, padding included",
                reach, padded);
  slide.stops = room / stride + 1;
  return slide;
}

Images::Images(const Dims& dims, bool channels_last) {
  LODFLOW_CHECK(dims.rank() == 4, "a batch of images has four axes, unlike {}", dims);
  count = dims[0];
  channels = dims[channels_last ? 3 : 1];
  height = dims[channels_last ? 1 : 2];
  width = dims[channels_last ? 2 : 3];
  image_pitch = dims.Product(1, 4);
  channel_pitch = channels_last ? 1 : dims.Product(2, 4);
  cell_pitch = channels_last ? channels : 1;
}

Window::Window(Operator& op, int axes)
    : axes_(axes),
      strides_(Pair("strides", op.Attr("strides", std::vector<int64_t>(axes, 1),
                                       axes == 2 ? "The steps down and across." : "The step."))),
      paddings_(op.Attr("paddings", std::vector<int64_t>(axes, 0),
                        axes == 2 ? "For height and width; or for top, bottom, left and right."
                                  : "For both ends; or for the start and the end.")),
      algorithm_(Padding::AlgorithmOf(op)),
      channels_last_(op.Choice("data_format", {"NCHW", "NHWC", "AnyLayout"},
                               "NHWC has the channels last.") == 1) {
  const bool for_both_ends = std::ssize(paddings_) == axes;
  CheckWindowSizes("paddings", paddings_, for_both_ends ? axes : 2 * axes, 0);
  if (for_both_ends) paddings_ = {paddings_[0], paddings_[0], paddings_.back(), paddings_.back()};
  if (axes == 1) paddings_ = {0, 0, paddings_[0], paddings_[1]};
}

std::vector<int64_t> Window::Pair(std::string_view name, std::vector<int64_t> values) const {
  CheckWindowSizes(name, values, axes_, 1);
  if (axes_ == 1) values.insert(values.begin(), 1);
  return values;
}

Images Window::ImagesOf(const Dims& dims) const {
  if (axes_ == 2) return {dims, channels_last_};
  LODFLOW_CHECK(dims.rank() == 3, "a batch of signals has three axes, unlike {}", dims);
  return {WithNewAxis(dims, channels_last_ ? 1 : 2, 1), channels_last_};
}

Dims Window::DimsOf(int64_t count, int64_t channels, int64_t height, int64_t width) const {
  if (axes_ == 1)
    return channels_last_ ? Dims{count, width, channels} : Dims{count, channels, width};
  return channels_last_ ? Dims{count, height, width, channels}
                        : Dims{count, channels, height, width};
}

Slide Window::SlideOn(int axis, int64_t size, int64_t kernel, int64_t dilation,
                      bool round_up) const {
  const Padding padding = {algorithm_, paddings_[2 * axis], paddings_[2 * axis + 1]};
  return padding.SlideOver(size, kernel, strides_[axis], dilation, round_up);
}

}  // namespace lodflow
