// The operators that run a LinearScan.
#include <mutex>

#include "operators/common/internal.h"
#include "operators/control_flow/steps.h"
#include "operators/recurrent/engine/workspace.h"
#include "operators/scan/linear_scan.h"
#include "platform/for_each.h"

namespace lodflow::scan {
namespace {

using Shape = std::vector<int64_t>;
constexpr unsigned kSome = kList | kOptional;

int64_t WidthOf(const Shape& shape) { return Dims(shape).Product(); }

Dims WithRows(int64_t rows, const Shape& shape) {
  Dims dims = {rows};
  for (const int64_t size : shape) dims.push_back(size);
  return dims;
}

template <class T>
Rows RowsOf(const T* data, const View& view, int64_t pitch) {
  return {data != nullptr ? const_cast<T*>(data) + view.offset : nullptr, pitch};
}

// Adds up some terms for each element of a view, in `rows` rows. A term's place is found as that of
// the result is, with other strides.
template <class T>
struct SumIntoView {
  void Run(DeviceContext& device, int64_t rows) const {
    ForEach(device, rows * sizes[kOuter] * sizes[kInner] * sizes[kLanes], *this);
  }

  LODFLOW_DEVICE void operator()(int64_t i) const {
    int64_t result = 0, term = 0;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      if (sizes[axis] == 1) continue;
      result += i % sizes[axis] * to_strides[axis];
      term += i % sizes[axis] * from_strides[axis];
      i /= sizes[axis];
    }
    const T* first = static_cast<const T*>(from.data) + i * from.pitch + term;
    T& total = static_cast<T*>(to.data)[i * to.pitch + result];
    T sum = adds ? total : 0;
    for (int64_t k = 0; k < terms; ++k) sum += first[k * from.partial_pitch];
    total = sum;
  }

  PerAxis sizes;  // 1 on the axes that the view lacks.
  Rows from;
  PerAxis from_strides;
  int64_t terms;
  Rows to;
  PerAxis to_strides;
  bool adds = false;
};

template <bool kBackward>
struct LinearScanBase : Operator {
  using Operator::Operator;
  LinearScan scan = DecodeScan(Attr("code", std::vector<int64_t>(), "The recurrence."));
  bool reverse = Attr("reverse", false, "Whether sequences run from their last row.");
  bool ranked = Attr("ranked", true,
                     "Whether first states are in the order of a rank table, and not the batch's.");
  bool time_major =
      Attr("time_major", false, "Whether the rows lie step by step. All lengths are then equal.");
  InputSlot x = Input("X", "A row for each step.", kSome);
  InputSlot initial = Input("Initial", "The first states; else zeros.",
                            kSome | kUnsetIsZero | (kBackward ? kShapeOnly : 0U));
  InputSlot constants = Input("Constants", "The same for all steps and sequences.", kSome);
  InputSlot like = Input("Like", "The sequences.", kShapeOnly);

  DataType TypeOf(Context& ctx) const { return ctx.TypeOf(x.size > 0 ? x[0] : initial[0]); }
  int64_t RowCount(Context& ctx) const { return ctx.AtRunTime(ctx.DimsOf(like)[0]); }
  int64_t SequenceCount(Context& ctx) const {
    return ctx.AtRunTime(std::ssize(ctx.LoDOf(like).last()) - 1);
  }
  // How many pieces of this length the sequences have.
  int64_t Pieces(Context& ctx, int64_t length) const {
    const std::span<const int64_t> offsets = ctx.LoDOf(like).last();
    int64_t count = 0;
    for (size_t i = 1; i < offsets.size(); ++i)
      count += offsets[i] > offsets[i - 1] ? (offsets[i] - offsets[i - 1] - 1) / length + 1 : 0;
    return ctx.AtRunTime(count);
  }
  int64_t Running(Context& ctx) const { return Pieces(ctx, std::numeric_limits<int64_t>::max()); }

