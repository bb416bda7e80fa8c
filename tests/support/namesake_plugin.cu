// A plug-in whose operators have the names of built-in ones, and do something else.
#include "operators/math/unary.h"

namespace {

struct Doubling {
  LODFLOW_FORMULA Y(T x) const { return T(2) * x; }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T dy) const { return T(2) * dy; }
};
LODFLOW_ACTIVATION(clip, Doubling, "2x.");
LODFLOW_ACTIVATION(fc, Doubling, "2x.");

}  // namespace
