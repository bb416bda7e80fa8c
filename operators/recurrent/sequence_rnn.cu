// One layer of PyTorch's LSTM, GRU or RNN, with its weights as PyTorch lays them out. The input's
// GEMM is part of it, so that the cell can save its gates in the place of that GEMM's result.
#include "framework/equal_lengths.h"
#include "framework/registry.h"
#include "operators/recurrent/layer.h"
#include "operators/recurrent/ordered_states.h"
#include "operators/recurrent/rnn_mode.h"
#include "operators/recurrent/saved_values.h"
#include "operators/sequence/layout.h"

namespace lodflow::recurrent {
namespace {

constexpr int kMaxDirections = 2;
using Jobs = std::array<Job, kMaxDirections>;

template <bool kGradient>
struct SequenceRnnBase : Operator {
  static constexpr unsigned kForwardOnly = kOptional | (kGradient ? kShapeOnly : 0U);

  using Operator::Operator;
  InputSlot input = Input("Input", "N sequences: [T, width], unless it is time_major.");
  InputSlot input_weight =
      Input("InputWeight", "[gates × D, width], for each of one or two directions.", kList);
  InputSlot weight = Input("Weight", "[gates × D, D], for each direction.", kList);
  InputSlot input_bias =
      Input("InputBias", "[gates × D], for each direction.", kList | kForwardOnly);
  InputSlot bias =
      Input("Bias", "The same, to be added to the state's GEMM.", kList | kForwardOnly);
  std::array<InputSlot, 2> first = {
      Input("H0", "The first h: [directions, N, D]; else zeros.", kForwardOnly),
      Input("C0", "An LSTM's first c, in the same form.", kForwardOnly)};
  InputSlot order =
      Input("Order", "N int64: each sequence's row in the states; else its own number.", kOptional);
  std::conditional_t<kGradient, RnnGradientMode, RnnMode> mode{*this};
  bool reverse = Attr("is_reverse", false,
                      "Whether the first direction runs from the last row. A second is the other.");
  bool time_major = Attr(
      "time_major", false,
      "Whether Input is [L, N, width], or has a LoD of L steps. A step then has a row for each "
      "sequence that still runs, with the longest first, as in PyTorch's PackedSequence.");
  bool trusts_order =
      Attr("trusts_order", false,
           "Whether a bad Order gives NaN on a GPU, and no error, which saves a wait.");
  int directions = weight.size;

  struct Sizes {
    int64_t rows, sequences, width, d;
    int64_t sums;       // The columns of all gates.
    SavedValues saved;  // Those of one direction.
  };

  bool IsDense(Context& ctx) const { return time_major && ctx.DimsOf(input).rank() == 3; }

  int64_t CountSequences(Context& ctx) const {
    if (IsDense(ctx)) return ctx.DimsOf(input)[1];
    const Sequences elements = SequencesOf(ctx.LoDOf(input));
    return ctx.AtRunTime(time_major && elements.count > 0 ? elements.Length(0) : elements.count);
  }

  Sizes SizesOf(Context& ctx, const Tensor* saved = nullptr) const {
    const Dims& dims = ctx.DimsOf(input);
    const int64_t d = ctx.DimsOf(weight[0]).back();
    return {dims.Product(0, dims.rank() - 1),
            CountSequences(ctx),
            dims.back(),
            d,
            Times(mode.gates(), d),
            SavedValues{RnnSavedChunks(mode.gates()) - 1, 1, d}.AsIn(ctx, weight[0], saved,
                                                                     directions)};
  }