  PooledVector<Chunk> ChunksOf(Context& ctx, int64_t row_stride) const {
    recurrent::Job batch;
    batch.lod = ctx.LoDOf(like);
    batch.reverse = reverse;
    batch.row_stride = static_cast<int>(row_stride);
    batch.time_major = time_major;
    batch.sorted_by_length = ranked;
    const recurrent::Sequences sequences = recurrent::SortedSequences(batch);
    PooledVector<Chunk> chunks;
    if (sequences.empty()) return chunks;
    const int64_t each = ChunkLength(ctx.device(), scan, RowCount(ctx), sequences[0].length);
    int64_t checkpoint = 0;
    for (const recurrent::Sequence& sequence : sequences) {
      const auto last = static_cast<int>((sequence.length - 1) / each);
      for (int k = 0; k <= last; ++k) {
        const auto length = static_cast<int>(std::min<int64_t>(each, sequence.length - k * each));
        chunks.push_back({sequence.RowAt(batch, k * each), checkpoint, sequence.index, length,
                          kBackward ? last - k : k, kBackward ? k : last - k});
        checkpoint += (length - 1) / scan.SegmentLength() + 1;
      }
    }
    return chunks;
  }

  // The job still lacks its stores, and what only one direction has. `chunks` must outlast it.
  template <class T>
  ScanJob NewJob(Context& ctx, PooledVector<Chunk>& chunks) const {
    const int64_t row_stride = time_major ? SequenceCount(ctx) : 1;
    chunks = ChunksOf(ctx, row_stride);
    ScanJob job = {.chunks = kOnGpu ? ctx.Upload(chunks) : chunks.data(),
                   .chunk_count = std::ssize(chunks),
                   .row_step = reverse ? -row_stride : row_stride,
                   .backward = kBackward};
    for (size_t k = 0; k < scan.loads.size(); ++k) {
      const View& view = scan.loads[k];
      job.loads[k] =
          RowsOf(ctx.Read<T>(x[view.tensor]), view, WidthOf(scan.input_shapes[view.tensor]));
    }
    for (size_t k = 0; k < scan.constants.size(); ++k)
      job.constants[k] =
          RowsOf(ctx.Read<T>(constants[scan.constants[k].tensor]), scan.constants[k], 0);
    if (!chunks.empty() && chunks[0].before + chunks[0].after > 0) {
      const int64_t grids = job.chunk_count * scan.GridSize();
      const int64_t entries = std::ssize((kBackward ? scan.backward : scan.forward).entries);
      job.summaries = ctx.Scratch<T>(grids * (std::ssize(scan.states) + entries));
      job.starts = ctx.Scratch<T>(grids * std::ssize(scan.states));
    }
    return job;
  }

  // `data(i)` gives tensor i.
  template <class Data>
  static void Bind(Rows* to, const std::vector<View>& views, const std::vector<Shape>& shapes,
                   const Data& data) {
    for (const View& view : views)
      *to++ = RowsOf(data(view.tensor), view, WidthOf(shapes[view.tensor]));
  }

  PerAxis SizesOf(const View& view) const {
    PerAxis sizes = scan.sizes;
    for (int axis = 0; axis < kAxes; ++axis)
      sizes[axis] = view.strides[axis] != 0 ? sizes[axis] : 1;
    return sizes;
  }

  // A store that is a sum over several tiles goes by way of partial sums.
  template <class T>
  void Run(Context& ctx, ScanJob& job) const {
    if (job.chunk_count == 0) return;
    const std::vector<View>& views = kBackward ? scan.loads : scan.outputs;
    const PerAxis tile = TileOn(ctx.device(), scan);
    PooledVector<SumIntoView<T>> sums;
    for (size_t k = 0; k < views.size(); ++k) {
      const PerAxis& strides = views[k].strides;
      int64_t terms = 1, span = 1;
      for (int axis = 0; axis < kAxes; ++axis) {
        terms *= strides[axis] == 0 ? (scan.sizes[axis] - 1) / tile[axis] + 1 : 1;
        span += strides[axis] * (scan.sizes[axis] - 1);
      }
      if (terms == 1 || job.stores[k].data == nullptr) continue;
      const int64_t each = RowCount(ctx) * span;
      const Rows partial = {ctx.Scratch<T>(terms * each), span, each};
      sums.push_back({SizesOf(views[k]), partial, strides, terms, job.stores[k], strides});
      job.stores[k] = partial;
    }
#ifdef __CUDACC__
    std::call_once(compiled_,
                   [&] { kernel_ = KernelFor(ctx.device(), scan, kBackward, kTypeOf<T>); });
    RunOnGpu(ctx.device(), scan, kernel_, job);
#else
    RunOnCpu(ctx.device(), scan, kTypeOf<T>, job);
#endif
    for (const SumIntoView<T>& sum : sums) sum.Run(ctx.device(), RowCount(ctx));
  }

