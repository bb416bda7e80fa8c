// The operators that run a GeneratedCell.
#include <algorithm>
#include <mutex>

#include "operators/common/internal.h"
#include "operators/control_flow/steps.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "operators/recurrent/layer.h"
#include "operators/recurrent/saved_values.h"

namespace lodflow::recurrent {
namespace {

using Part = GeneratedCell::Part;
constexpr unsigned kSome = kList | kOptional;

class GeneratedLayer : public Layer {
 public:
  GeneratedLayer(Operator& op, std::string_view suffix, bool backward)
      : Layer(op, suffix), backward(backward) {}
  bool backward;
  mutable GeneratedCell cell = DecodeCell(Attr("code", std::vector<int64_t>(), "The cell."));
  GeneratedCell::Direction& direction = backward ? cell.backward : cell.forward;
  bool reverse = Attr("reverse", false, "Whether sequences run from their last row.") != backward;
  bool ranked = Attr("ranked", true,
                     "Whether first states are in the order of a rank table, and not the batch's.");
  bool time_major =
      Attr("time_major", false, "Whether the rows lie step by step. All lengths are then equal.");
  InputSlot x = Input("X", "A row for each step.", backward ? kSome | kShapeOnly : kSome);
  InputSlot reread =
      Input("Reread", "Those of X that the gradient reads.", backward ? kSome : kSome | kShapeOnly);
  InputSlot initial = Input("Initial", "The first states; else zeros.",
                            kSome | kUnsetIsZero | (backward ? kShapeOnly : 0U));
  InputSlot constants = Input("Constants", "One row each.", kSome);
  InputSlot weights = Input("Weights", "The matrices.", kSome);
  InputSlot like = Input("Like", "The sequences.", kShapeOnly);

  int64_t WidthOf(int chunks) const { return int64_t{chunks} * cell.units; }
  int64_t Rows(Context& ctx) const { return ctx.AtRunTime(ctx.DimsOf(like)[0]); }
  DataType TypeOf(Context& ctx) const { return ctx.TypeOf(x.size > 0 ? x[0] : initial[0]); }
  Dims DimsOf(const GeneratedCell::Matrix& matrix) const {
    const int64_t operands = WidthOf(matrix.operands);
    const int64_t sums = WidthOf(matrix.sums);
    return matrix.transposed ? Dims{sums, operands} : Dims{operands, sums};
  }
  int64_t Sequences(Context& ctx) const {
    return ctx.AtRunTime(std::ssize(ctx.LoDOf(like).last()) - 1);
  }
  static int64_t Running(const LoD& lod) {
    int64_t count = 0;
    for (size_t i = 1; i < lod.last().size(); ++i) count += lod.last()[i] > lod.last()[i - 1];
    return count;
  }
  bool AllRun(Context& ctx) const { return Running(ctx.LoDOf(like)) == Sequences(ctx); }

  // Gates have a known range, so they may have 16 bits, in memory of their own. Only tensor cores
  // gain from that.
  bool may_narrow = weights.size > 0 && RecyclesOnlyGates();
  bool RecyclesOnlyGates() const {
    for (int k = 0; k < cell.recycled; ++k) {
      if (!cell.IsGate(cell.At(Part::kRecycled, 0, k))) return false;
    }
    return cell.recycled > 0;
  }
  SavedValues RecycledLayout(Context& ctx, const Tensor* recycled) const {
    const SavedValues wide = {cell.recycled, 0, cell.units};
    return may_narrow ? wide.AsIn(ctx, weights[0], recycled) : wide;
  }
  template <class T>
  void BindRecycled(Job& job, const SavedValues& layout, const T* rows) const {
    layout.BindChunk(job, Blocks<T>{rows, cell.units, layout.Width()}, 0,
                     job.tensors[cell.At(Part::kRecycled, 0, 0).tensor]);
  }

  // Makes an output take the place of an input of the same size, if nothing else needs that.
  template <class T>
  static const T* Overwrite(Context& ctx, InputSlot old, OutputSlot slot) {
    if (!ctx.MayOverwrite(old)) return nullptr;
    if (ctx.Wants(slot)) ctx.Share(ctx.Input<Tensor>(old), slot);
    return ctx.Read<T>(old);
  }