  Sizes CheckInputs(Context& ctx) const {
    LODFLOW_CHECK(directions >= 1 && directions <= kMaxDirections,
                  "Weight has {} tensors, but there are one or two directions", directions);
    LODFLOW_CHECK(input_weight.size == directions && input_bias.size % directions == 0 &&
                      bias.size % directions == 0 &&
                      std::max(input_bias.size, bias.size) <= directions,
                  "each list must have a tensor for each of the {} directions", directions);
    LODFLOW_CHECK(mode.states() > 1 || !ctx.Has(first[kRnnC]), "only an LSTM takes C0");
    const DataType type = ctx.TypeOf(input);
    ctx.ExpectShape(input, type,
                    IsDense(ctx) ? Dims{kUnknown, kUnknown, kUnknown} : Dims{kUnknown, kUnknown});
    const Sizes n = SizesOf(ctx);
    LODFLOW_CHECK(n.d != 0 && n.width != 0, "a cell needs inputs and units");
    for (int way = 0; way < directions; ++way) {
      ctx.ExpectShape(weight[way], type, Dims{n.sums, n.d});
      ctx.ExpectShape(input_weight[way], type, Dims{n.sums, n.width});
      for (const InputSlot list : {input_bias, bias}) {
        if (list.size > 0) ctx.ExpectShape(list[way], type, Dims{n.sums});
      }
    }
    for (const InputSlot state : first) {
      if (ctx.Has(state)) ctx.ExpectShape(state, type, StateDims(n));
    }
    if (ctx.Has(order)) ctx.ExpectShape(order, DataType::kInt64, Dims{n.sequences});
    return n;
  }

  Dims StateDims(const Sizes& n) const { return {directions, n.sequences, n.d}; }
  Dims OutDims(Context& ctx, const Sizes& n) const {
    return ctx.DimsOf(input).With(IsDense(ctx) ? 2 : 1, Times(directions, n.d));
  }

  LoD SequencesIn(Context& ctx) const {
    if (!time_major) return ctx.LoDOf(input);
    if (IsDense(ctx)) return EqualLengths(ctx.DimsOf(input)[1], ctx.DimsOf(input)[0]);
    LoDBuilder lod(1);
    const Sequences steps = SequencesOf(ctx.LoDOf(input));
    for (int64_t t = steps.count - 1, ended = 0; t >= 0; --t) {
      LODFLOW_CHECK(steps.Length(t) >= ended, "a step of {} has more rows than the one before: {}",
                    ctx.Name(input), ctx.LoDOf(input));
      for (; ended < steps.Length(t); ++ended) lod.AddLength(0, t + 1);
    }
    return lod.Build();
  }

  template <class T>
  OrderedStates<T> StatesOf(Context& ctx, const Sizes& n, std::span<const InputSlot> from,
                            std::span<const OutputSlot> to) const {
    return OrderedStates<T>(ctx, StateDims(n), order, trusts_order, from.first(mode.states()), to);
  }

  template <class T>
  Jobs NewJobs(Context& ctx, const Sizes& n, const OrderedStates<T>& states) const {
    const LoD lod = SequencesIn(ctx);
    if (std::ranges::adjacent_find(lod.last()) != lod.last().end()) states.CopyFirstToLast();
    Jobs jobs;
    for (int way = 0; way < directions; ++way) {
      jobs[way] = mode.NewJob(kTypeOf<T>, lod, (reverse != (way == 1)) != kGradient);
      jobs[way].time_major = time_major;
      if (IsDense(ctx)) {
        jobs[way].row_stride = static_cast<int>(n.sequences);
      } else if (time_major) {
        const int64_t* offsets = SequencesOn(ctx.device(), ctx.LoDOf(input)).offsets;
        jobs[way].step_rows = reinterpret_cast<const long long*>(offsets);
      }
      BindMatrix(jobs[way], 0, n.d, ctx.Input<Tensor>(weight[way]), 0, n.d, !kGradient);
      for (int k = 0; k < mode.states(); ++k) {
        jobs[way].FirstState(k) = Whole(states.First(k, way), n.d);
        jobs[way].LastState(k) = Whole(states.Last(k, way), n.d);
      }
    }
    return jobs;
  }
};

struct SequenceRnn : SequenceRnnBase<false> {
  explicit SequenceRnn(const OpDesc* desc) : SequenceRnnBase<false>(desc), narrowing(desc) {}
  Narrowing narrowing;
  OutputSlot out =
      Output("Out", "Each step's h, in the form of Input: directions × D columns.", kOptional);
  std::array<OutputSlot, 2> last = {
      Output("LastH", "H0 after the last step of each sequence.", kOptional),
      Output("LastC", "The same for an LSTM's C0; else empty.", kOptional)};
  OutputSlot saved = Output("Saved", "For the gradient.", kOptional);

  // The states have their sequences on axis 1.
  Independence Independent(Context& ctx) const override {
    const bool has_states = ctx.Has(first[kRnnH]) || ctx.Has(first[kRnnC]) || ctx.Has(order) ||
                            ctx.Wants(last[kRnnH]) || ctx.Wants(last[kRnnC]);
    return SequenceWise({input}).If(!time_major && !has_states);
  }