  mutable std::once_flag compiled_;
  mutable const void* kernel_ = nullptr;
};

struct LinearScanForward : LinearScanBase<false> {
  using LinearScanBase::LinearScanBase;
  OutputSlot out = Output("Out", "A row for each step, with Like's LoD.", kSome);
  OutputSlot last = Output("Final", "The last states; zeros for an empty sequence.", kSome);
  OutputSlot saved = Output("Saved", "The checkpoints, for the gradient.", kOptional);

  void InferShape(Context& ctx) const override {
    const DataType type = TypeOf(ctx);
    const LoD& lod = ctx.LoDOf(like);
    for (int i = 0; i < x.size; ++i) {
      ExpectSteps(ctx, x[i], lod);
      ctx.ExpectShape(x[i], type, WithRows(RowCount(ctx), scan.input_shapes[i]));
    }
    for (int i = 0; i < initial.size; ++i) {
      if (!ctx.Has(initial[i])) continue;
      ctx.ExpectShape(initial[i], type,
                      WithRows(ranked ? kUnknown : SequenceCount(ctx), scan.state_shapes[i]));
      LODFLOW_CHECK(ctx.building() || Running(ctx) <= ctx.DimsOf(initial[i])[0],
                    "{} has {} items, but {} sequences are running", ctx.Name(initial[i]),
                    ctx.DimsOf(initial[i])[0], Running(ctx));
    }
    for (int i = 0; i < constants.size; ++i)
      ctx.ExpectShape(constants[i], type, Dims(scan.constant_shapes[i]));
    for (int i = 0; i < last.size; ++i)
      ctx.SetShape(last[i], type, WithRows(SequenceCount(ctx), scan.state_shapes[i]));
    for (int i = 0; i < out.size; ++i) {
      ctx.SetShape(out[i], type, WithRows(RowCount(ctx), scan.output_shapes[i]));
      ctx.SetLoD(out[i], lod);
    }
    if (!ctx.Wants(saved)) return;
    ctx.SetShape(saved, type,
                 {Pieces(ctx, scan.SegmentLength()), std::ssize(scan.states) * scan.GridSize()});
  }

