// Operators that only passes emit. Their type starts with "@", and a user's program may not have
// one, so their slots and attributes are free to change.
#pragma once

#include "framework/registry.h"

// As LODFLOW_OPERATOR and LODFLOW_KERNELS, for the type "@name".
#ifdef __CUDACC__
#define LODFLOW_INTERNAL_OPERATOR(name, Op, gradient, doc) LODFLOW_OPERATOR(name, Op, gradient, doc)
#else
#define LODFLOW_INTERNAL_OPERATOR(name, Op, gradient, doc) \
  const bool name##_operator =                             \
      ::lodflow::detail::RegisterOperator<Op>("@" #name, LODFLOW_IS_BUILT_IN, gradient, doc)
#endif

#define LODFLOW_INTERNAL_KERNELS(name, Op, ...)                                           \
  const bool name##_kernels =                                                             \
      ::lodflow::detail::RegisterKernels("@" #name, LODFLOW_IS_BUILT_IN, LODFLOW_IS_CUDA, \
                                         ::lodflow::detail::Implement<Op, __VA_ARGS__>())
