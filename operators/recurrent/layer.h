// An operator made of one recurrent layer, or of two that run side by side. A layer has:
//
//   void InferShape(Context&) const;
//   template <class T> Job Start(Context&) const;                 Binds its cell.
//   template <class T> void Finish(Context&, const Job&) const;   Queues the later sums and GEMMs.
#pragma once

#include <string>

#include "operators/common/pair_member.h"
#include "operators/recurrent/engine/engine.h"

namespace lodflow::recurrent {

/// `count` × `size`, which may be unknown.
inline int64_t Times(int64_t count, int64_t size) { return size < 0 ? kUnknown : count * size; }

/// c[m, n] = aᵀ · b, over `rows` rows: the gradient of a matrix for all steps at once.
inline void WeightGradient(Context& ctx, DataType type, int64_t rows, const Columns& a,
                           const Columns& b, void* c) {
  ctx.device().Multiply({.type = type,
                         .m = a.width,
                         .n = b.width,
                         .k = rows,
                         .a = a.data,
                         .transpose_a = true,
                         .b = b.data,
                         .c = c,
                         .a_pitch = a.pitch,
                         .b_pitch = b.pitch});
}

/// Takes a gradient job's last operands one step further, and adds the result to `to`.
inline void AddInitialStateGradient(Context& ctx, const Job& job, void* to) {
  Product gemm = job.GemmOf(0);
  gemm.m = std::ssize(job.lod.last()) - 1;
  gemm.a = job.last_operand.data;
  gemm.c = to;
  gemm.accumulate = true;
  ctx.device().Multiply(gemm);
}

class Layer : public PairMember {
 public:
  using PairMember::PairMember;

  template <class T>
  void Finish(Context& /*ctx*/, const Job& /*job*/) const {}

 protected:
  /// Any result may be unwanted.
  OutputSlot Output(const std::string& name, std::string_view doc, unsigned flags = 0) {
    return PairMember::Output(name, doc, flags | kOptional);
  }
  InputSlot GradientIn(const std::string& name, unsigned flags = 0) {
    return Input(GradientName(name), "The gradient of " + name + ".",
                 flags | kOptional | kUnsetIsZero);
  }
  OutputSlot GradientOut(const std::string& name, unsigned flags = 0) {
    return Output(GradientName(name), "The gradient of " + name + ".", flags);
  }

  static constexpr std::array<std::string_view, 4> kActivations = {"identity", "sigmoid", "tanh",
                                                                   "relu"};
  Activation ActivationAttr(const std::string& name, Activation fallback, std::string_view doc) {
    const std::string value = Attr(name, std::string(kActivations[static_cast<int>(fallback)]),
                                   Format("{} One of {}.", doc, Join(kActivations)));
    const auto* found = std::ranges::find(kActivations, value.empty() ? kActivations[0] : value);
    LODFLOW_CHECK(found != kActivations.end(), "attribute {} is '{}'; it must be one of {}", name,
                  value, Join(kActivations));
    return static_cast<Activation>(found - kActivations.begin());
  }

  /// Checks an input if it is there.
  static void ExpectIfAny(Context& ctx, InputSlot slot, DataType dtype, const Dims& dims) {
    if (ctx.Has(slot)) ctx.ExpectShape(slot, dtype, dims);
  }
  static void ShapeGradient(Context& ctx, InputSlot of, OutputSlot gradient) {
    if (ctx.Wants(gradient)) ctx.ShareShape(of, gradient);
  }

  /// Memory for a gradient job's last operands, for AddInitialStateGradient.
  template <class T>
  static Columns LastOperands(Context& ctx, const Job& job) {
    const int64_t count = (std::ssize(job.lod.last()) - 1) * job.OperandWidth(0);
    T* operands = ctx.Scratch<T>(count);
    ctx.device().Zero(operands, count * sizeof(T));
    return Whole(operands, job.OperandWidth(0));
  }
};

inline namespace LODFLOW_TARGET {

template <class Kind, int kCount>
struct Layers : Pairable<Kind, kCount> {
  explicit Layers(const OpDesc* desc) : Pairable<Kind, kCount>(desc), narrowing(desc) {}
  Narrowing narrowing;

  template <class T>
  void Compute(Context& ctx) const {
    std::array<Job, kCount> jobs;
    for (int i = 0; i < kCount; ++i) jobs[i] = this->members[i].template Start<T>(ctx);
    RunJobs(ctx.device(), jobs, narrowing);
    GroupedLaunch(ctx.device(), [&] {
      for (int i = 0; i < kCount; ++i) this->members[i].template Finish<T>(ctx, jobs[i]);
    });
  }
};
template <class Kind>
using Single = Layers<Kind, 1>;
template <class Kind>
using Pair = Layers<Kind, 2>;

}  // namespace LODFLOW_TARGET
}  // namespace lodflow::recurrent

#define LODFLOW_LAYER(type, Forward, Backward, doc) \
  LODFLOW_DIFFERENTIABLE(type, Single<Forward>, Single<Backward>, doc)

#define LODFLOW_PAIR(type, Kind)                                                                   \
  LODFLOW_OPERATOR(type##_pair, Pair<Kind>, NotDifferentiable, "Two of " #type ", side by side."); \
  LODFLOW_KERNELS(type##_pair, Pair<Kind>, float, double)