  void InferShape(Context& ctx) const override {
    const Sizes n = CheckInputs(ctx);
    const DataType type = ctx.TypeOf(input);
    ctx.ShareShape(input, out, OutDims(ctx, n));
    ctx.SetShape(last[kRnnH], type, StateDims(n));
    ctx.SetShape(last[kRnnC], type, mode.states() > 1 ? StateDims(n) : Dims{0});
    if (!ctx.Wants(saved)) return;
    const SavedValues layout = n.saved.Chosen(ctx, weight[0], [&] { return SequencesIn(ctx); });
    ctx.SetShape(saved, type, Dims{n.rows, ctx.AtRunTime(directions * layout.Width())});
  }

  // On the CPU, a dense batch with no gradient goes a few steps at a time, so that the input's GEMM
  // is still in the cache when the cell reads it.
  int64_t RowsAtOnce(Context& ctx, const Sizes& n) const {
    if (kOnGpu || !IsDense(ctx) || ctx.Wants(saved) || n.rows == 0) return n.rows;
    const int64_t enough = 128 * std::max(2, ctx.device().threads);
    return std::min(n.rows, (enough + n.sequences - 1) / n.sequences * n.sequences);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Sizes n = SizesOf(ctx, ctx.Output<Tensor>(saved));
    const int64_t most = RowsAtOnce(ctx, n);
    const bool in_place = ctx.Wants(saved) && !n.saved.narrow;
    const int64_t own = in_place ? n.saved.Width() : n.sums;
    const Blocks<T> work = {
        in_place ? ctx.Write<T>(saved) : ctx.Scratch<T>(most * directions * own), own,
        directions * own};
    ctx.WriteBytes(last[kRnnC]);
    const OrderedStates<T> states = StatesOf<T>(ctx, n, first, last);
    const Jobs whole = NewJobs(ctx, n, states);
    if (most == n.rows) {
      RunRows(ctx, n, whole, {0, n.rows}, work);
      return states.Finish();
    }
    T* between = ctx.Scratch<T>(2 * StateDims(n).Product());
    for (int64_t done = 0; done < n.rows; done += most) {
      const int64_t end = std::min(done + most, n.rows);
      Jobs jobs = whole;
      for (int way = 0; way < directions; ++way) {
        jobs[way].lod = EqualLengths(n.sequences, (end - done) / n.sequences);
        for (int k = 0; k < mode.states(); ++k) {
          const Columns state = Whole(between + (2 * way + k) * n.sequences * n.d, n.d);
          if (done > 0) jobs[way].FirstState(k) = state;
          if (end < n.rows) jobs[way].LastState(k) = state;
        }
      }
      RunRows(ctx, n, jobs, {done, end}, work);
    }
    states.Finish();
  }

  // A direction that runs backward counts `rows` from the end.
  template <class T>
  void RunRows(Context& ctx, const Sizes& n, Jobs jobs, Range rows, const Blocks<T>& work) const {
    const auto first_row = [&](int way) {
      return jobs[way].reverse ? n.rows - rows.end : rows.begin;
    };
    GroupedLaunch(ctx.device(), [&] {
      for (int way = 0; way < directions; ++way) {
        const auto& matrix = ctx.Input<Tensor>(input_weight[way]);
        narrowing.Multiply(ctx.device(), {.type = kTypeOf<T>,
                                          .m = rows.size(),
                                          .n = n.sums,
                                          .k = n.width,
                                          .a = ctx.Read<T>(input) + first_row(way) * n.width,
                                          .b = matrix.raw_data(),
                                          .transpose_b = true,
                                          .c = work[way].data,
                                          .weights = &matrix.buffer(),
                                          .c_pitch = work.pitch});
      }
    });
    for (int way = 0; way < directions; ++way) {
      Job& job = jobs[way];
      const auto bind_bias = [&](InputSlot list, Columns* to) {
        if (list.size > 0) Blocks<T>{ctx.Read<T>(list[way]), n.d}.Bind(to, mode.gates());
      };
      bind_bias(input_bias, job.Constants(0));
      bind_bias(bias, job.Constants(0) + mode.gates());
      work.From(way, n.d).Bind(job.Loads(0), mode.gates());
      if (T* hidden = ctx.Write<T>(out)) {
        const int64_t pitch = directions * n.d;
        job.Stores(0)[0] = Blocks<T>{hidden + first_row(way) * pitch, n.d, pitch}[way];
      }
      const Blocks<T> kept = {ctx.Write<T>(saved), n.saved.Width(), directions * n.saved.Width()};
      n.saved.Bind(job, kept.From(way, n.d), job.Stores(0) + 1, n.saved.chunks());
      job.first_operand = job.FirstState(kRnnH);
    }
    RunJobs(ctx.device(), std::span(jobs).first(directions), narrowing);
  }
};

struct SequenceRnnGrad : SequenceRnnBase<true> {
  static constexpr unsigned kMayBeZero = kOptional | kUnsetIsZero;

