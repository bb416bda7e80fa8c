// lstm, and lstmp, whose output is projected from D to P columns before it is fed back.
#include "operators/recurrent/layer.h"
#include "operators/recurrent/lstm_cell.h"
#include "operators/recurrent/saved_values.h"

namespace lodflow::recurrent {
namespace {

struct Sizes {
  int64_t rows, d, p;
  // BatchGate has what the cell stores first: six chunks of D, and with a projection two of P.
  SavedValues saved;
};

template <bool kProjects>
struct LstmLayer : Layer {
  LstmLayer(Operator& op, std::string_view suffix, unsigned flags)
      : Layer(op, suffix), flags(flags) {}
  unsigned flags;  // Of the inputs whose values the gradient does not need.
  // Fluid gives lstmp_grad no Input, so it takes the rows and the LoD from the result.
  bool has_input = !kProjects || flags != kShapeOnly;
  InputSlot input = has_input
                        ? Input("Input", "[T, 4D]: candidate, input, forget and output.", flags)
                        : Input(kResult, "From the forward operator.", flags);
  InputSlot weight = Input("Weight", kProjects ? "[P, 4D]." : "[D, 4D].");
  InputSlot proj_weight = kProjects ? Input("ProjWeight", "[D, P].") : InputSlot();
  InputSlot bias =
      Input("Bias", "[1, 4D], or [1, 7D] with the input, forget and output peepholes.");
  InputSlot h0 = Input("H0", "The first output of each sequence; else zeros.", flags | kOptional);
  InputSlot c0 = Input("C0", "Its first cell state; else zeros.", flags | kOptional);
  bool reverse = Attr("is_reverse", false, "Whether sequences run from their last row.");
  Activation squash =
      ActivationAttr("cell_activation", Activation::kTanh, "From the cell state to the output.");
  LstmOptions options = {
      ActivationAttr("gate_activation", Activation::kSigmoid, "For the three gates."),
      ActivationAttr("candidate_activation", Activation::kTanh, "For the candidate."),
      squash,
      kProjects&& ActivatesProjection() ? squash : Activation::kIdentity,
      Attr("use_peepholes", true, "Whether the gates see the cell state."),
      kProjects ? Attr("cell_clip", 0.0, "If above 0, the largest size of the cell state.") : 0,
      kProjects ? Attr("proj_clip", 0.0, "The same for the projection.") : 0};

  static constexpr const char* kResult = kProjects ? "Projection" : "Hidden";

  // Saved models were trained with this quirk.
  bool ActivatesProjection() {
    return ActivationAttr("proj_activation", Activation::kTanh,
                          "As in Fluid, any but identity applies cell_activation instead.") !=
           Activation::kIdentity;
  }

  Sizes SizesOf(Context& ctx, const Tensor* saved = nullptr) const {
    const int64_t d = ctx.DimsOf(weight)[1] < 0 ? kUnknown : ctx.DimsOf(weight)[1] / 4;
    const int64_t p = ctx.DimsOf(weight)[0];
    const SavedValues wide = {5, 1, d, kProjects ? Times(2, p) : 0};
    return {ctx.DimsOf(input)[0], d, p, wide.AsIn(ctx, weight, saved)};
  }

  Sizes CheckInputs(Context& ctx) const {
    const DataType type = ctx.TypeOf(input);
    const int64_t sequences = ctx.AtRunTime(std::ssize(ctx.LoDOf(input).last()) - 1);
    ctx.ExpectShape(weight, type, {kUnknown, kUnknown});
    const Sizes sizes = SizesOf(ctx);
    const auto [rows, d, p, layout] = sizes;
    ctx.ExpectShape(weight, type, {p, Times(4, kProjects ? d : p)});
    LODFLOW_CHECK(d != 0 && p != 0, "{} is empty", ctx.Name(weight));
    ctx.ExpectShape(input, type, {rows, has_input ? Times(4, d) : p});
    if (kProjects) ctx.ExpectShape(proj_weight, type, {d, p});
    const Dims biases = {1, Times(options.peepholes ? 7 : 4, d)};
    Within(options.peepholes ? "with use_peepholes" : "without use_peepholes",
           [&] { ctx.ExpectShape(bias, type, biases); });
    ExpectIfAny(ctx, h0, type, {sequences, p});
    ExpectIfAny(ctx, c0, type, {sequences, d});
    return sizes;
  }
};

template <bool kProjects>
struct Lstm : LstmLayer<kProjects> {
  using Base = LstmLayer<kProjects>;
  using Cell = LstmCell<kProjects>;
  using Base::input, Base::Output;
  Lstm(Operator& op, std::string_view suffix) : Base(op, suffix, 0) {}
  OutputSlot result = Output(Base::kResult, "The output of each step, with Input's LoD.");
  OutputSlot cell = Output("Cell", "The cell state of each step, with Input's LoD.");
  OutputSlot saved = Output("BatchGate", "For the gradient.");
  OutputSlot unused = Output("BatchCellPreAct", "Empty.");
  OutputSlot unused_too = kProjects ? Output("BatchHidden", "Empty.") : OutputSlot();
  Compiled<Cell> compiled{Cell{this->options}};

