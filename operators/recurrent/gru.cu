// gru, and gru_unit, which is a gru over sequences of one row.
#include "operators/recurrent/gru_cell.h"
#include "operators/recurrent/layer.h"
#include "operators/recurrent/saved_values.h"

namespace lodflow::recurrent {
namespace {

template <bool kUnit>
struct GruLayer : Layer {
  static constexpr const char* kFirst = kUnit ? "HiddenPrev" : "H0";
  static constexpr const char* kGates = kUnit ? "Gate" : "BatchGate";
  static constexpr const char* kReset = kUnit ? "ResetHiddenPrev" : "BatchResetHiddenPrev";

  GruLayer(Operator& op, std::string_view suffix, unsigned flags)
      : Layer(op, suffix), flags(flags) {}
  unsigned flags;  // Of the inputs whose values the gradient does not need.
  InputSlot input = Input("Input", "[T, 3D]: update, reset and candidate.", flags);
  InputSlot h0 = Input(kFirst, kUnit ? "[T, D]." : "The first state of each sequence; else zeros.",
                       kUnit ? 0 : flags | kOptional);
  InputSlot weight = Input(
      "Weight", "[D, 3D], whose memory holds a [D, 2D] matrix for the gates, then a [D, D] one.");
  InputSlot bias = Input("Bias", "[1, 3D].", flags | kOptional);
  bool reverse = !kUnit && Attr("is_reverse", false, "Whether sequences run from their last row.");
  GruOptions options = {
      Choose("gate_activation", Activation::kSigmoid, "For the two gates."),
      Choose("activation", Activation::kTanh, "For the candidate."),
      Attr("origin_mode", false, "If true, h = u h + (1 - u) c; else h = (1 - u) h + u c.")};

  bool private_gates =
      !kUnit && Attr("private_gates", false,
                     "Whether only the gradient reads BatchGate, which may then have 16 bits.");

  Activation Choose(const std::string& name, Activation fallback, std::string_view doc) {
    if (!kUnit) return ActivationAttr(name, fallback, doc);
    const int code = Attr(name, static_cast<int>(fallback),
                          Format("{} 0 to 3 are {}.", doc, Join(kActivations)));
    LODFLOW_CHECK(code >= 0 && code < std::ssize(kActivations),
                  "attribute {} is {}; it must be from 0 to 3", name, code);
    return static_cast<Activation>(code);
  }

  struct Sizes {
    int64_t rows, d;
  };
  Sizes SizesOf(Context& ctx) const { return {ctx.DimsOf(input)[0], ctx.DimsOf(weight)[0]}; }

  SavedValues LayoutOf(Context& ctx, const Tensor* gates) const {
    return SavedValues{3, 0, SizesOf(ctx).d}.AsIn(ctx, weight, private_gates ? gates : nullptr);
  }

  Sizes CheckInputs(Context& ctx) const {
    const DataType type = ctx.TypeOf(input);
    const auto [rows, d] = SizesOf(ctx);
    const int64_t sequences = kUnit ? rows : ctx.AtRunTime(std::ssize(ctx.LoDOf(input).last()) - 1);
    if (kUnit) ctx.ExpectAligned(h0, input);
    ctx.ExpectShape(weight, type, {d, Times(3, d)});
    LODFLOW_CHECK(d != 0, "{} is empty", ctx.Name(weight));
    ctx.ExpectShape(input, type, {rows, Times(3, d)});
    ExpectIfAny(ctx, bias, type, {1, Times(3, d)});
    ExpectIfAny(ctx, h0, type, {sequences, d});
    return {rows, d};
  }

  LoD SequencesOf(Context& ctx) const {
    if (!kUnit) return ctx.LoDOf(input);
    LoDBuilder rows(1);
    for (int64_t row = 0; row < ctx.DimsOf(input)[0]; ++row) rows.AddLength(0, 1);
    return rows.Build();
  }
};

template <bool kUnit>
struct Gru : GruLayer<kUnit> {
  using Base = GruLayer<kUnit>;
  using Base::input, Base::Output;
  Gru(Operator& op, std::string_view suffix) : Base(op, suffix, 0) {}
  OutputSlot hidden =
      Output("Hidden", kUnit ? "The new state." : "Each step's state, with Input's LoD.");
  OutputSlot gates = Output(Base::kGates, "The two gates and the candidate.");
  OutputSlot reset = Output(Base::kReset, "The reset gate times the old state.");
  OutputSlot old = kUnit ? OutputSlot() : Output("BatchHidden", "The old state.");
  Compiled<GruCell> compiled{GruCell{this->options}};

  Independence Independent(Context& /*ctx*/) const {
    return kUnit ? RowWise({input, this->h0}) : SequenceWise({input, this->h0});
  }

