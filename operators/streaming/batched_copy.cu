// `@copy` for each example of a batch, on either device. See compiler/streaming/batching.h.
#include "operators/common/internal.h"
#include "operators/fusion/copies.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

template <class T>
struct BoundBlock {
  StridedBlock block;
  const T* source;  // Null for zeros.
  int64_t pitch;    // To the next example.
};

struct BatchedCopy : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The sources, with one example after another.", kList);
  InputSlot like = Input("Like", "A row for each example.", kShapeOnly);
  OutputSlot out = Output("Out", "The results, one after another on axis 0.");
  Dims shape = Dims(RequiredAttr<std::vector<int64_t>>("shape", "That of one result."));
  std::vector<int64_t> pitches = RequiredAttr<std::vector<int64_t>>(
      "pitches", "The elements of an example in each source, or 0 if all share it.");
  std::vector<StridedBlock> blocks =
      DecodeBlocks(RequiredAttr<std::vector<int64_t>>("blocks", "StridedBlocks that fill one."));

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), shape.With(0, Dims{ctx.DimsOf(like)[0], shape[0]}.Product()));
  }

  template <class T>
  void Compute(Context& ctx) const {
    PooledVector<BoundBlock<T>> list;
    list.reserve(blocks.size());
    for (const StridedBlock& block : blocks) {
      const bool zeros = block.source < 0;
      list.push_back({block, zeros ? nullptr : ctx.Read<T>(x[block.source]),
                      zeros ? 0 : pitches[block.source]});
    }
    const BoundBlock<T>* bound = ctx.Upload(list);
    const int64_t count = std::ssize(blocks), size = shape.Product();
    T* result = ctx.Write<T>(out);
    ForEachRow(
        ctx.device(), ctx.DimsOf(like)[0] * count, size / count + 1,
        LODFLOW_LAMBDA(int64_t item, Team team) {
          const int64_t example = item / count;
          const BoundBlock<T> own = bound[item % count];
          const StridedBlock& b = own.block;
          for (int64_t i = 0; i < b.rows; ++i) {
            T* __restrict__ to = result + example * size + b.to.first + i * b.to.pitch;
            if (own.source == nullptr) {
              for (int64_t j = team.lane; j < b.columns; j += Team::kSize) to[j * b.to.step] = T();
              continue;
            }
            const T* from = own.source + example * own.pitch + b.from.first + i * b.from.pitch;
            if (b.from.step == 1 && b.to.step == 1 && b.columns >= 8) {
              for (int64_t j = team.lane; j < b.columns; j += Team::kSize) to[j] = from[j];
            } else {
              for (int64_t j = team.lane; j < b.columns; j += Team::kSize)
                to[j * b.to.step] = from[j * b.from.step];
            }
          }
        });
  }
};

LODFLOW_INTERNAL_OPERATOR(batched_copy, BatchedCopy, NotDifferentiable,
                          "Slices, transposes and the like, of each example of a batch.");
LODFLOW_INTERNAL_KERNELS(batched_copy, BatchedCopy, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
