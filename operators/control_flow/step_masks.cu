#include "operators/common/internal.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

// In a loop, each dropout draws a stream in each step, and numbers its rows in the table's order.
struct StepMasks : Operator {
  using Operator::Operator;
  InputSlot like = Input("Like", "The loop's sequences.", kShapeOnly);
  InputSlot table = Input("RankTable", "Their rank table.", kShapeOnly);
  OutputSlot out =
      Output("Out", "The factors of each dropout, in the declared type and width.", kList);
  std::vector<double> chances = Attr("chances", std::vector<double>(), "Of a factor of 0.");
  std::vector<double> factors = Attr("factors", std::vector<double>(), "Otherwise.");
  bool reverse = Attr("reverse", false, "Whether sequences run from their last row.");
  bool fixed = Attr("fix_seed", false, "Whether every step of every run draws the same stream.");
  int64_t seed = Attr("seed", int64_t{0}, "For fix_seed.");

  bool IsRandom() const override { return !fixed; }

  void InferShape(Context& ctx) const override {
    for (int i = 0; i < out.size; ++i) {
      const VarDesc& mask = *ctx.Declaration(out[i]);
      ctx.SetShape(out[i], mask.dtype, mask.dims.With(0, ctx.DimsOf(like)[0]));
      ctx.SetLoD(out[i], ctx.LoDOf(like));
    }
  }

  template <class Unused>
  void Compute(Context& ctx) const {
    const auto& ranks = ctx.Input<RankTable>(table);
    PooledVector<RandomStream> streams(ranks.MaxLength() * out.size);
    for (RandomStream& stream : streams)
      stream = fixed ? RandomStream{0}.Fork(seed) : ctx.NextRandom();
    const Draws draws = {ctx.Upload(streams), ctx.Upload(ranks.Positions()), out.size, reverse};
    for (int i = 0; i < out.size; ++i) {
      ctx.Output<Tensor>(out[i])->dtype() == DataType::kFloat32 ? Draw<float>(ctx, draws, i)
                                                                : Draw<double>(ctx, draws, i);
    }
  }

  struct Draws {
    const RandomStream* streams;
    const int64_t* positions;
    int masks;
    bool reverse;
  };

  template <class T>
  void Draw(Context& ctx, Draws draws, int i) const {
    const auto threshold = static_cast<uint64_t>(chances[i] * 0x1p63);
    const T factor = factors[i];
    const int64_t width = ctx.Output<Tensor>(out[i])->dims().Around(0).inner;
    T* mask = ctx.Write<T>(out[i]);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(like), width, 4, LODFLOW_LAMBDA(const Position& p) {
          const int64_t step = draws.reverse ? p.end - 1 - p.row : p.row - p.begin;
          const RandomStream random = draws.streams[step * draws.masks + i];
          const int64_t first = draws.positions[p.sequence] * width;
          for (int64_t j = p.first; j < p.last; ++j) {
            mask[p.row * width + j] = (random.Bits(first + j) / 2 >= threshold) * factor;
          }
        });
  }
};

LODFLOW_INTERNAL_OPERATOR(step_masks, StepMasks, NoGradient,
                          "The masks that a loop's dropouts would draw.");
LODFLOW_INTERNAL_KERNELS(step_masks, StepMasks, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
