//   [[a, b, c], [], [d, e]]   gives   [[0, 1, 2], [], [0, 1]]
#include <bit>

#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

LODFLOW_DEVICE int CountBits(unsigned word) {
#ifdef __CUDACC__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

struct SequencePositions : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.", kShapeOnly);
  InputSlot skip = Input("Skip", "bool [T, 1]: rows that are not counted, and get -1.", kOptional);
  OutputSlot out = Output("Out", "int64 [T, 1], with X's LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x, skip}); }

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    if (ctx.Has(skip)) {
      ctx.ExpectShape(skip, DataType::kBool, {ctx.DimsOf(x)[0], 1});
      ctx.ExpectAligned(skip, x);
    }
    ctx.SetShape(out, DataType::kInt64, {ctx.DimsOf(x)[0], 1});
    ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    if (!ctx.Has(skip)) return Write(ctx.device(), ctx.LoDOf(x), ctx.Write<int64_t>(out));
    Count(ctx.device(), ctx.LoDOf(x), ctx.Read<bool>(skip), ctx.Write<int64_t>(out));
  }

  // The team takes a row each, and a word has a bit for each of those that counts.
  static void Count(DeviceContext& device, const LoD& lod, const bool* skipped,
                    int64_t* positions) {
    const Sequences sequences = SequencesOn(device, lod);
    ForEachRow(
        device, sequences.count, lod.NumRows() / (sequences.count + 1) + 1,
        LODFLOW_LAMBDA(int64_t s, Team team) {
          const int64_t end = sequences.offsets[s + 1];
          int64_t before = 0;
          for (int64_t first = sequences.offsets[s]; first < end; first += Team::kSize) {
            const int64_t row = first + team.lane;
            const unsigned own = row < end && !skipped[row] ? 1U << team.lane : 0,
                           all = team.Sum(own);
            if (row < end) positions[row] = own != 0 ? before + CountBits(all & (own - 1)) : -1;
            before += CountBits(all);
          }
        });
  }

  static void Write(DeviceContext& device, const LoD& lod, int64_t* positions) {
    ForEachPosition(
        device, lod, 1, 1,
        LODFLOW_LAMBDA(const Position& p) { positions[p.row] = p.row - p.begin; });
  }
};

LODFLOW_OPERATOR(sequence_positions, SequencePositions, NoGradient,
                 "The position of each row in its last-level sequence, from 0.");
LODFLOW_KERNELS(sequence_positions, SequencePositions, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
