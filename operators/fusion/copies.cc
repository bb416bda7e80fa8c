// compiler/passes/fuse_copies.h emits the operator.
#include "operators/fusion/copies.h"

#include <bit>
#include <cstring>

#include "operators/common/internal.h"

namespace lodflow {
namespace {

using Words = std::array<int64_t, sizeof(StridedBlock) / sizeof(int64_t)>;

template <class Word>
void CopyBlock(const StridedBlock& block, const std::byte* source, std::byte* target) {
  static constexpr Word kZero = 0;
  const auto [from_first, from_step, from_pitch] = block.from;
  const auto [to_first, to_step, to_pitch] = block.to;
  const Word* from = source != nullptr ? reinterpret_cast<const Word*>(source) : &kZero;
  Word* to = reinterpret_cast<Word*>(target);
  const int64_t columns = block.columns;
  for (int64_t i = 0; i < block.rows; ++i) {
    const Word* in = from + from_first + i * from_pitch;
    Word* out = to + to_first + i * to_pitch;
    if (from_step == 1 && to_step == 1 && columns >= 8) {
      std::memcpy(out, in, columns * sizeof(Word));
    } else {
      for (int64_t j = 0; j < columns; ++j)
        std::memcpy(out + j * to_step, in + j * from_step, sizeof(Word));
    }
  }
}

struct Copy : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The sources, in the shapes that the pass saw.", kList);
  OutputSlot out = Output("Out", "The result.");
  Dims shape = Dims(RequiredAttr<std::vector<int64_t>>("shape", "Its shape."));
  std::vector<StridedBlock> blocks =
      DecodeBlocks(RequiredAttr<std::vector<int64_t>>("blocks", "StridedBlocks that fill it."));
  bool is_view = blocks.size() == 1 && blocks[0].source >= 0 && blocks[0].rows == 1 &&
                 (blocks[0].from.step == 1 || blocks[0].columns == 1);

  void InferShape(Context& ctx) const override { ctx.SetShape(out, ctx.TypeOf(x), shape); }

  void Compute(Context& ctx) const {
    if (is_view) {
      const StridedBlock& run = blocks[0];
      Tensor flat = ctx.Input<Tensor>(x[run.source]);
      flat.Resize({flat.numel()});
      *ctx.Output<Tensor>(out) =
          flat.Slice(run.from.first, run.from.first + run.columns).Resize(shape);
      return;
    }
    const int64_t size = SizeOf(ctx.TypeOf(x));
    const auto copy = size == 4   ? CopyBlock<uint32_t>
                      : size == 8 ? CopyBlock<uint64_t>
                      : size == 2 ? CopyBlock<uint16_t>
                                  : CopyBlock<uint8_t>;
    std::byte* result = ctx.WriteBytes(out);
    for (const StridedBlock& block : blocks)
      copy(block, block.source >= 0 ? ctx.ReadBytes(x[block.source]) : nullptr, result);
  }
};
LODFLOW_INTERNAL_OPERATOR(copy, Copy, NotDifferentiable,
                          "Slices, transposes and the like, as one operator, on the CPU.");

}  // namespace

std::vector<int64_t> Encode(std::span<const StridedBlock> blocks) {
  std::vector<int64_t> words;
  for (const StridedBlock& block : blocks) {
    const auto own = std::bit_cast<Words>(block);
    words.insert(words.end(), own.begin(), own.end());
  }
  return words;
}

std::vector<StridedBlock> DecodeBlocks(const std::vector<int64_t>& words) {
  std::vector<StridedBlock> blocks(words.size() / Words().size());
  if (!blocks.empty()) std::memcpy(blocks.data(), words.data(), blocks.size() * sizeof(Words));
  return blocks;
}

}  // namespace lodflow