  using SequenceRnnBase::SequenceRnnBase;
  InputSlot saved = Input("Saved", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.", kMayBeZero);
  std::array<InputSlot, 2> dlast = {Input("LastH@GRAD", "The gradient of LastH.", kMayBeZero),
                                    Input("LastC@GRAD", "The gradient of LastC.", kMayBeZero)};
  OutputSlot dinput = GradientOf("Input");
  OutputSlot dinput_weight = GradientOf("InputWeight", kList);
  OutputSlot dweight = GradientOf("Weight", kList);
  OutputSlot dinput_bias = GradientOf("InputBias", kList);
  OutputSlot dbias = GradientOf("Bias", kList);
  std::array<OutputSlot, 2> dfirst = {GradientOf("H0"), GradientOf("C0")};
  int chunks = RnnGradientChunks(mode.gates());

  OutputSlot GradientOf(const std::string& name, unsigned flags = 0) {
    return Output(GradientName(name), "The gradient of " + name + ".", flags | kOptional);
  }
  static OutputSlot At(OutputSlot list, int way) {
    return way < list.size ? list[way] : OutputSlot();
  }
  static bool WantsAny(Context& ctx, OutputSlot list) {
    return ctx.Wants(At(list, 0)) || ctx.Wants(At(list, 1));
  }

  void InferShape(Context& ctx) const override {
    const Sizes n = CheckInputs(ctx);
    const DataType type = ctx.TypeOf(input);
    const SavedValues layout = n.saved.AsIn(ctx, weight[0], &ctx.Input<Tensor>(saved), directions);
    ctx.ExpectShape(saved, type, Dims{n.rows, Times(directions, layout.Width())});
    if (ctx.Has(dout)) ctx.ExpectShape(dout, type, OutDims(ctx, n));
    for (int k = 0; k < mode.states(); ++k) {
      if (ctx.Has(dlast[k])) ctx.ExpectShape(dlast[k], type, StateDims(n));
      ctx.SetShape(dfirst[k], type, StateDims(n));
    }
    LODFLOW_CHECK(mode.states() > 1 || !ctx.Wants(dfirst[kRnnC]), "only an LSTM takes C0");
    ctx.ShareShape(input, dinput);
    ctx.ShareShapes(input_weight, dinput_weight);
    ctx.ShareShapes(weight, dweight);
    ctx.ShareShapes(input_bias, dinput_bias);
    ctx.ShareShapes(bias, dbias);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Sizes n = SizesOf(ctx, &ctx.Input<Tensor>(saved));
    const Blocks<T> kept = {ctx.Read<T>(saved), n.saved.Width(), directions * n.saved.Width()};
    const Blocks<T> dhidden = {ctx.ReadIfAny<T>(dout), n.d, directions * n.d};
    // The gradients of the gates take the place of the gates, if nothing else needs those.
    const bool in_place = ctx.MayOverwrite(saved) && !n.saved.narrow;
    const int64_t own = in_place ? kept.width : chunks * n.d;
    T* totals = ctx.Scratch<T>((in_place ? 1 : 1 + n.rows) * directions * own);
    const Blocks<T> dgates = {in_place ? kept.data : totals + directions * own, own,
                              directions * own};
    T* operands = nullptr;
    if (ctx.Wants(dfirst[kRnnH])) {
      operands = ctx.Scratch<T>(directions * n.sequences * n.sums);
      ctx.device().Zero(operands, directions * n.sequences * n.sums * sizeof(T));
    }

    const OrderedStates<T> states = StatesOf<T>(ctx, n, dlast, dfirst);
    Jobs jobs = NewJobs(ctx, n, states);
    for (int way = 0; way < directions; ++way) {
      Job& job = jobs[way];
      job.Loads(0)[0] = dhidden[way];
      n.saved.Bind(job, kept.From(way, n.d), job.Loads(0) + 1, job.code->stages[0].loads - 1);
      dgates.From(way, n.d).Bind(job.Stores(0), chunks);
      if (operands != nullptr)
        job.last_operand = Whole(operands + way * n.sequences * n.sums, n.sums);
    }
    RunJobs(ctx.device(), std::span(jobs).first(directions));

    GroupedLaunch(ctx.device(), [&] {
      AddToInput(ctx, n, 0, dgates.From(0, n.d));
      if (WantsAny(ctx, dinput_bias) || WantsAny(ctx, dbias))
        ctx.device().SumAxis(kTypeOf<T>, dgates.data, {1, n.rows, dgates.pitch}, 1, totals);
      for (int way = 0; way < directions; ++way) {
        const Columns old = n.saved.Operand(kept.From(way, n.d));
        WeightGradients(ctx, n, way, dgates.From(way, n.d), old);
        if (operands != nullptr)
          AddInitialStateGradient(ctx, jobs[way], jobs[way].LastState(kRnnH).data);
      }
    });
    states.Finish();
    GroupedLaunch(ctx.device(), [&] {
      if (directions > 1) AddToInput(ctx, n, 1, dgates.From(1, n.d));
      CopyBiasGradients(ctx, n, Blocks<T>{totals, own});
    });
  }

  template <class T>
  void AddToInput(Context& ctx, const Sizes& n, int way, const Blocks<T>& dgates) const {
    if (!ctx.Wants(dinput)) return;
    const auto& matrix = ctx.Input<Tensor>(input_weight[way]);
    ctx.device().Multiply({.type = kTypeOf<T>,
                           .m = n.rows,
                           .n = n.width,
                           .k = n.sums,
                           .a = dgates.data,
                           .b = matrix.raw_data(),
                           .c = ctx.Write<T>(dinput),
                           .accumulate = way > 0,
                           .a_pitch = dgates.pitch});
  }

  // The state's side has the same gradients as the input's, but for a GRU's candidate.
  int SharedGates() const { return chunks > mode.gates() ? mode.gates() - 1 : mode.gates(); }

  template <class T>
  void WeightGradients(Context& ctx, const Sizes& n, int way, const Blocks<T>& dgates,
                       const Columns& old) const {
    if (T* matrix = ctx.Write<T>(At(dinput_weight, way))) {
      WeightGradient(ctx, kTypeOf<T>, n.rows, dgates.From(0, n.sums)[0],
                     Whole(ctx.Read<T>(input), n.width), matrix);
    }
    if (T* matrix = ctx.Write<T>(At(dweight, way))) {
      const int64_t shared = SharedGates() * n.d;
      WeightGradient(ctx, kTypeOf<T>, n.rows, dgates.From(0, shared)[0], old, matrix);
      if (shared < n.sums)
        WeightGradient(ctx, kTypeOf<T>, n.rows, dgates[chunks - 1], old, matrix + shared * n.d);
    }
  }

  template <class T>
  void CopyBiasGradients(Context& ctx, const Sizes& n, const Blocks<T>& totals) const {
    const int64_t chunk = n.d * sizeof(T);
    const int64_t shared = SharedGates() * chunk;
    PooledVector<CopyRange> copies;
    for (int way = 0; way < directions; ++way) {
      const auto* from = static_cast<const std::byte*>(totals[way].data);
      if (std::byte* to = ctx.WriteBytes(At(dinput_bias, way)))
        copies.push_back({to, from, mode.gates() * chunk});
      if (std::byte* to = ctx.WriteBytes(At(dbias, way))) {
        copies.push_back({to, from, shared});
        if (chunks > mode.gates()) copies.push_back({to + shared, from + shared + chunk, chunk});
      }
    }
    ctx.device().CopyRanges(copies);
  }
};

LODFLOW_DIFFERENTIABLE(
    sequence_rnn, SequenceRnn, SequenceRnnGrad,
    "One layer of PyTorch's LSTM, GRU or RNN over each sequence, in one direction "
    "or both. A GRU's reset gate comes after the candidate's GEMM.");

}  // namespace
}  // namespace lodflow::recurrent