  template <class T>
  void Bind(Job& job, Part part, int index, const T* data, int chunks) const {
    job.tensors[cell.At(part, index, 0).tensor] = Blocks<T>{data, cell.units, WidthOf(chunks)}[0];
  }

  template <class T>
  Job NewJob(Context& ctx) const {
#ifdef __CUDACC__
    std::call_once(loaded_,
                   [&] { LoadKernels(direction.code, cell.units, kTypeOf<T>, ctx.device()); });
#endif
    Job job;
    job.code = &direction.code;
    job.type = kTypeOf<T>;
    job.lod = ctx.LoDOf(like);
    job.reverse = reverse;
    job.sorted_by_length = ranked;
    job.time_major = time_major;
    if (time_major) job.row_stride = static_cast<int>(Sequences(ctx));
    for (int stage = 0; stage < job.StageCount(); ++stage) {
      job.stages[stage].units = cell.units;
      const int matrix = direction.matrices[stage];
      if (matrix < 0) continue;
      BindMatrix(job, stage, cell.units, ctx.Input<Tensor>(weights[matrix]), 0,
                 DimsOf(cell.matrices[matrix])[1], backward != cell.matrices[matrix].transposed);
    }
    for (int i = 0, k = 0; i < x.size; ++i) {
      if (backward && !cell.Rereads(i)) continue;
      Bind(job, Part::kInput, i, ctx.Read<T>(backward ? reread[k++] : x[i]), cell.inputs[i]);
    }
    for (int i = 0; i < constants.size; ++i) {
      Bind(job, Part::kConstant, i, ctx.Read<T>(constants[i]), cell.constants[i]);
    }
    return job;
  }

 private:
  mutable std::once_flag loaded_;
};

struct Forward : GeneratedLayer {
  Forward(Operator& op, std::string_view suffix) : GeneratedLayer(op, suffix, false) {}
  OutputSlot out = Output("Out", "A row for each step, with Like's LoD.", kList);
  OutputSlot last = Output("Final", "The last states; zeros for an empty sequence.", kList);
  OutputSlot saved = Output("Saved", "For the gradient.");
  OutputSlot recycled = Output("Recycled", "More for the gradient.");

  void InferShape(Context& ctx) const {
    const DataType type = TypeOf(ctx);
    const LoD& lod = ctx.LoDOf(like);
    for (int i = 0; i < x.size; ++i) {
      ExpectSteps(ctx, x[i], lod);
      ctx.ExpectShape(x[i], type, {Rows(ctx), WidthOf(cell.inputs[i])});
    }
    for (int i = 0; i < initial.size; ++i) {
      if (!ctx.Has(initial[i])) continue;
      ctx.ExpectShape(initial[i], type,
                      {ranked ? kUnknown : Sequences(ctx), WidthOf(cell.states[i])});
      LODFLOW_CHECK(ctx.building() || Running(lod) <= ctx.DimsOf(initial[i])[0],
                    "{} has {} items, but {} sequences are running", ctx.Name(initial[i]),
                    ctx.DimsOf(initial[i])[0], Running(lod));
    }
    for (int i = 0; i < constants.size; ++i) {
      const int64_t columns = WidthOf(cell.constants[i]);
      ctx.ExpectShape(constants[i], type,
                      ctx.DimsOf(constants[i]).rank() == 1 ? Dims{columns} : Dims{1, columns});
    }
    for (int i = 0; i < weights.size; ++i)
      ctx.ExpectShape(weights[i], type, DimsOf(cell.matrices[i]));
    for (int i = 0; i < last.size; ++i)
      ctx.SetShape(last[i], type, {Sequences(ctx), WidthOf(cell.states[i])});
    for (int i = 0; i < out.size; ++i) {
      ctx.SetShape(out[i], type, {Rows(ctx), WidthOf(cell.outputs[i])});
      ctx.SetLoD(out[i], lod);
    }
    ctx.SetShape(saved, type, {Rows(ctx), WidthOf(cell.saved)});
    SavedValues layout = RecycledLayout(ctx, nullptr);
    if (may_narrow) layout = layout.Chosen(ctx, weights[0], [&] { return lod; });
    ctx.SetShape(recycled, type, {Rows(ctx), layout.Width()});
  }