  Independence Independent(Context& /*ctx*/) const {
    return SequenceWise({input, this->h0, this->c0});
  }

  void InferShape(Context& ctx) const {
    const Sizes sizes = this->CheckInputs(ctx);
    const DataType type = ctx.TypeOf(input);
    ctx.SetShape(result, type, {sizes.rows, sizes.p});
    ctx.SetShape(cell, type, {sizes.rows, sizes.d});
    ctx.ShareLoD(input, result);
    ctx.ShareLoD(input, cell);
    const SavedValues layout =
        sizes.saved.Chosen(ctx, this->weight, [&] { return ctx.LoDOf(input); });
    ctx.SetShape(saved, type, {sizes.rows, ctx.AtRunTime(layout.Width())});
    ctx.SetShape(unused, type, {0});
    ctx.SetShape(unused_too, type, {0});
  }

  template <class T>
  Job Start(Context& ctx) const {
    const auto [rows, d, p, layout] = Sizes(this->SizesOf(ctx, ctx.Output<Tensor>(saved)));
    ctx.WriteBytes(unused);
    ctx.WriteBytes(unused_too);
    Job job = compiled.NewJob(kTypeOf<T>, ctx.LoDOf(input), this->reverse);
    job.first_operand = job.FirstState(Cell::kOutput) = Whole(ctx.ReadIfAny<T>(this->h0), p);
    job.FirstState(Cell::kC) = Whole(ctx.ReadIfAny<T>(this->c0), d);

    const Blocks<T> kept = {ctx.Write<T>(saved), d, layout.Width()};
    BindMatrix(job, 0, d, ctx.Input<Tensor>(this->weight), 0, 4 * d, false);
    Blocks<T>{ctx.Read<T>(input), d, 4 * d}.Bind(job.Loads(0), 4);
    Blocks<T>{ctx.Read<T>(this->bias), d}.Bind(job.Constants(0), this->options.peepholes ? 7 : 4);
    layout.Bind(job, kept, job.Stores(0), 6);
    job.Stores(0)[6] = Whole(ctx.Write<T>(cell), d);
    if (kProjects) {
      BindMatrix(job, 1, p, ctx.Input<Tensor>(this->proj_weight), 0, p, false);
      kept.From(6, p).Bind(job.Stores(1), 2);
    }
    job.Stores(Cell::kStages - 1)[kProjects ? 2 : 7] = Whole(ctx.Write<T>(result), p);
    return job;
  }
};

template <bool kProjects>
struct LstmGrad : LstmLayer<kProjects> {
  using Base = LstmLayer<kProjects>;
  using Cell = LstmGradientCell<kProjects>;
  static constexpr int kGates = Cell::kStages - 1;
  using Base::input, Base::GradientIn, Base::GradientOut, Base::ShapeGradient;
  LstmGrad(Operator& op, std::string_view suffix) : Base(op, suffix, kShapeOnly) {}
  InputSlot saved = this->Input("BatchGate", "From the forward operator.");
  InputSlot dresult = GradientIn(Base::kResult);
  InputSlot dcell = GradientIn("Cell");
  OutputSlot dinput = GradientOut("Input");
  OutputSlot dweight = GradientOut("Weight");
  OutputSlot dproj_weight = kProjects ? GradientOut("ProjWeight") : OutputSlot();
  OutputSlot dbias = GradientOut("Bias");
  OutputSlot dh0 = GradientOut("H0");
  OutputSlot dc0 = GradientOut("C0");
  Compiled<Cell> compiled{Cell{this->options}};

  Sizes SavedSizes(Context& ctx) const { return this->SizesOf(ctx, &ctx.Input<Tensor>(saved)); }

