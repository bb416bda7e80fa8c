#pragma once

#include "api/c/lodflow.h"

/// The loader and the engine both make errors, perhaps with different allocators.
struct lodflow_error {  // NOLINT(readability-identifier-naming)
  const char* message;
  /// Null for one that is static.
  void (*destroy)(lodflow_error*);
};