  template <class T>
  Job Start(Context& ctx) const {
    Job job = NewJob<T>(ctx);
    Bind(job, Part::kSaved, 0, ctx.Write<T>(saved), cell.saved);
    const SavedValues layout = RecycledLayout(ctx, ctx.Output<Tensor>(recycled));
    const bool recycles = cell.recycled_input >= 0 && ctx.Wants(recycled) && !layout.narrow;
    const T* more = recycles ? Overwrite<T>(ctx, x[cell.recycled_input], recycled) : nullptr;
    BindRecycled<T>(job, layout, more != nullptr ? more : ctx.Write<T>(recycled));
    for (int i = 0; i < initial.size; ++i) {
      Bind(job, Part::kState, i, ctx.ReadIfAny<T>(initial[i]), cell.states[i]);
    }
    for (int i = 0; i < out.size; ++i)
      Bind(job, Part::kOutput, i, ctx.Write<T>(out[i]), cell.outputs[i]);
    const bool all_run = AllRun(ctx);
    for (int i = 0; i < last.size; ++i) {
      Bind(job, Part::kFinal, i, all_run ? ctx.Write<T>(last[i]) : ctx.WriteZeros<T>(last[i]),
           cell.states[i]);
    }
    return job;
  }
};

struct Backward : GeneratedLayer {
  Backward(Operator& op, std::string_view suffix) : GeneratedLayer(op, suffix, true) {}
  InputSlot saved = Input("Saved", "From the forward operator.");
  InputSlot recycled = Input("Recycled", "From the forward operator.");
  InputSlot dout = GradientIn("Out", kList);
  InputSlot dlast = GradientIn("Final", kList);
  OutputSlot dx = GradientOut("X", kList);
  OutputSlot dinitial = GradientOut("Initial", kList);
  OutputSlot dconstants = GradientOut("Constants", kList);
  OutputSlot dweights = GradientOut("Weights", kList);

  void InferShape(Context& ctx) const {
    for (int i = 0; i < dout.size; ++i) {
      ExpectIfAny(ctx, dout[i], TypeOf(ctx), {Rows(ctx), WidthOf(cell.outputs[i])});
    }
    for (int i = 0; i < dlast.size; ++i)
      ExpectIfAny(ctx, dlast[i], TypeOf(ctx), {Sequences(ctx), WidthOf(cell.states[i])});
    for (const auto& [of, gradients] :
         {std::pair(x, dx), std::pair(initial, dinitial), std::pair(constants, dconstants),
          std::pair(weights, dweights)}) {
      for (int i = 0; i < gradients.size; ++i) ShapeGradient(ctx, of[i], gradients[i]);
    }
  }

  // Whether the steps add up a gradient for every chunk of the constants that want one.
  bool SumsAllWanted(Context& ctx) const {
    for (int i = 0; i < dconstants.size; ++i) {
      const int tensor = cell.At(Part::kConstantGradient, i, 0).tensor;
      const auto sums = std::ranges::count(direction.code.last_states, tensor, &Location::tensor);
      if (ctx.Wants(dconstants[i]) && sums < cell.constants[i]) return false;
    }
    return true;
  }

  // Whether the gradient of a wanted matrix reads this tensor.
  bool Multiplies(Context& ctx, Part part, int index) const {
    for (int i = 0; i < dweights.size; ++i) {
      if (ctx.Wants(dweights[i]) && cell.matrices[i].right.tensor == cell.At(part, index, 0).tensor)
        return true;
    }
    return false;
  }

