#include "framework/registry.h"
#include "operators/common/overrides.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct DropoutBase : Operator {
  explicit DropoutBase(const OpDesc* desc) : Operator(desc) {
    LODFLOW_CHECK(p >= 0 && p <= 1, "dropout_prob is {}; it must be from 0 to 1", p);
  }
  double p = Attr("dropout_prob", 0.5, "The chance p that an element is dropped.");
  bool is_test = Attr("is_test", false, "Whether to drop nothing.");
  bool upscale = Choice("dropout_implementation", {"downgrade_in_infer", "upscale_in_train"},
                        "Whether to multiply by 1 - p with is_test, or divide without.") == 1;

  // What the elements that are kept are multiplied by.
  double Factor() const {
    if (is_test) return upscale ? 1 : 1 - p;
    return upscale && p < 1 ? 1 / (1 - p) : 1;
  }

  template <class T>
  void KeepAll(Context& ctx, InputSlot from, OutputSlot to) const {
    if (Factor() == 1) return ctx.Share(ctx.Input<Tensor>(from), to);
    const T factor = Factor();
    const T* in = ctx.Read<T>(from);
    T* result = ctx.Write<T>(to);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(from).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = in[i] * factor; });
  }
};

struct Dropout : DropoutBase {
  using DropoutBase::DropoutBase;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");
  OutputSlot mask = Output("Mask", "uint8: 1 where X was kept. Empty with is_test.", kOptional);
  Overridable<int64_t> seed{*this, "seed", 0, "For fix_seed.", "Seed"};
  bool fixed = Attr("fix_seed", false, "Whether every run draws the same mask, as with Seed.") ||
               seed.overridden();

  bool IsRandom() const override { return !is_test && !fixed; }

  // It is not row-wise, since with a fixed seed the mask depends on where a row is.
  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(x, out);
    ctx.SetShape(mask, DataType::kUInt8, is_test ? Dims{0} : ctx.DimsOf(x));
  }

  template <class T>
  void Compute(Context& ctx) const {
    uint8_t* kept = ctx.Write<uint8_t>(mask);
    if (is_test) return KeepAll<T>(ctx, x, out);
    const RandomStream random = fixed ? RandomStream{0}.Fork(seed.Get(ctx)) : ctx.NextRandom();
    const auto threshold = static_cast<uint64_t>(p * 0x1p63);
    const T factor = Factor();
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(), LODFLOW_LAMBDA(int64_t i) {
          const bool keep = random.Bits(i) / 2 >= threshold;
          const T choices[] = {0, in[i] * factor};  // A branch here would be unpredictable.
          result[i] = choices[keep];
          if (kept != nullptr) kept[i] = keep;
        });
  }
};

struct DropoutGrad : DropoutBase {
  using DropoutBase::DropoutBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  InputSlot mask = is_test ? Input("Mask", "Not read.", kOptional | kShapeOnly)
                           : Input("Mask", "From the forward operator.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    if (!is_test) ctx.ExpectShape(mask, DataType::kUInt8, ctx.DimsOf(dout));
    ctx.ShareShape(dout, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    if (is_test) return KeepAll<T>(ctx, dout, din);
    const T factor = Factor();
    const uint8_t* kept = ctx.Read<uint8_t>(mask);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(dout).numel(),
        LODFLOW_LAMBDA(int64_t i) { dx[i] = MultiplyNoNan(kept[i] * factor, dy[i]); });
  }
};

LODFLOW_DIFFERENTIABLE(dropout, Dropout, DropoutGrad, "Sets elements to 0 at random.");

}  // namespace
}  // namespace lodflow
