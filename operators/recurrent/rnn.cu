// Paddle 2's LSTM, GRU and SimpleRNN: a stack of layers over a padded batch. The padding is dropped
// first. Each layer is then a GEMM for each direction, and the engine runs both side by side.
#include "framework/registry.h"
#include "operators/recurrent/rnn_mode.h"
#include "operators/sequence/positions.h"
#include "platform/grouped_launch.h"

namespace lodflow::recurrent {
namespace {

// Between the rows of `lod` and [steps, sequences, width].
template <class T>
void CopySteps(DeviceContext& device, const LoD& lod, int64_t width, bool packs, const T* from,
               T* to) {
  const int64_t count = SequencesOf(lod).count;
  ForEachPosition(
      device, lod, width, 1, LODFLOW_LAMBDA(const Position& p) {
        const int64_t padded_row = (p.row - p.begin) * count + p.sequence;
        const T* source = from + (packs ? padded_row : p.row) * width;
        T* target = to + (packs ? p.row : padded_row) * width;
        for (int64_t j = p.first; j < p.last; ++j) target[j] = source[j];
      });
}

struct Rnn : Operator {
  explicit Rnn(const OpDesc* desc) : Operator(desc), narrowing(desc) {}
  Narrowing narrowing;
  InputSlot input = Input("Input", "[L, N, width]: N padded sequences, with the steps first.");
  InputSlot first_states = Input(
      "PreState", "h, and for an LSTM c: [cells, N, D], with a cell for each layer and direction.",
      kList);
  InputSlot weights = Input("WeightList",
                            "For each cell, the input's [gates × D, width] and the state's "
                            "[gates × D, D]. Then, optionally, two biases for each: [gates × D].",
                            kList);
  InputSlot lengths = Input("SequenceLength", "N integers: the steps that are not padding.",
                            kOptional | kHostValue);
  OutputSlot out = Output("Out", "[L, N, directions × D], with zeros for padding.", kOptional);
  OutputSlot last_states =
      Output("State", "PreState after the last step of each sequence.", kList | kOptional);
  OutputSlot reserve = Output("Reserve", "Empty.", kOptional);
  OutputSlot dropout_state = Output("DropoutState", "Empty.", kOptional);
  RnnMode mode{*this};
  int layers = Attr("num_layers", 1, "The number of layers.");
  int directions = Attr("is_bidirec", false, "Whether each also runs from the last step.") ? 2 : 1;
  double dropout = Attr("dropout_prob", 0.0, "Between layers. Above 0, it needs is_test.");
  bool is_test = Attr("is_test", false, "Whether to drop nothing.");

  int gates = mode.gates();
  int64_t cells = int64_t{layers} * directions;

  // `side` is 0 for the input's, and 1 for the state's.
  InputSlot Matrix(int cell, int side) const { return weights[2 * cell + side]; }
  InputSlot Bias(int cell, int side) const {
    return weights.size == 4 * cells ? weights[2 * (cells + cell) + side] : InputSlot();
  }
  int64_t Units(Context& ctx) const { return ctx.DimsOf(Matrix(0, 1)).back(); }

  void CheckWeights(Context& ctx) const {
    LODFLOW_CHECK(cells > 0 && (weights.size == 2 * cells || weights.size == 4 * cells),
                  "WeightList has {} tensors, but must have four, or two, for each of {} cells",
                  weights.size, cells);
    const DataType type = ctx.TypeOf(input);
    const int64_t d = Units(ctx);
    LODFLOW_CHECK(d != 0 && ctx.DimsOf(input)[2] != 0, "a cell needs inputs and units");
    const int64_t sums = Dims{gates, d}.Product();
    for (int cell = 0; cell < cells; ++cell) {
      const int64_t width =
          cell < directions ? ctx.DimsOf(input)[2] : Dims{directions, d}.Product();
      ctx.ExpectShape(Matrix(cell, 0), type, {sums, width});
      ctx.ExpectShape(Matrix(cell, 1), type, {sums, d});
      for (const InputSlot bias : {Bias(cell, 0), Bias(cell, 1)}) {
        if (bias.size > 0) ctx.ExpectShape(bias, type, {sums});
      }
    }
  }

  void InferShape(Context& ctx) const override {
    const DataType type = ctx.TypeOf(input);
    const Dims& dims = ctx.DimsOf(input);
    ctx.ExpectShape(input, type, {kUnknown, kUnknown, kUnknown});
    CheckWeights(ctx);
    if (ctx.Has(lengths)) ExpectOneForEach(ctx, lengths, dims[1]);
    const int states = mode.states();
    LODFLOW_CHECK(
        first_states.size == states && (last_states.size == 0 || last_states.size == states),
        "this mode has {} states, but PreState has {} and State {}", states, first_states.size,
        last_states.size);
    const Dims state = {cells, dims[1], Units(ctx)};
    for (int k = 0; k < states; ++k) ctx.ExpectShape(first_states[k], type, state);
    for (int k = 0; k < last_states.size; ++k) ctx.SetShape(last_states[k], type, state);
    ctx.SetShape(out, type, dims.With(2, Dims{directions, Units(ctx)}.Product()));
    ctx.SetShape(reserve, DataType::kUInt8, {0});
    ctx.SetShape(dropout_state, DataType::kUInt8, {0});
  }