  void Decompose(Context& ctx, Decomposer& d) const {
    if (!kUnit) return;
    const int64_t n = std::max(ctx.DimsOf(this->h0)[1], this->SizesOf(ctx).d);
    if (n == kUnknown) return;
    const auto split = [&](const std::string& whole, int axis, int64_t first) {
      return d.Add("split", {{"X", {whole}}}, {{"axis", axis}, {"sections", std::vector{first, n}}},
                   2);
    };
    const auto reshaped = [&](const std::string& matrix, int64_t rows, int64_t columns) {
      return d.Apply("reshape", {matrix}, {{"shape", std::vector{rows, columns}}});
    };
    // activation(term + state · matrix)
    const auto dense = [&](Activation activation, const std::string& term, const std::string& state,
                           const std::string& matrix) {
      std::string sum = d.Apply("elementwise_add", {term, d.Apply("mul", {state, matrix})});
      if (activation == Activation::kIdentity) return sum;
      return d.Apply(Base::kActivations[static_cast<int>(activation)], {sum});
    };
    const std::string h = d.Input(this->h0);
    const Names weights = split(reshaped(d.Input(this->weight), 3 * n, n), 0, 2 * n);
    std::string x = d.Input(input);
    if (ctx.Has(this->bias)) x = d.Apply("elementwise_add", {x, d.Input(this->bias)});
    const Names terms = split(x, 1, 2 * n);
    const std::string both = dense(this->options.gate, terms[0], h, reshaped(weights[0], n, 2 * n));
    const Names update_and_reset = split(both, 1, n);
    const std::string reset_h = d.Apply("elementwise_mul", {update_and_reset[1], h});
    const std::string c = dense(this->options.candidate, terms[1], reset_h, weights[1]);
    // The update gate interpolates between the old state and the candidate.
    const auto& [from, to] = this->options.origin_mode ? std::tie(c, h) : std::tie(h, c);
    const std::string change =
        d.Apply("elementwise_mul", {update_and_reset[0], d.Apply("elementwise_sub", {to, from})});
    d.SetOutput(hidden, d.Apply("elementwise_add", {from, change}));
    d.SetOutput(gates, d.Add("concat", {{"X", {both, c}}}, {{"axis", 1}})[0]);
    d.SetOutput(reset, reset_h);
  }

  void InferShape(Context& ctx) const {
    const auto [rows, d] = this->CheckInputs(ctx);
    for (const OutputSlot slot : {hidden, reset, old})
      ctx.SetShape(slot, ctx.TypeOf(input), {rows, d});
    SavedValues layout = this->LayoutOf(ctx, nullptr);
    if (this->private_gates)
      layout = layout.Chosen(ctx, this->weight, [&] { return ctx.LoDOf(input); });
    ctx.SetShape(gates, ctx.TypeOf(input), {rows, layout.Width()});
    if (!kUnit) ctx.ShareLoD(input, hidden);
  }

  template <class T>
  Job Start(Context& ctx) const {
    const int64_t d = this->SizesOf(ctx).d;
    const auto& weight = ctx.Input<Tensor>(this->weight);
    const Blocks<T> inputs = {ctx.Read<T>(input), d, 3 * d};
    const Blocks<T> biases = {ctx.ReadIfAny<T>(this->bias), d};
    const SavedValues layout = this->LayoutOf(ctx, ctx.Output<Tensor>(gates));
    const Blocks<T> kept = {ctx.Write<T>(gates), d, layout.Width()};
    Job job = compiled.NewJob(kTypeOf<T>, this->SequencesOf(ctx), this->reverse);
    job.first_operand = job.FirstState(GruCell::kH) = Whole(ctx.ReadIfAny<T>(this->h0), d);

    BindMatrix(job, 0, d, weight, 0, 2 * d, false);
    inputs.Bind(job.Loads(0), 2);
    biases.Bind(job.Constants(0), 2);
    layout.Bind(job, kept, job.Stores(0), 2);
    job.Stores(0)[2] = Whole(ctx.Write<T>(reset), d);
    job.Stores(0)[3] = Whole(ctx.Write<T>(old), d);

    BindMatrix(job, 1, d, weight, 2 * d * d, d, false);
    job.Loads(1)[0] = inputs[2];
    job.Constants(1)[0] = biases[2];
    layout.BindChunk(job, kept, 2, job.Stores(1)[0]);
    job.Stores(1)[1] = Whole(ctx.Write<T>(hidden), d);
    return job;
  }
};

template <bool kUnit>
struct GruGrad : GruLayer<kUnit> {
  using Base = GruLayer<kUnit>;
  using Base::input, Base::Input, Base::GradientIn, Base::GradientOut, Base::ShapeGradient;
  GruGrad(Operator& op, std::string_view suffix) : Base(op, suffix, kShapeOnly) {}
  InputSlot gates = Input(Base::kGates, "From the forward operator.");
  InputSlot reset = Input(Base::kReset, "From the forward operator.");
  InputSlot old = kUnit ? this->h0 : Input("BatchHidden", "From the forward operator.");
  InputSlot dhidden = GradientIn("Hidden");
  InputSlot dgates = GradientIn(Base::kGates);
  InputSlot dreset = GradientIn(Base::kReset);
  OutputSlot dinput = GradientOut("Input");
  OutputSlot dh0 = GradientOut(Base::kFirst);
  OutputSlot dweight = GradientOut("Weight");
  OutputSlot dbias = GradientOut("Bias");
  Compiled<GruGradientCell> compiled{GruGradientCell{this->options}};

