#include "framework/registry.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

// Unit `i` of a batch of `width` units in each row.
template <class T>
struct Gates {
  LODFLOW_DEVICE Gates(const T* x, int64_t i, int64_t width, T forget_bias)
      : at(i / width * 4 * width + i % width),
        input(Sigmoid(x[at])),
        forget(Sigmoid(x[at + width] + forget_bias)),
        output(Sigmoid(x[at + 2 * width])),
        candidate(Tanh(x[at + 3 * width])) {}

  LODFLOW_DEVICE T Cell(T old) const { return forget * old + input * candidate; }

  int64_t at;
  T input, forget, output, candidate;
};

struct LstmUnitBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[B, 4D]: input, forget, output and candidate, unlike lstm's order.");
  InputSlot c_prev = Input("C_prev", "[B, D]: the old cell state.");
  double forget_bias = Attr("forget_bias", 0.0, "Added to the forget gate's input.");

  void CheckInputs(Context& ctx) const {
    ctx.ExpectAligned(c_prev, x);
    ctx.ExpectShape(c_prev, ctx.TypeOf(x), {kUnknown, kUnknown});
    const Dims& dims = ctx.DimsOf(c_prev);
    ctx.ExpectShape(x, ctx.TypeOf(x), {dims[0], dims[1] < 0 ? kUnknown : 4 * dims[1]});
  }
};

struct LstmUnit : LstmUnitBase {
  using LstmUnitBase::LstmUnitBase;
  OutputSlot c = Output("C", "The new cell state.", kOptional);
  OutputSlot h = Output("H", "The output.", kOptional);

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x, c_prev}); }

  void Decompose(Context& ctx, Decomposer& d) const override {
    const Names parts = d.Add("split", {{"X", {d.Input(x)}}}, {{"axis", 1}, {"num", 4}}, 4);
    const std::string bias = d.Scalar(ctx.TypeOf(x), forget_bias);
    const std::string forget = d.Apply("sigmoid", {d.Apply("elementwise_add", {parts[1], bias})});
    const std::string taken =
        d.Apply("elementwise_mul", {d.Apply("sigmoid", {parts[0]}), d.Apply("tanh", {parts[3]})});
    const std::string kept = d.Apply("elementwise_mul", {forget, d.Input(c_prev)});
    const std::string cell = d.Apply("elementwise_add", {kept, taken});
    d.SetOutput(c, cell);
    d.SetOutput(
        h, d.Apply("elementwise_mul", {d.Apply("sigmoid", {parts[2]}), d.Apply("tanh", {cell})}));
  }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ShareDim(c_prev, c);
    ctx.ShareDim(c_prev, h);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = ctx.DimsOf(c_prev)[1];
    const int64_t count = ctx.Input<Tensor>(c_prev).numel();
    const T bias = forget_bias;
    const T* in = ctx.Read<T>(x);
    const T* old = ctx.Read<T>(c_prev);
    T* cells = ctx.WriteOrScratch<T>(c, count);
    T* outputs = ctx.WriteOrScratch<T>(h, count);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) {
          const Gates<T> gates(in, i, width, bias);
          cells[i] = gates.Cell(old[i]);
          outputs[i] = gates.output * Tanh(cells[i]);
        });
  }
};

struct LstmUnitGrad : LstmUnitBase {
  using LstmUnitBase::LstmUnitBase;
  InputSlot dc = Input("C@GRAD", "The gradient of C.");
  InputSlot dh = Input("H@GRAD", "The gradient of H.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dc_prev = Output("C_prev@GRAD", "The gradient of C_prev.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ExpectSameShape(dc, c_prev);
    ctx.ExpectSameShape(dh, c_prev);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(c_prev, dc_prev);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = ctx.DimsOf(c_prev)[1];
    const int64_t count = ctx.Input<Tensor>(c_prev).numel();
    const T bias = forget_bias;
    const T* in = ctx.Read<T>(x);
    const T* old = ctx.Read<T>(c_prev);
    const T* dcells = ctx.Read<T>(dc);
    const T* doutputs = ctx.Read<T>(dh);
    T* din = ctx.WriteOrScratch<T>(dx, 4 * count);
    T* dold = ctx.WriteOrScratch<T>(dc_prev, count);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) {
          const Gates<T> g(in, i, width, bias);
          const T squashed = Tanh(g.Cell(old[i]));
          const T dcell = dcells[i] + doutputs[i] * g.output * Slope(Activation::kTanh, squashed);
          din[g.at] = dcell * g.candidate * Slope(Activation::kSigmoid, g.input);
          din[g.at + width] = dcell * old[i] * Slope(Activation::kSigmoid, g.forget);
          din[g.at + 2 * width] = doutputs[i] * squashed * Slope(Activation::kSigmoid, g.output);
          din[g.at + 3 * width] = dcell * g.input * Slope(Activation::kTanh, g.candidate);
          dold[i] = dcell * g.forget;
        });
  }
};

LODFLOW_DIFFERENTIABLE(lstm_unit, LstmUnit, LstmUnitGrad,
                       "One step of an LSTM, after its products.");

}  // namespace
}  // namespace lodflow