  LoD SequencesIn(Context& ctx) const {
    if (ctx.Has(lengths)) return SequenceLayout(ctx, input, lengths, true).lod();
    LoDBuilder lod(1);
    for (int64_t i = 0; i < ctx.DimsOf(input)[1]; ++i) lod.AddLength(0, ctx.DimsOf(input)[0]);
    return lod.Build();
  }

  template <class T>
  Job Start(Context& ctx, const LoD& lod, int cell, const T* projected, T* hidden) const {
    const int64_t d = Units(ctx);
    const int64_t own_states = cell * SequencesOf(lod).count * d;
    Job job = mode.NewJob(kTypeOf<T>, lod, cell % directions == 1);
    BindMatrix(job, 0, d, ctx.Input<Tensor>(Matrix(cell, 1)), 0, d, true);
    Blocks<T>{projected, d, gates * d}.Bind(job.Loads(0), gates);
    Blocks<T>{ctx.ReadIfAny<T>(Bias(cell, 0)), d}.Bind(job.Constants(0), gates);
    Blocks<T>{ctx.ReadIfAny<T>(Bias(cell, 1)), d}.Bind(job.Constants(0) + gates, gates);
    job.Stores(0)[0] = Blocks<T>{hidden, d, directions * d}[cell % directions];
    for (int k = 0; k < first_states.size; ++k) {
      job.FirstState(k) = Whole(ctx.Read<T>(first_states[k]) + own_states, d);
      if (k >= last_states.size || !ctx.Wants(last_states[k])) continue;
      job.LastState(k) = Whole(ctx.Output<Tensor>(last_states[k])->data<T>() + own_states, d);
    }
    job.first_operand = job.FirstState(0);
    return job;
  }

  // Returns the rows of the last layer.
  template <class T>
  const T* RunLayers(Context& ctx, const LoD& lod) const {
    DeviceContext& device = ctx.device();
    const int64_t rows = lod.NumRows();
    const int64_t sums = gates * Units(ctx);
    int64_t width = ctx.DimsOf(input)[2];
    // A layer's GEMMs are done with its input before its cells write over that.
    T* hidden = ctx.Scratch<T>(rows * std::max(width, directions * Units(ctx)));
    std::array<T*, 2> projected = {};
    for (int way = 0; way < directions; ++way) projected[way] = ctx.Scratch<T>(rows * sums);
    CopySteps(device, lod, width, true, ctx.Read<T>(input), hidden);
    for (int first = 0; first < cells; first += directions) {
      GroupedLaunch(device, [&] {
        for (int way = 0; way < directions; ++way) {
          const auto& matrix = ctx.Input<Tensor>(Matrix(first + way, 0));
          narrowing.Multiply(device, {kTypeOf<T>, rows, sums, width, hidden, false,
                                      matrix.raw_data(), true, projected[way], &matrix.buffer()});
        }
      });
      std::array<Job, 2> jobs;
      for (int way = 0; way < directions; ++way) {
        jobs[way] = Start<T>(ctx, lod, first + way, projected[way], hidden);
      }
      RunJobs(device, std::span(jobs).first(directions), narrowing);
      width = directions * Units(ctx);
    }
    return hidden;
  }

  template <class T>
  void Compute(Context& ctx) const {
    LODFLOW_CHECK(is_test || dropout == 0 || layers == 1,
                  "dropout between layers is for training, which this operator cannot do; run the "
                  "model in eval mode");
    ctx.WriteBytes(reserve);
    ctx.WriteBytes(dropout_state);
    const LoD lod = SequencesIn(ctx);
    // An empty sequence keeps its first state.
    for (int k = 0; k < last_states.size; ++k) {
      const auto& first = ctx.Input<Tensor>(first_states[k]);
      std::byte* last = ctx.WriteBytes(last_states[k]);
      if (!ctx.Wants(last_states[k]) || first.bytes() == 0) continue;
      ctx.device().Copy(last, ctx.place(), first.raw_data(), ctx.place(), first.bytes());
    }
    const bool padded = lod.NumRows() < ctx.DimsOf(input).Product(0, 2);
    T* result = padded ? ctx.WriteZeros<T>(out) : ctx.Write<T>(out);
    if (lod.NumRows() == 0) return;
    const T* hidden = RunLayers<T>(ctx, lod);
    if (result != nullptr)
      CopySteps(ctx.device(), lod, directions * Units(ctx), false, hidden, result);
  }
};

LODFLOW_OPERATOR(rnn, Rnn, NotDifferentiable,
                 "Paddle 2's LSTM, GRU and SimpleRNN over a padded batch, for inference.");
LODFLOW_KERNELS(rnn, Rnn, float, double);

}  // namespace
}  // namespace lodflow::recurrent
