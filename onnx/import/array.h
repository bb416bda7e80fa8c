// NumPy's functions on values, with true scalars and any element type. A size, an index or a bound
// that is itself a value may be one that only a run knows.
#pragma once

#include "onnx/import/emitter.h"

namespace lodflow::onnx::importing {

/// As the end of a slice.
inline constexpr int64_t kToTheEnd = INT64_MAX;
inline constexpr int64_t kToTheStart = INT64_MIN;

/// From `begin` up to `end`.
Integers Iota(int64_t begin, int64_t end);

// Shapes. These are int64 vectors.

Value Shape(const Value& x);
/// One element.
Value SizeOf(const Value& x, int64_t axis);
Value Concat(const Values& parts, int64_t axis = 0);

// The same elements in another shape or order.

/// Unless `allow_zero`, a 0 in `shape` keeps that size of x.
Value Reshape(const Value& x, const Value& shape, bool allow_zero = true);
/// Makes one axis of `count` of them, of which there may be none.
Value Flatten(const Value& x, int first, int count);
inline Value AsVector(const Value& x) { return Flatten(x, 0, x.rank()); }
/// A tensor of one element, with no axes.
Value AsScalar(const Value& x);
Value Squeeze(const Value& x, const Integers& axes);
Value Unsqueeze(const Value& x, const Integers& axes);
/// For axes that only a run knows.
Value Squeeze(const Value& x, const Value& axes);
Value Unsqueeze(const Value& x, const Value& axes);
/// For each of `rank` axes, whether it is among `axes`.
Value AxisMask(const Value& axes, int rank);
Value Transpose(const Value& x, const Integers& order);
Value MoveAxis(const Value& x, int64_t from, int64_t to);

// Some of the elements, or more of them.

/// `steps` may be null.
Value Slice(const Value& x, const Integers& axes, const Value& starts, const Value& ends,
            const Value& steps = {});
Value Slice(const Value& x, int64_t axis, int64_t start, int64_t end, int64_t step = 1);
Value Take(const Value& x, const Value& indices, int64_t axis = 0);
Value Take(const Value& x, int64_t index, int64_t axis = 0);
Value TakeAlongAxis(const Value& x, const Value& indices, int64_t axis);
/// `base`, a vector, with `values` at `positions`, which may count from the end.
Value Put(const Value& base, const Value& positions, const Value& values);
/// Both ways: x may also stretch the shape.
Value Broadcast(const Value& x, const Value& shape);
Value Full(const Value& shape, DataType dtype, double number);
/// From 0 up to one number.
Value Arange(const Value& end);
/// Adds so many copies of a scalar before and after an axis.
Value PadWith(const Value& x, int axis, const Value& before, const Value& after,
              const Value& filler);

// Arithmetic.

Value Cast(const Value& x, DataType dtype);
/// In a type that the operators compute in: float32 for 16 bits, and int32 for 8.
Value Widened(const Value& x);
/// An elementwise operator of floats.
Value Apply(const std::string& type, const Value& x, OpDesc::Attributes attrs = {});
/// One of two operands, which broadcast. The result has their type, unless it is a comparison's.
Value Apply(const std::string& type, const Value& x, const Value& y, OpDesc::Attributes attrs = {});
Value Where(const Value& condition, const Value& yes, const Value& no);
Value Reduce(const std::string& type, const Value& x, const Integers& axes, bool keep = true);
Value MatMul(const Value& a, const Value& b);
Value Softmax(const Value& x, int64_t axis, const std::string& type = "softmax");
/// x, after a check of one bool in each run.
Value Checked(const Value& x, const Value& condition, const std::string& message);

Value operator+(const Value& x, const Value& y);
Value operator-(const Value& x, const Value& y);
Value operator*(const Value& x, const Value& y);
Value operator/(const Value& x, const Value& y);
Value operator<(const Value& x, const Value& y);
Value Equal(const Value& x, const Value& y);
Value Max(const Value& x, const Value& y);
Value Min(const Value& x, const Value& y);
/// With the sign of y.
Value Mod(const Value& x, const Value& y);
Value Abs(const Value& x);
Value Not(const Value& x);

/// A scalar of x's type.
inline Value Like(const Value& x, double number) { return Constant(x.dtype(), number); }
inline Value operator+(const Value& x, double y) { return x + Like(x, y); }
inline Value operator-(const Value& x, double y) { return x - Like(x, y); }
inline Value operator*(const Value& x, double y) { return x * Like(x, y); }
inline Value operator/(const Value& x, double y) { return x / Like(x, y); }
inline Value operator<(const Value& x, double y) { return x < Like(x, y); }
inline Value operator-(const Value& x) { return Like(x, 0) - x; }

}  // namespace lodflow::onnx::importing