  void InferShape(Context& ctx) const {
    const auto [rows, d] = this->CheckInputs(ctx);
    const DataType type = ctx.TypeOf(input);
    ctx.ExpectShape(gates, type, {rows, this->LayoutOf(ctx, &ctx.Input<Tensor>(gates)).Width()});
    Base::ExpectIfAny(ctx, dgates, type, {rows, Times(3, d)});
    for (const InputSlot slot : {reset, old, dhidden, dreset})
      Base::ExpectIfAny(ctx, slot, type, {rows, d});
    ShapeGradient(ctx, input, dinput);
    ShapeGradient(ctx, this->h0, dh0);
    ShapeGradient(ctx, this->weight, dweight);
    ShapeGradient(ctx, this->bias, dbias);
  }

  template <class T>
  Job Start(Context& ctx) const {
    const auto [rows, d] = this->SizesOf(ctx);
    const auto& weight = ctx.Input<Tensor>(this->weight);
    const SavedValues layout = this->LayoutOf(ctx, &ctx.Input<Tensor>(gates));
    const Blocks<T> kept = {ctx.Read<T>(gates), d, layout.Width()};
    const Blocks<T> dkept = {ctx.ReadIfAny<T>(dgates), d, 3 * d};
    const Blocks<T> dinputs = {ctx.WriteOrScratch<T>(dinput, rows * 3 * d), d, 3 * d};
    const Columns before = Whole(ctx.Read<T>(old), d);
    Job job = compiled.NewJob(kTypeOf<T>, this->SequencesOf(ctx), !this->reverse);

    BindMatrix(job, 0, d, weight, 0, 2 * d, true);
    layout.BindChunk(job, kept, 0, job.Loads(0)[0]);
    layout.BindChunk(job, kept, 2, job.Loads(0)[1]);
    std::ranges::copy(std::array{before, dkept[0], dkept[2], Whole(ctx.ReadIfAny<T>(dhidden), d)},
                      job.Loads(0) + 2);
    job.Stores(0)[0] = dinputs[0];
    job.Stores(0)[1] = dinputs[2];

    BindMatrix(job, 1, d, weight, 2 * d * d, d, true);
    layout.BindChunk(job, kept, 1, job.Loads(1)[0]);
    std::ranges::copy(std::array{before, dkept[1], Whole(ctx.ReadIfAny<T>(dreset), d)},
                      job.Loads(1) + 1);
    job.Stores(1)[0] = dinputs[1];

    job.LastState(GruGradientCell::kDh) = Whole(ctx.WriteZeros<T>(dh0), d);
    if (ctx.Wants(dh0)) job.last_operand = Base::template LastOperands<T>(ctx, job);
    return job;
  }

  template <class T>
  void Finish(Context& ctx, const Job& job) const {
    const auto [rows, d] = this->SizesOf(ctx);
    const Blocks<T> dinputs = {static_cast<T*>(job.Stored(0, 0).data), d, 3 * d};
    if (T* weights = ctx.Write<T>(dweight)) {
      WeightGradient(ctx, job.type, rows, Whole(ctx.Read<T>(old), d), dinputs.From(0, 2 * d)[0],
                     weights);
      WeightGradient(ctx, job.type, rows, Whole(ctx.Read<T>(reset), d), dinputs[2],
                     weights + 2 * d * d);
    }
    if (ctx.Wants(dbias)) {
      ctx.device().SumAxis(job.type, dinputs.data, {1, rows, 3 * d}, 1, ctx.Write<T>(dbias));
    }
    if (ctx.Wants(dh0)) AddInitialStateGradient(ctx, job, ctx.Write<T>(dh0));
  }
};

LODFLOW_LAYER(
    gru, Gru<false>, GruGrad<false>,
    "A GRU over each sequence. Input is already projected: a mul applies its weights. The "
    "reset gate comes before the candidate's product.");
LODFLOW_PAIR(gru, Gru<false>);
LODFLOW_PAIR(gru_grad, GruGrad<false>);
LODFLOW_LAYER(gru_unit, Gru<true>, GruGrad<true>, "One step of gru, for each row.");

}  // namespace
}  // namespace lodflow::recurrent
