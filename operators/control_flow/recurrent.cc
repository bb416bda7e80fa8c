// Fluid's StaticRNN. `recurrent` and its gradient are only checked here: before a program runs,
// compiler/fluid/static_rnn.h turns them into a while over arrays.
#include "framework/registry.h"

namespace lodflow {
namespace {

constexpr unsigned kSummaryList = kSummary | kList | kOptional;

// The size of axis 0, on which all of a list must agree.
int64_t CountSteps(Context& ctx, InputSlot inputs) {
  int64_t steps = kUnknown;
  for (int i = 0; i < inputs.size; ++i) {
    const int64_t own = ctx.DimsOf(inputs[i])[0];
    LODFLOW_CHECK(MayEqual(own, steps), "{} has {} steps, but an earlier input has {}",
                  ctx.Name(inputs[i]), own, steps);
    steps = std::max(steps, own);
  }
  return steps;
}

[[noreturn]] void FailUnlowered() { Fail("LowerStaticRnns must replace this operator first"); }

struct RecurrentBase : Operator {
  using Operator::Operator;
  int block = RequiredAttr<int>("sub_block", "The block to run for each step.");
  Names before = Attr("ex_states", Names(), "The block's names for the states that a step finds.");
  Names after = Attr("states", Names(), "Its names for the states that a step leaves.");
  bool reverse = Attr("reverse", false, "Whether the last step runs first.");

  void Run(Context& /*ctx*/) const override { FailUnlowered(); }
};

struct Recurrent : RecurrentBase {
  using RecurrentBase::RecurrentBase;
  InputSlot inputs =
      Input("inputs", "[steps, ...]. The block declares one step under the same name.", kList);
  InputSlot initial = Input("initial_states", "One for each of `ex_states`.", kList | kOptional);
  InputSlot parameters =
      Input("parameters", "The other outer variables that the block reads.", kSummaryList);
  OutputSlot outputs = Output(
      "outputs", "Declared as [steps, ...]: the block's variables of the same names.", kList);
  OutputSlot scopes = Output("step_scopes", "What the gradient needs.", kSteps | kOptional);

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(std::ssize(before) == initial.size && std::ssize(after) == initial.size,
                  "there are {} initial_states, {} ex_states and {} states", initial.size,
                  before.size(), after.size());
    const int64_t steps = CountSteps(ctx, inputs);
    for (int i = 0; i < outputs.size; ++i) {
      const VarDesc* declared = ctx.Declaration(outputs[i]);
      LODFLOW_CHECK(declared != nullptr && declared->kind == VarDesc::Kind::kTensor &&
                        declared->dims.rank() > 0,
                    "output {} is not declared as a tensor", i);
      ctx.SetShape(outputs[i], declared->dtype, declared->dims.With(0, steps));
    }
    ctx.Output<StepScopes>(scopes);
  }
};

struct RecurrentGrad : RecurrentBase {
  using RecurrentBase::RecurrentBase;
  static constexpr std::string_view kAsForward = "As in the forward operator.";
  InputSlot scopes = Input("step_scopes", "From the forward operator.", kSteps);
  InputSlot inputs = Input("inputs", kAsForward, kSummaryList);
  InputSlot initial = Input("initial_states", kAsForward, kSummaryList);
  InputSlot parameters = Input("parameters", kAsForward, kSummaryList);
  InputSlot outputs = Input("outputs", kAsForward, kSummaryList);
  InputSlot doutputs = Input("outputs@GRAD", "The gradients of `outputs`.", kSummaryList);
  InputSlot dscopes = Input("step_scopes@GRAD", "Not read.", kSummaryList);
  OutputSlot dinputs = Output("inputs@GRAD", "The gradients of `inputs`.", kSummaryList);
  OutputSlot dinitial = Output("initial_states@GRAD", "Those of `initial_states`.", kSummaryList);
  OutputSlot dparameters = Output("parameters@GRAD", "Those of `parameters`.", kSummaryList);

  void InferShape(Context& ctx) const override { ctx.Input<StepScopes>(scopes); }
};

void RecurrentGradient(GradientMaker& /*g*/) { FailUnlowered(); }

LODFLOW_OPERATOR(
    recurrent, Recurrent, RecurrentGradient,
    "Runs a block for each index of axis 0 of its inputs, passing states from one step "
    "to the next, and stacks the results.");
LODFLOW_OPERATOR(recurrent_grad, RecurrentGrad, NotDifferentiable,
                 "The gradient of recurrent, as Fluid saves it.");

struct UnstackToArrays : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Tensors that agree on the size of axis 0.", kList);
  OutputSlot out = Output("Out", "An array for each, whose entry t is a view of X[t].", kList);

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(out.size == x.size, "X has {} variables, but Out has {}", x.size, out.size);
    const int64_t steps = CountSteps(ctx, x);
    for (int i = 0; i < x.size; ++i) {
      auto* array = ctx.Output<TensorArray>(out[i]);
      if (array == nullptr) continue;
      const auto& whole = ctx.Input<Tensor>(x[i]);
      const Dims& dims = whole.dims();
      const Dims entry = dims.rank() > 1 ? Dims(std::span(dims.begin() + 1, dims.end())) : Dims{1};
      array->prototype = LoDTensor(Tensor(whole.dtype(), entry));
      for (int64_t t = 0; !ctx.building() && t < steps; ++t) {
        array->Grow(t) = LoDTensor(whole.Slice(t, t + 1).Reshape(entry));
      }
    }
  }
};

void UnstackGradient(GradientMaker& g) {
  const Names gradients = g.InputGradient("X");
  for (size_t i = 0; i < gradients.size(); ++i) {
    g.Add({"unstack_to_arrays_grad",
           {{"X", {g.Input("X")[i]}}, {"Out@GRAD", {g.OutputGradient("Out")[i]}}},
           {{"X@GRAD", {gradients[i]}}}});
  }
}

struct UnstackToArraysGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "One of the forward inputs.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of its array.", kUnsetIsZero);
  OutputSlot dx = Output("X@GRAD", "The stacked entries, with zeros for unwritten ones.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, dx); }

  void Compute(Context& ctx) const {
    const auto& whole = ctx.Input<Tensor>(x);
    const auto* array = ctx.Has(dout) ? &ctx.Input<TensorArray>(dout) : nullptr;
    const int64_t bytes = whole.row_bytes();
    std::byte* to = ctx.WriteBytes(dx);
    PooledVector<CopyRange> copies;
    for (int64_t t = 0; t < whole.dims()[0]; ++t) {
      const LoDTensor* entry = array != nullptr && array->Has(t) ? &array->entries[t] : nullptr;
      LODFLOW_CHECK(
          entry == nullptr || (entry->dtype() == whole.dtype() && entry->bytes() == bytes),
          "entry {} is {}, which is not one step of X", t, Describe(*entry));
      copies.push_back({to + t * bytes, entry != nullptr ? entry->raw_data() : nullptr, bytes});
    }
    ctx.device().CopyRanges(copies);
  }
};

LODFLOW_OPERATOR(unstack_to_arrays, UnstackToArrays, UnstackGradient,
                 "Cuts tensors into steps along axis 0.");
LODFLOW_OPERATOR(unstack_to_arrays_grad, UnstackToArraysGrad, NotDifferentiable,
                 "The gradient of unstack_to_arrays, for one of its inputs.");

}  // namespace
}  // namespace lodflow
