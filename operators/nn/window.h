// A window that slides over images: what convolutions and pools share.
#pragma once

#include <vector>

#include "framework/dims.h"
#include "framework/lod.h"
#include "framework/operator.h"
#include "platform/expression.h"
#include "platform/slide.h"

namespace lodflow {

/// The stops at which a window reaches over `cell`.
LODFLOW_HOST_DEVICE inline Range StopsOver(const Slide& slide, int64_t cell) {
  return {slide.FirstFrom(cell - slide.Span()), Min(slide.FirstFrom(cell + 1), slide.stops)};
}

/// How much is added to the ends of an axis.
struct Padding {
  /// kSame is Fluid's, which ignores dilation. The two after it put an odd cell last, or first.
  enum Algorithm : uint8_t { kExplicit, kValid, kSame, kSameUpper, kSameLower };
  /// The attribute `padding_algorithm`.
  static Algorithm AlgorithmOf(Operator& op);

  /// With `round_up`, the last stop may stick out.
  Slide SlideOver(int64_t size, int64_t kernel, int64_t stride, int64_t dilation,
                  bool round_up) const;

  Algorithm algorithm;
  int64_t before;
  int64_t after;
};

/// Throws unless an attribute has `count` sizes, none below `lowest`.
void CheckWindowSizes(std::string_view name, const std::vector<int64_t>& values, size_t count,
                      int64_t lowest);

/// A batch of images, in either layout.
struct Images {
  Images(const Dims& dims, bool channels_last);

  LODFLOW_HOST_DEVICE int64_t At(int64_t image, int64_t channel, int64_t y, int64_t x) const {
    return image * image_pitch + channel * channel_pitch + (y * width + x) * cell_pitch;
  }

  int64_t count, channels, height, width;
  int64_t image_pitch, channel_pitch, cell_pitch;
};

/// The attributes that convolutions and pools have. With one axis, an image is a single row.
class Window {
 public:
  explicit Window(Operator& op, int axes = 2);

  /// An attribute with a positive number for each axis, as one for the rows and one for the
  /// columns.
  std::vector<int64_t> Pair(std::string_view name, std::vector<int64_t> values) const;

  bool channels_last() const { return channels_last_; }
  Images ImagesOf(const Dims& dims) const;
  Dims DimsOf(int64_t count, int64_t channels, int64_t height, int64_t width) const;

  /// `axis` is 0 for the rows and 1 for the columns. With `round_up`, the last stop may stick out.
  Slide SlideOn(int axis, int64_t size, int64_t kernel, int64_t dilation, bool round_up) const;

 private:
  int axes_;
  std::vector<int64_t> strides_;
  std::vector<int64_t> paddings_;
  Padding::Algorithm algorithm_;
  bool channels_last_;
};

}  // namespace lodflow