  void InferShape(Context& ctx) const {
    const Sizes sizes = this->CheckInputs(ctx);
    const DataType type = ctx.TypeOf(input);
    ctx.ExpectShape(saved, type, {sizes.rows, SavedSizes(ctx).saved.Width()});
    Base::ExpectIfAny(ctx, dresult, type, {sizes.rows, sizes.p});
    Base::ExpectIfAny(ctx, dcell, type, {sizes.rows, sizes.d});
    ctx.SetShape(dinput, type, {sizes.rows, Times(4, sizes.d)});
    ctx.ShareLoD(input, dinput);
    ShapeGradient(ctx, this->weight, dweight);
    ShapeGradient(ctx, this->proj_weight, dproj_weight);
    ShapeGradient(ctx, this->bias, dbias);
    ShapeGradient(ctx, this->h0, dh0);
    ShapeGradient(ctx, this->c0, dc0);
  }

  template <class T>
  Job Start(Context& ctx) const {
    const auto [rows, d, p, layout] = SavedSizes(ctx);
    const Blocks<T> kept = {ctx.Read<T>(saved), d, layout.Width()};
    const auto& weight = ctx.Input<Tensor>(this->weight);
    Job job = compiled.NewJob(kTypeOf<T>, ctx.LoDOf(input), !this->reverse);
    BindMatrix(job, 0, p, weight, 0, 4 * d, true);
    if (kProjects) {
      BindMatrix(job, 1, d, ctx.Input<Tensor>(this->proj_weight), 0, p, true);
      job.Loads(0)[0] = kept.From(6, p)[1];
      job.Stores(0)[0] = Whole(ctx.Wants(dproj_weight) ? ctx.Scratch<T>(rows * p) : nullptr, p);
    }
    job.Loads(0)[kProjects ? 1 : 6] = Whole(ctx.ReadIfAny<T>(dresult), p);

    layout.Bind(job, kept, job.Loads(kGates), 5);
    job.Loads(kGates)[5] = Whole(ctx.ReadIfAny<T>(dcell), d);
    Blocks<T>{ctx.WriteOrScratch<T>(dinput, rows * 4 * d), d, 4 * d}.Bind(job.Stores(kGates), 4);
    if (this->options.peepholes) {
      Blocks<T>{ctx.Read<T>(this->bias), d}.From(4, d).Bind(job.Constants(kGates), 3);
      T* terms = ctx.Wants(dbias) ? ctx.Scratch<T>(rows * 3 * d) : nullptr;
      Blocks<T>{terms, d, 3 * d}.Bind(job.Stores(kGates) + 4, 3);
    }
    job.LastState(Cell::kDc) = Whole(ctx.WriteZeros<T>(dc0), d);
    if (ctx.Wants(dh0)) job.last_operand = Base::template LastOperands<T>(ctx, job);
    return job;
  }

  template <class T>
  void Finish(Context& ctx, const Job& job) const {
    const auto [rows, d, p, layout] = SavedSizes(ctx);
    const Blocks<T> kept = {ctx.Read<T>(saved), d, layout.Width()};
    const Columns gates = Whole(static_cast<T*>(job.Stored(kGates, 0).data), 4 * d);
    if (ctx.Wants(dweight)) {
      const Columns fed_back = kProjects ? kept.From(6, p)[0] : layout.Operand(kept);
      WeightGradient(ctx, job.type, rows, fed_back, gates, ctx.Write<T>(dweight));
    }
    if (ctx.Wants(dproj_weight)) {
      WeightGradient(ctx, job.type, rows, kept[5], job.Stored(0, 0), ctx.Write<T>(dproj_weight));
    }
    if (T* biases = ctx.Write<T>(dbias)) {
      ctx.device().SumAxis(job.type, gates.data, {1, rows, 4 * d}, 1, biases);
      if (this->options.peepholes) {
        ctx.device().SumAxis(job.type, job.Stored(kGates, 4).data, {1, rows, 3 * d}, 1,
                             biases + 4 * d);
      }
    }
    if (ctx.Wants(dh0)) AddInitialStateGradient(ctx, job, ctx.WriteZeros<T>(dh0));
  }
};

LODFLOW_LAYER(lstm, Lstm<false>, LstmGrad<false>,
              "An LSTM over each sequence. Input is already projected: a mul applies its weights.");
LODFLOW_PAIR(lstm, Lstm<false>);
LODFLOW_PAIR(lstm_grad, LstmGrad<false>);
LODFLOW_LAYER(
    lstmp, Lstm<true>, LstmGrad<true>,
    "An lstm whose output is h · ProjWeight after an activation, which it also feeds back.");

}  // namespace
}  // namespace lodflow::recurrent
