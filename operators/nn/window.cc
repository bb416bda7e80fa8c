#include "operators/nn/window.h"

#include <algorithm>

namespace lodflow {
namespace {

// Keeps the arithmetic on positions from overflowing.
constexpr int64_t kLargest = int64_t{1} << 30;

bool AllWithin(const std::vector<int64_t>& values, int64_t lowest) {
  return std::ranges::all_of(values, [&](int64_t v) { return v >= lowest && v <= kLargest; });
}

}  // namespace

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

Window::Window(Operator& op)
    : strides_(op.Attr("strides", std::vector<int64_t>{1, 1}, "The steps down and across.")),
      paddings_(op.Attr("paddings", std::vector<int64_t>{0, 0},
                        "For height and width; or for top, bottom, left and right.")),
      algorithm_(op.Choice("padding_algorithm", {"EXPLICIT", "VALID", "SAME"},
                           "VALID pads nothing. SAME pads for a result of ⌈size / stride⌉, and "
                           "turns dilation off.")),
      channels_last_(op.Choice("data_format", {"NCHW", "NHWC", "AnyLayout"},
                               "NHWC has the channels last.") == 1) {
  CheckPair("strides", strides_);
  LODFLOW_CHECK((paddings_.size() == 2 || paddings_.size() == 4) && AllWithin(paddings_, 0),
                "paddings is [{}]; it must be two or four sizes", Join(paddings_));
  if (paddings_.size() == 2) paddings_ = {paddings_[0], paddings_[0], paddings_[1], paddings_[1]};
  if (algorithm_ == kValid) paddings_.assign(4, 0);
}

void Window::CheckPair(std::string_view name, const std::vector<int64_t>& values) {
  LODFLOW_CHECK(values.size() == 2 && AllWithin(values, 1),
                "{} is [{}]; it must be two positive sizes", name, Join(values));
}

Dims Window::DimsOf(int64_t count, int64_t channels, int64_t height, int64_t width) const {
  return channels_last_ ? Dims{count, height, width, channels}
                        : Dims{count, channels, height, width};
}

Slide Window::SlideOn(int axis, int64_t size, int64_t kernel, int64_t dilation,
                      bool round_up) const {
  const int64_t stride = strides_[axis];
  Slide slide = {size, kernel, stride, dilation, paddings_[2 * axis], kUnknown};
  if (size == kUnknown || kernel == kUnknown) return slide;
  LODFLOW_CHECK(kernel > 0 && kernel <= kLargest, "a window cannot have the size {}", kernel);
  if (algorithm_ == kSame) {
    slide.dilation = 1;
    slide.stops = (size + stride - 1) / stride;
    slide.padding = std::max<int64_t>((slide.stops - 1) * stride + kernel - size, 0) / 2;
    return slide;
  }
  const int64_t padded = size + slide.padding + paddings_[2 * axis + 1];
  const int64_t reach = dilation * (kernel - 1) + 1;
  const int64_t room = padded - reach + (round_up ? stride - 1 : 0);
  LODFLOW_CHECK(room >= 0, "a window that spans {} cells does not fit in {}, padding included",
                reach, padded);
  slide.stops = room / stride + 1;
  return slide;
}

}  // namespace lodflow
