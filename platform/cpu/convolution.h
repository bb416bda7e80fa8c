#pragma once

#include <cstdint>

#include "platform/expression.h"
#include "platform/memory/allocator.h"
#include "platform/slide.h"

namespace lodflow {

/// A convolution of float32 images, [images, groups, channels, height, width].
struct Convolution {
  int64_t Depth() const { return channels * down.kernel * across.kernel; }
  int64_t Stops() const { return down.stops * across.stops; }

  int64_t images;
  int64_t groups;
  int64_t channels;  ///< In each group.
  int64_t filters;   ///< Likewise.
  Slide down;
  Slide across;
  const float* x;
  const float* weights;
  const Buffer* memory_of_weights;
  const float* bias;           ///< May be null.
  const Expression* epilogue;  ///< A function of one element, or null.
  float* y;
};

/// The bits of an image's result depend neither on the other images nor on the number of threads.
void Convolve(const Convolution& convolution, Allocator& scratch, int threads);

}  // namespace lodflow
