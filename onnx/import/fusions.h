// Rewrites that need the values of weights, and so cannot wait for the compiler's passes. Each
// looks at the operators that compute its arguments, and returns null if it does not apply.
// Operators that are then left unused are removed at the end.
#pragma once

#include "onnx/import/array.h"

namespace lodflow::onnx::importing {

/// x × factor or x + term, as part of the convolution or the layer_norm that computes x.
Value FoldFactor(const Value& x, const Value& factor);
Value FoldTerm(const Value& x, const Value& term);

/// A layer_norm that is spelled out, and ends in a / b, a × b or a + b.
Value NormEndingInQuotient(const Value& a, const Value& b);
Value NormEndingInProduct(const Value& a, const Value& b);
Value NormEndingInSum(const Value& a, const Value& b);

/// With a mean of 0 and a variance of 1 over the axes from `axis` on.
Value Normalized(const Value& x, int64_t axis, double epsilon);
/// x × factor + term, where either may be null. They are folded where they can be.
Value Affine(Value x, const Value& factor, const Value& term);

}  // namespace lodflow::onnx::importing
