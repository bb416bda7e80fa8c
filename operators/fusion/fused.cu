// Elementwise (vertical) fusion: several operators in one pass over memory.
// compiler/passes/fuse_elementwise.h emits them.
#include "framework/alignment.h"
#include "operators/common/internal.h"
#include "operators/fusion/fusion.h"
#include "operators/fusion/generated_map.h"
#include "operators/math/formula.h"

namespace lodflow {
namespace {

struct FusedBase : Operator {
  using Operator::Operator;
  Fusion fusion = Fusion::Decode(RequiredAttr<std::vector<int64_t>>("code", "A Fusion."));
  Names types = RequiredAttr<Names>("types", "The operators that it stands for.");
  GeneratedMap generated;

  template <class T>
  using Operands = std::array<Operand<T>, kMaxOperands>;

  // They have no data yet.
  template <class T>
  Operands<T> Stretched(Context& ctx, InputSlot x) const {
    PooledVector<Dims> shapes(x.size);
    for (int k = 0; k < x.size; ++k) shapes[k] = ctx.DimsOf(x[k]);
    const PooledVector<Broadcast> broadcasts = fusion.Broadcasts(std::move(shapes));
    Operands<T> operands;
    for (int k = 0; k < x.size; ++k) operands[k].broadcast = broadcasts[k];
    return operands;
  }

  template <class T>
  void Evaluate(Context& ctx, const Expression& expression, const Operands<T>& operands,
                std::span<T* const> outputs, int64_t count) const {
    if constexpr (kOnGpu) {
      generated.Run<T>(ctx.device(), expression, operands, outputs, count);
    } else {
      MapTiles<T>(ctx.device(), expression, operands, outputs, count);
    }
  }
};

struct Fused : FusedBase {
  using FusedBase::FusedBase;
  InputSlot x = Input("X", "The operands.", kList);
  OutputSlot out = Output("Out", "The result of the last member.");
  Names value_names = RequiredAttr<Names>("op_values", "The variable of each value, for messages.");

  void ExpectAligned(const Fusion::Member& member, const LoD& a, const LoD& b) const {
    if (const auto misalignment = Misalignment(a, b)) {
      FailToLineUp(Format("input X ('{}')", value_names[member.x]),
                   Format("input Y ('{}')", value_names[member.y]), *misalignment);
    }
  }

  // Each member does as in operators/math/binary.h.
  void InferShape(Context& ctx) const override {
    struct Value {
      Dims dims;
      const LoD* lod;  // Null if it is empty.
    };
    PooledVector<Value> values;
    values.reserve(value_names.size());
    for (int k = 0; k < x.size; ++k) {
      ctx.ExpectType(x[k], ctx.TypeOf(x));
      const auto& operand = ctx.Input<LoDTensor>(x[k]);
      values.push_back({operand.dims(), operand.lod().empty() ? nullptr : &operand.lod()});
    }
    const bool checks = !ctx.building() && !ctx.RunsFluids();
    for (const Fusion::Member& member : fusion.members) {
      Value& result = values.emplace_back(values[member.x]);
      if (member.y < 0) continue;
      const Value& y = values[member.y];
      if (checks && result.lod != nullptr && y.lod != nullptr &&
          RowsMeet(result.dims, y.dims, member.axis)) {
        ExpectAligned(member, *result.lod, *y.lod);
      }
      if (result.dims != y.dims) result.dims = Align(result.dims, y.dims, member.axis).out;
      if (result.lod == nullptr) continue;
      if (ctx.building()) result.dims[0] = kUnknown;
      if (!MayEqual(result.lod->NumRows(), result.dims[0])) result.lod = nullptr;
    }
    ctx.SetShape(out, ctx.TypeOf(x), values.back().dims);
    if (values.back().lod != nullptr) ctx.SetLoD(out, *values.back().lod);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Operands<T> operands = Stretched<T>(ctx, x);
    for (int k = 0; k < x.size; ++k) operands[k].data = ctx.Read<T>(x[k]);
    T* const result = ctx.Write<T>(out);
    Evaluate<T>(ctx, fusion.value, operands, {&result, 1}, ctx.Output<Tensor>(out)->numel());
  }
};

// It computes the values in between again, which costs less than reading them.
struct FusedGrad : FusedBase {
  using FusedBase::FusedBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  InputSlot x = Input("X", "The operands.", kList | kShapeOnly);
  InputSlot read = Input("Read", "Those whose values matter.", kList | kOptional | kMayBeUnset);
  OutputSlot dx = Output("X@GRAD", "Their gradients.", kList | kOptional);
  std::vector<int> wanted = Wanted();
  Expression gradients = fusion.GradientsOf(wanted);