  template <class T>
  Job Start(Context& ctx) const {
    Job job = NewJob<T>(ctx);
    const SavedValues layout = RecycledLayout(ctx, &ctx.Input<Tensor>(recycled));
    const auto bind_rows = [&](Part part, int index, OutputSlot slot, int chunks) {
      const bool recycles =
          part == Part::kInputGradient && index == cell.recycled_input && !layout.narrow;
      const T* rows = recycles ? Overwrite<T>(ctx, recycled, slot) : nullptr;
      if (rows == nullptr) {
        rows = Multiplies(ctx, part, index)
                   ? ctx.WriteOrScratch<T>(slot, Rows(ctx) * WidthOf(chunks))
                   : ctx.Write<T>(slot);
      }
      Bind(job, part, index, rows, chunks);
    };
    Bind(job, Part::kSaved, 0, ctx.Read<T>(saved), cell.saved);
    BindRecycled(job, layout, ctx.Read<T>(recycled));
    bind_rows(Part::kTerms, 0, OutputSlot(), cell.terms);
    for (int i = 0; i < dx.size; ++i) bind_rows(Part::kInputGradient, i, dx[i], cell.inputs[i]);
    for (int i = 0; i < dout.size; ++i) {
      Bind(job, Part::kOutput, i, ctx.ReadIfAny<T>(dout[i]), cell.outputs[i]);
    }
    for (int i = 0; i < dlast.size; ++i)
      Bind(job, Part::kFinal, i, ctx.ReadIfAny<T>(dlast[i]), cell.states[i]);
    // The engine writes nothing for an empty sequence.
    const bool all_run = AllRun(ctx);
    for (int i = 0; i < dinitial.size; ++i) {
      T* rows = all_run && !ranked ? ctx.Write<T>(dinitial[i]) : ctx.WriteZeros<T>(dinitial[i]);
      Bind(job, Part::kState, i, rows, cell.states[i]);
    }
    int64_t count = 0;
    for (int i = 0; i < dconstants.size; ++i) count += Sequences(ctx) * WidthOf(cell.constants[i]);
    T* partial = ctx.Scratch<T>(count);
    if (!all_run || !SumsAllWanted(ctx)) ctx.device().Zero(partial, count * sizeof(T));
    for (int i = 0; i < dconstants.size; partial += Sequences(ctx) * WidthOf(cell.constants[i++])) {
      if (ctx.Wants(dconstants[i]))
        Bind(job, Part::kConstantGradient, i, partial, cell.constants[i]);
    }
    return job;
  }

  template <class T>
  void Finish(Context& ctx, const Job& job) const {
    for (int i = 0; i < dconstants.size; ++i) {
      if (!ctx.Wants(dconstants[i])) continue;
      ctx.device().SumAxis(job.type, job.At(cell.At(Part::kConstantGradient, i, 0)).data,
                           {1, Sequences(ctx), WidthOf(cell.constants[i])}, 1,
                           ctx.Write<T>(dconstants[i]));
    }
    for (int i = 0; i < dweights.size; ++i) {
      const GeneratedCell::Matrix& matrix = cell.matrices[i];
      if (!ctx.Wants(dweights[i]) || matrix.left.tensor < 0 || Rows(ctx) == 0) {
        ctx.WriteZeroBytes(dweights[i]);
        continue;
      }
      Columns left = job.At(matrix.left);
      Columns right = job.At(matrix.right);
      left.width *= matrix.operands;
      right.width *= matrix.sums;
      if (matrix.transposed) std::swap(left, right);
      WeightGradient(ctx, job.type, Rows(ctx), left, right, ctx.Write<T>(dweights[i]));
    }
  }
};

LODFLOW_INTERNAL_OPERATOR(cell, Single<Forward>, PlainGradient, "A loop, compiled.");
LODFLOW_INTERNAL_KERNELS(cell, Single<Forward>, float, double);
LODFLOW_INTERNAL_OPERATOR(cell_grad, Single<Backward>, NotDifferentiable, "Its gradient.");
LODFLOW_INTERNAL_KERNELS(cell_grad, Single<Backward>, float, double);
LODFLOW_INTERNAL_OPERATOR(cell_pair, Pair<Forward>, NotDifferentiable, "Two, side by side.");
LODFLOW_INTERNAL_KERNELS(cell_pair, Pair<Forward>, float, double);
LODFLOW_INTERNAL_OPERATOR(cell_grad_pair, Pair<Backward>, NotDifferentiable, "Two gradients.");
LODFLOW_INTERNAL_KERNELS(cell_grad_pair, Pair<Backward>, float, double);

}  // namespace
}  // namespace lodflow::recurrent
