// A window that slides over images: what conv2d and pool2d share.
#pragma once

#include <vector>

#include "framework/dims.h"
#include "framework/lod.h"
#include "framework/operator.h"
#include "platform/expression.h"

namespace lodflow {

/// How the window moves along the rows, or along the columns.
struct Slide {
  int64_t size;    ///< Of the image.
  int64_t kernel;  ///< The cells in the window.
  int64_t stride;
  int64_t dilation;
  int64_t padding;  ///< Before the image.
  int64_t stops;    ///< The size of the result.

  /// Where the window starts at a stop. That may be outside the image.
  LODFLOW_HOST_DEVICE int64_t Start(int64_t stop) const { return stop * stride - padding; }

  /// The stops at which the window reaches over `cell`.
  LODFLOW_HOST_DEVICE Range StopsOver(int64_t cell) const {
    const int64_t lowest_start = cell + padding - (kernel - 1) * dilation;
    return {lowest_start > 0 ? (lowest_start + stride - 1) / stride : 0,
            Min((cell + padding) / stride + 1, stops)};
  }
};

/// A batch of images, in either layout.
struct Images {
  Images(const Dims& dims, bool channels_last);

  LODFLOW_HOST_DEVICE int64_t At(int64_t image, int64_t channel, int64_t y, int64_t x) const {
    return image * image_pitch + channel * channel_pitch + (y * width + x) * cell_pitch;
  }

  int64_t count, channels, height, width;
  int64_t image_pitch, channel_pitch, cell_pitch;
};

/// The attributes that both operators have.
class Window {
 public:
  explicit Window(Operator& op);

  /// An attribute with a positive number for the rows and one for the columns.
  static void CheckPair(std::string_view name, const std::vector<int64_t>& values);

  Images ImagesOf(const Dims& dims) const { return {dims, channels_last_}; }
  Dims DimsOf(int64_t count, int64_t channels, int64_t height, int64_t width) const;

  /// `axis` is 0 for the rows and 1 for the columns. With `round_up`, the last stop may stick out.
  Slide SlideOn(int axis, int64_t size, int64_t kernel, int64_t dilation, bool round_up) const;

 private:
  enum Algorithm { kExplicit, kValid, kSame };

  std::vector<int64_t> strides_;
  std::vector<int64_t> paddings_;
  int algorithm_;
  bool channels_last_;
};

}  // namespace lodflow