  template <class T>
  void Compute(Context& ctx) const {
    PooledVector<Chunk> chunks;
    ScanJob job = NewJob<T>(ctx, chunks);
    job.checkpoints = ctx.Write<T>(saved);
    for (int i = 0; i < last.size && Running(ctx) < SequenceCount(ctx); ++i)
      ctx.WriteZeroBytes(last[i]);
    Bind(job.stores, scan.outputs, scan.output_shapes,
         [&](int i) { return i < out.size ? ctx.Write<T>(out[i]) : nullptr; });
    Bind(job.first, scan.states, scan.state_shapes,
         [&](int i) { return ctx.ReadIfAny<T>(initial[i]); });
    Bind(job.last, scan.states, scan.state_shapes,
         [&](int i) { return i < last.size ? ctx.Write<T>(last[i]) : nullptr; });
    Run<T>(ctx, job);
  }
};

struct LinearScanBackward : LinearScanBase<true> {
  using LinearScanBase::LinearScanBase;
  InputSlot saved = Input("Saved", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradients of Out.", kSome | kUnsetIsZero);
  InputSlot dlast = Input("Final@GRAD", "The gradients of Final.", kSome | kUnsetIsZero);
  OutputSlot dx = Output("X@GRAD", "The gradients of X.", kSome);
  OutputSlot dinitial = Output("Initial@GRAD", "The gradients of Initial.", kSome);
  OutputSlot dconstants = Output("Constants@GRAD", "The gradients of Constants.", kSome);

  void InferShape(Context& ctx) const override {
    for (int i = 0; i < dout.size; ++i) {
      if (ctx.Has(dout[i]))
        ctx.ExpectShape(dout[i], TypeOf(ctx), WithRows(RowCount(ctx), scan.output_shapes[i]));
    }
    for (int i = 0; i < dlast.size; ++i) {
      if (ctx.Has(dlast[i]))
        ctx.ExpectShape(dlast[i], TypeOf(ctx), WithRows(SequenceCount(ctx), scan.state_shapes[i]));
    }
    for (const auto& [of, gradients] :
         {std::pair(x, dx), std::pair(initial, dinitial), std::pair(constants, dconstants)}) {
      for (int i = 0; i < gradients.size; ++i) {
        if (ctx.Wants(gradients[i])) ctx.ShareShape(of[i], gradients[i]);
      }
    }
  }

  template <class T>
  void Compute(Context& ctx) const {
    PooledVector<Chunk> chunks;
    ScanJob job = NewJob<T>(ctx, chunks);
    job.checkpoints = const_cast<T*>(ctx.Read<T>(saved));
    for (int i = 0; i < dx.size; ++i) {
      int64_t covered = 0;
      for (const View& view : scan.loads) covered += view.tensor == i ? scan.CountOf(view) : 0;
      if (covered < WidthOf(scan.input_shapes[i])) ctx.WriteZeroBytes(dx[i]);
    }
    for (int i = 0; i < dinitial.size; ++i) ctx.WriteZeroBytes(dinitial[i]);
    bool wants_constants = false;
    for (int i = 0; i < dconstants.size; ++i)
      wants_constants |= ctx.WriteZeroBytes(dconstants[i]) != nullptr;
    const int64_t width = std::ssize(scan.constants) * scan.GridSize();
    T* sums = wants_constants && !chunks.empty() ? ctx.Scratch<T>((job.chunk_count + 1) * width)
                                                 : nullptr;
    job.constant_gradients = sums;

    const auto read = [&](InputSlot list) {
      return [&ctx, list](int i) { return i < list.size ? ctx.ReadIfAny<T>(list[i]) : nullptr; };
    };
    const auto write = [&](OutputSlot list) {
      return [&ctx, list](int i) { return i < list.size ? ctx.Write<T>(list[i]) : nullptr; };
    };
    Bind(job.cotangents, scan.outputs, scan.output_shapes, read(dout));
    Bind(job.stores, scan.loads, scan.input_shapes, write(dx));
    Bind(job.first, scan.states, scan.state_shapes, read(dlast));
    Bind(job.last, scan.states, scan.state_shapes, write(dinitial));
    Run<T>(ctx, job);
    if (sums == nullptr) return;

    T* totals = sums + job.chunk_count * width;
    ctx.device().SumAxis(kTypeOf<T>, sums, {1, job.chunk_count, width}, 1, totals);
    for (const View& view : scan.constants) {
      if (T* gradient = write(dconstants)(view.tensor)) AddToConstant(ctx, totals, view, gradient);
      totals += scan.GridSize();
    }
  }

  // Sums a grid over the axes that a view lacks, and adds it there.
  template <class T>
  void AddToConstant(Context& ctx, T* grid, const View& view, T* gradient) const {
    PerAxis sizes = scan.sizes;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (view.strides[axis] != 0 || sizes[axis] == 1) continue;
      const AxisSplit split = Dims(sizes).Around(axis);
      T* summed = ctx.Scratch<T>(split.outer * split.inner);
      ctx.device().SumAxis(kTypeOf<T>, std::exchange(grid, summed), split, 1, summed);
      sizes[axis] = 1;
    }
    const PerAxis dense = {sizes[kInner] * sizes[kLanes], sizes[kLanes], 1};
    SumIntoView<T>{sizes, {grid}, dense, 1, RowsOf(gradient, view, 0), view.strides, true}.Run(
        ctx.device(), 1);
  }
};

LODFLOW_INTERNAL_OPERATOR(linear_scan, LinearScanForward, PlainGradient, "A linear recurrence.");
LODFLOW_INTERNAL_KERNELS(linear_scan, LinearScanForward, float, double);
LODFLOW_INTERNAL_OPERATOR(linear_scan_grad, LinearScanBackward, NotDifferentiable, "Its gradient.");
LODFLOW_INTERNAL_KERNELS(linear_scan_grad, LinearScanBackward, float, double);

}  // namespace
}  // namespace lodflow::scan
