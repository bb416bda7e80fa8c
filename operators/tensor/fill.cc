// Operators that make constants.
#include "operators/tensor/fill.h"

#include "framework/registry.h"
#include "operators/common/constants.h"
#include "operators/tensor/shape_attribute.h"
#include "operators/tensor/written_values.h"
#include "platform/support/number_text.h"

namespace lodflow {
namespace {

// A number that is exact as an int64 and as a double.
struct Constant : WrittenNumber {
  static Constant Parse(const std::string& text) {
    const std::optional<WrittenNumber> number = ParseNumber(text);
    LODFLOW_CHECK(number, "str_value '{}' is not a number", text);
    return {*number};
  }

  template <class T>
  T As() const {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      if (whole && std::in_range<T>(*whole)) return static_cast<T>(*whole);
    }
    return ConstantAs<T>(real);
  }

  void Fill(Context& ctx, OutputSlot out) const {
    const Tensor& tensor = *ctx.Output<Tensor>(out);
    VisitType(tensor.dtype(), [&]<class T>(T) {
      const T value = As<T>();
      ctx.device().Fill(tensor.dtype(), ctx.WriteBytes(out), tensor.numel(), &value);
    });
  }
};

struct Filler : Operator {
  using Operator::Operator;
  virtual double Value() const = 0;
};

template <class Shape>
struct Fill : Filler {
  using Filler::Filler;
  OutputSlot out = Output("Out", "The constant, with no LoD.");
  Shape shape{*this};
  DataType dtype = Attr("dtype", DataType::kFloat32, "The element type.");
  Overridable<double> value{*this, "value", 0.0, "The value of every element.", "ValueTensor"};
  std::string text =
      Attr("str_value", std::string(), "The value as text, which overrides the attribute `value`.");
  bool force_cpu = Attr("force_cpu", false, "Whether the result stays on the host in a GPU run.");
  Constant constant = text.empty() ? Constant{{value.value}} : Constant::Parse(text);

  double Value() const override { return constant.real; }

  // A lone integer is most likely a counter or an index, which control flow wants on the host.
  bool RunsOnHost() const override { return force_cpu || (!IsFloat(dtype) && shape.IsScalar()); }

  Independence Independent(Context& /*ctx*/) const override { return shape.Independent(); }
  void InferShape(Context& ctx) const override { ctx.SetShape(out, dtype, shape.Get(ctx)); }

  void Compute(Context& ctx) const {
    if (!ctx.Has(value.input)) return constant.Fill(ctx, out);
    Constant given = {{value.Get(ctx)}};
    if (!IsFloat(ctx.TypeOf(value.input))) given.whole = ctx.HostValue<int64_t>(value.input);
    given.Fill(ctx, out);
  }
};
LODFLOW_OPERATOR(fill_constant, Fill<GivenShape>, NoGradient, "A tensor of one value.");
LODFLOW_OPERATOR(fill_constant_batch_size_like, Fill<BatchSizeLike<true>>, NoGradient,
                 "A tensor of one value, with one size taken from another tensor.");

template <bool kZeros>
struct FillLike : Filler {
  using Filler::Filler;
  InputSlot x = Input("X", "Any tensor.", kShapeOnly);
  OutputSlot out = Output("Out", "The constant, with X's shape and LoD.");
  Constant constant = {{kZeros ? 0 : Attr("value", 0.0, "The value of every element.")}};
  int code = kZeros ? -1 : Attr("dtype", -1, "The element type; -1 is X's.");
  DataType dtype = code < 0 ? DataType() : Attribute(code).As<DataType>();

  double Value() const override { return constant.real; }

  // It is row-wise too, but a cell would have to load a hoisted constant that it now has for free.
  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, code < 0 ? ctx.TypeOf(x) : dtype, ctx.DimsOf(x));
    ctx.ShareLoD(x, out);
  }
  void Compute(Context& ctx) const { constant.Fill(ctx, out); }
};
LODFLOW_OPERATOR(fill_zeros_like, FillLike<true>, NoGradient, "Zeros in the shape of a tensor.");
LODFLOW_OPERATOR(fill_zeros_like2, FillLike<true>, NoGradient, "The same as fill_zeros_like.");
LODFLOW_OPERATOR(fill_any_like, FillLike<false>, NoGradient, "One value in the shape of a tensor.");

struct AssignValue : Operator {
  using Operator::Operator;
  OutputSlot out = Output("Out", "The values.");
  Dims shape = ShapeAttr(*this);
  WrittenValues values{*this};
  bool force_cpu = Attr("force_cpu", false, "Whether the result stays on the host in a GPU run.");

  bool RunsOnHost() const override { return force_cpu; }

  void InferShape(Context& ctx) const override {
    values.ExpectToFill(shape);
    ctx.SetShape(out, values.dtype(), shape);
  }

  void Compute(Context& ctx) const { ctx.Share(values.OnDevice(ctx, shape), out); }
};
LODFLOW_OPERATOR(assign_value, AssignValue, NoGradient, "A tensor written out in the program.");

}  // namespace

std::optional<double> FilledValue(const OpDesc& op) {
  const std::unique_ptr<Operator> instance = Instantiate(op);
  const auto* filler = dynamic_cast<const Filler*>(instance.get());
  if (filler == nullptr || !op.Input("ValueTensor").empty()) return std::nullopt;
  return filler->Value();
}

}  // namespace lodflow