  std::vector<int> Wanted() const {
    std::vector<int> named;
    for (int k = 0; k < dx.size; ++k) {
      if (!arguments()[dx.first + k].name.empty()) named.push_back(k);
    }
    return named;
  }

  void InferShape(Context& ctx) const override {
    PooledVector<Dims> shapes(x.size);
    for (int k = 0; k < x.size; ++k) shapes[k] = ctx.DimsOf(x[k]);
    fusion.AddShapes(shapes);
    // An abstract value's rows may be open where the operands' are not.
    if (!ctx.building()) ctx.ExpectShape(dout, ctx.TypeOf(x), shapes.back());
    ctx.ShareShapes(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Operands<T> operands = Stretched<T>(ctx, x);
    for (int k = 0; k < x.size; ++k) operands[k].data = ctx.ReadIfAny<T>(read[k]);
    operands[x.size].data = ctx.Read<T>(dout);

    // The terms of a sum have one and the same gradient, which may be that of Out.
    const std::vector<int>& results = gradients.results();
    const auto& given = ctx.Input<Tensor>(dout);
    PooledVector<Tensor> full(wanted.size());
    std::array<T*, kMaxOperands> outputs = {};
    bool any = false;
    for (size_t n = 0; n < wanted.size(); ++n) {
      if (!ctx.Wants(dx[wanted[n]])) continue;
      Tensor& shared = full[std::ranges::find(results, results[n]) - results.begin()];
      const Expression::Instruction& last = gradients.instructions()[results[n]];
      if (last.opcode == Opcode::kInput && last.operands[0] == x.size) shared = given;
      if (!shared.has_memory()) {
        shared = Tensor(given.dtype(), given.dims());
        outputs[n] = reinterpret_cast<T*>(shared.Allocate(ctx.device().allocator()));
        any = true;
      }
      full[n] = shared;
    }
    if (any) Evaluate<T>(ctx, gradients, operands, {outputs.data(), wanted.size()}, given.numel());

    for (size_t n = 0; n < wanted.size(); ++n) {
      const OutputSlot to = dx[wanted[n]];
      const Broadcast& broadcast = operands[wanted[n]].broadcast;
      if (broadcast.rank == 0) {
        ctx.Share(full[n], to);
      } else if (ctx.Wants(to)) {
        broadcast.SumBack(ctx.device(), full[n], ctx.WriteBytes(to));
      }
    }
  }
};

void FusedGradient(GradientMaker& g) {
  OpDesc op = {"@fused_grad",
               {{"Out@GRAD", g.OutputGradient("Out")}, {"X", g.Input("X")}},
               {{"X@GRAD", g.InputGradient("X")}},
               g.attrs()};
  const FusedGrad instance(&op);
  Names read = g.Input("X");
  for (int k = 0; k < std::ssize(read); ++k) {
    if (!instance.gradients.Reads(k)) read[k] = kEmptyName;
  }
  op.SetInput("Read", read);
  g.Add(op);
}

LODFLOW_INTERNAL_OPERATOR(fused, Fused, FusedGradient, "Elementwise operators, in one pass.");
LODFLOW_INTERNAL_KERNELS(fused, Fused, float, double);
LODFLOW_INTERNAL_OPERATOR(fused_grad, FusedGrad, NotDifferentiable, "The gradient of @fused.");
LODFLOW_INTERNAL_KERNELS(fused_grad, FusedGrad, float, double);

}  // namespace
}  // namespace lodflow
