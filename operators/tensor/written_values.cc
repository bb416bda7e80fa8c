#include "operators/tensor/written_values.h"

#include <utility>

#include "operators/tensor/shape_attribute.h"

namespace lodflow {
namespace {

template <class T>
T IntegerAs(int64_t value) {
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    LODFLOW_CHECK(std::in_range<T>(value), "{} does not fit in {}", value, kTypeOf<T>);
  }
  return Convert<T>(value);
}

}  // namespace

WrittenValues::WrittenValues(Operator& op)
    : dtype_(op.Attr("dtype", DataType::kFloat32, "The element type, which selects a list.")) {
  const auto take = [&]<class List>(List& list, bool applies, const char* name, const char* doc) {
    List given = op.Attr(name, List(), doc);
    if (applies && !given.empty()) list = std::move(given);
  };
  const bool is_bool = dtype_ == DataType::kBool;
  const bool is_int64 = dtype_ == DataType::kInt64;
  take(reals_, true, "fp32_values", "For floating types.");
  take(integers_, !is_bool && !is_int64, "int32_values", "For smaller integers.");
  take(integers_, is_int64, "int64_values", "For int64.");
  take(integers_, is_bool, "bool_values", "For bool.");
  take(reals_, true, "fp64_values", "For floating types, in place of fp32_values.");
  const char* doc = "For any type, in place of the others.";
  IsFloat(dtype_) ? take(reals_, true, "values", doc) : take(integers_, true, "values", doc);
}

void WrittenValues::ExpectToFill(const Dims& shape) const {
  const int64_t count = IsFloat(dtype_) ? std::ssize(reals_) : std::ssize(integers_);
  LODFLOW_CHECK(count == Known(shape).Product(), "{} values of type {} do not fill the shape {}",
                count, dtype_, shape);
}

Tensor WrittenValues::OnDevice(Context& ctx, const Dims& shape) const {
  Tensor values(dtype_, shape);
  VisitType(dtype_, [&]<class T>(T) {
    T* to = reinterpret_cast<T*>(values.Allocate(HostAllocator()));
    for (int64_t i = 0; i < values.numel(); ++i) {
      to[i] = IsFloat(dtype_) ? Convert<T>(reals_[i]) : IntegerAs<T>(integers_[i]);
    }
  });
  const LoDTensor there = ctx.OnDevice(LoDTensor(values));
  return static_cast<const Tensor&>(there);
}

}  // namespace lodflow
