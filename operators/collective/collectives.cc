// The gradients are those of the sum of all ranks' losses.
#include "framework/registry.h"
#include "operators/collective/exchanges.h"

namespace lodflow {
namespace {

template <bool kIsGradient>
struct AllReduce : Operator {
  using Operator::Operator;
  InputSlot x = Input(kIsGradient ? "Out@GRAD" : "X", "Numbers, in one shape on all ranks.");
  OutputSlot out = Output(kIsGradient ? "X@GRAD" : "Out", "Their sums, with this rank's LoD.");

  void InferShape(Context& ctx) const override {
    ExpectSummable(ctx, x);
    ctx.ShareShape(x, out);
  }

  void Run(Context& ctx) const override {
    ctx.Find(out)->Set(SumOverRanks(ctx, ctx.Input<LoDTensor>(x)));
  }
};

LODFLOW_OPERATOR(all_reduce, AllReduce<false>, PlainGradient,
                 "Sums a tensor over all ranks. A process that has no distributed model is the "
                 "only rank.");
LODFLOW_GRADIENT(all_reduce, AllReduce<true>);

struct Rooted : Operator {
  using Operator::Operator;
  int root = Attr("root", 0, "The rank whose tensor all get.");
};

struct Broadcast : Rooted {
  using Rooted::Rooted;
  InputSlot x = Input("X", "A tensor of one shape on all ranks.");
  OutputSlot out = Output("Out", "The root's values, with this rank's LoD.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  void Run(Context& ctx) const override {
    ProcessGroup& ranks = ProcessGroup::Get();
    LODFLOW_CHECK(root >= 0 && root < ranks.size(), "root is {}, but the ranks are 0 to {}", root,
                  ranks.size() - 1);
    ExpectAlikeOnAllRanks(ctx.TypeOf(x), ctx.DimsOf(x));
    DeviceContext& device = ctx.device();
    LoDTensor copy = CopyOnDevice(ctx, ctx.Input<LoDTensor>(x));
    ranks.On(device).Broadcast(device, copy.Allocate(device.allocator()), copy.bytes(), root);
    ctx.Find(out)->Set(std::move(copy));
  }
};

struct BroadcastGrad : Rooted {
  using Rooted::Rooted;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "Its sum over all ranks on the root, and zeros elsewhere.");

  void InferShape(Context& ctx) const override {
    ExpectSummable(ctx, dout);
    ctx.ShareShape(dout, dx);
  }

  void Run(Context& ctx) const override {
    ctx.Find(dx)->Set(SumOverRanks(ctx, ctx.Input<LoDTensor>(dout)));
    if (ProcessGroup::Get().rank() != root) ctx.WriteZeroBytes(dx);
  }
};

LODFLOW_OPERATOR(broadcast, Broadcast, PlainGradient, "Gives every rank the tensor of one.");
LODFLOW_GRADIENT(broadcast, BroadcastGrad);

struct AllGather : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Rows or sequences. Only their number may differ between ranks.");
  OutputSlot out = Output("Out", "Those of rank 0, then those of rank 1, and so on.");

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(ctx.DimsOf(x).rank() > 0, "{} has no rows", ctx.Name(x));
    ctx.ShareShape(x, out, ctx.DimsOf(x).With(0, kUnknown));
  }

  void Run(Context& ctx) const override {
    const auto& mine = ctx.Input<LoDTensor>(x);
    for (const ProcessGroup::Numbers& levels :
         ProcessGroup::Get().Exchange(ProcessGroup::Numbers{mine.NumLevels()})) {
      LODFLOW_CHECK(levels[0] == mine.NumLevels(), "{} has {} LoD levels, and {} on another rank",
                    ctx.Name(x), mine.NumLevels(), levels[0]);
    }
    ExpectAlikeOnAllRanks(mine.dtype(), mine.dims().With(0, kUnknown));
    const Tensor rows = GatherRows(ctx, mine, RowOffsets(mine.dims()[0]));
    ctx.Find(out)->Set(LoDTensor(GatherLoD(mine.lod()), rows));
  }

  static LoD GatherLoD(const LoD& mine) {
    LoDBuilder all(mine.NumLevels());
    for (int level = 0; level < mine.NumLevels(); ++level) {
      for (const ProcessGroup::Numbers& offsets : ProcessGroup::Get().Exchange(mine[level])) {
        for (size_t i = 1; i < offsets.size(); ++i)
          all.AddLength(level, offsets[i] - offsets[i - 1]);
      }
    }
    return all.Build();
  }
};

struct AllGatherGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "This rank's rows of its sum over all ranks.");

  void InferShape(Context& ctx) const override {
    ExpectSummable(ctx, dout);
    ctx.ShareShape(x, dx);
  }

  void Run(Context& ctx) const override {
    const ProcessGroup::Numbers offsets = RowOffsets(ctx.DimsOf(x)[0]);
    ctx.ExpectShape(dout, ctx.TypeOf(x), ctx.DimsOf(x).With(0, offsets.back()));
    const int rank = ProcessGroup::Get().rank();
    const LoDTensor sum = SumOverRanks(ctx, ctx.Input<LoDTensor>(dout));
    InferShape(ctx);
    ctx.Share(sum.Slice(offsets[rank], offsets[rank + 1]), dx);
  }
};

LODFLOW_OPERATOR(all_gather, AllGather, PlainGradient,
                 "Gives every rank the sequences, or the rows, of all ranks.");
LODFLOW_GRADIENT(all_gather, AllGatherGrad);

}  // namespace
}  // namespace lodflow
