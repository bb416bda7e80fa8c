// Operators register themselves:
//
//   LODFLOW_OPERATOR(scale, Scale, PlainGradient, "Multiplies by a constant.");
//   LODFLOW_KERNELS(scale, Scale, float, double);
//
// The work is done by one of:
//   template <class T> void Compute(Context&) const   a kernel for each listed type and device
//   void Compute(Context&) const                      one kernel, over DeviceContext's primitives
//   void Run(Context&) const override                 no kernel: the operator moves variables
#pragma once

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "framework/context.h"
#include "framework/decomposition.h"
#include "framework/gradient.h"
#include "framework/operator.h"

namespace lodflow {

using Kernel = void (*)(const Operator&, Context&);
using OperatorFactory = std::unique_ptr<Operator> (*)(const OpDesc*);

/// An operator as compiled for one kind of device.
struct Implementation {
  OperatorFactory create = nullptr;
  std::array<Kernel, kNumDataTypes> kernels = {};
};

struct OpInfo {
  /// The slots and attributes.
  Schema schema() const { return cpu.create(nullptr)->schema(); }

  std::string type;
  /// Whether it is part of lodflow, and not of a plug-in or of the user's program.
  bool built_in = false;
  std::string_view doc;
  GradientFunction gradient = nullptr;
  Implementation cpu;
  /// Filled in when the CUDA library loads.
  Implementation cuda;
  /// Serves every type and device.
  Kernel portable_kernel = nullptr;
  bool has_kernel = false;
};

/// Null if there is no such operator.
const OpInfo* FindOperator(std::string_view type);
/// Throws if there is no such operator.
const OpInfo& OperatorInfo(std::string_view type);
/// Sorted.
Names OperatorTypes();

// A plug-in's operator may be the namesake of a built-in one. It then takes that one's place in
// what the user writes, so that a new built-in operator breaks no plug-in. The passes must not
// mistake one for the other, so in their programs both have a qualified type: "plugin::clip" and
// "lodflow::clip". A pass that sees the type "clip" can therefore rely on what it means.

/// The type that a pass emits to get the built-in operator of this name.
std::string BuiltInType(std::string_view name);
/// The type of the operator that a user means by this name. Canonicalize applies it.
std::string UserType(std::string_view name);
/// The name in a type, without a qualifier.
std::string_view Unqualified(std::string_view type);
bool IsBuiltIn(std::string_view type);
/// Whether it is one of the operators that only passes emit (operators/common/internal.h).
inline bool IsInternal(std::string_view type) { return type.starts_with('@'); }

/// The operator that `desc` describes. Throws if a slot or attribute is missing, unknown or wrong.
std::unique_ptr<Operator> Instantiate(const OpDesc& desc);

/// Loads a shared library of operators.
void LoadPlugin(const std::string& path);

namespace detail {

bool Register(OpInfo info);
bool RegisterKernels(std::string_view type, bool built_in, bool cuda,
                     const Implementation& implementation);

template <class Op>
std::unique_ptr<Operator> Create(const OpDesc* desc) {
  return std::make_unique<Op>(desc);
}

template <class Op>
bool RegisterOperator(std::string_view type, bool built_in, GradientFunction gradient,
                      std::string_view doc) {
  OpInfo info = {std::string(type), built_in, doc, gradient, {Create<Op>}};
  if constexpr (requires(const Op& op, Context& ctx) { op.Compute(ctx); }) {
    info.portable_kernel = [](const Operator& op, Context& ctx) {
      static_cast<const Op&>(op).Compute(ctx);
    };
    info.has_kernel = true;
  }
  return Register(std::move(info));
}

template <class Op, class T>
void ComputeAs(const Operator& op, Context& ctx) {
  static_cast<const Op&>(op).template Compute<T>(ctx);
}

template <class Op, class... Ts>
Implementation Implement() {
  Implementation implementation = {Create<Op>};
  ((implementation.kernels[static_cast<int>(kTypeOf<Ts>)] = ComputeAs<Op, Ts>), ...);
  return implementation;
}

}  // namespace detail
}  // namespace lodflow

// The build defines LODFLOW_BUILT_IN for the sources of lodflow's own libraries.
#ifdef LODFLOW_BUILT_IN
#define LODFLOW_IS_BUILT_IN true
#else
#define LODFLOW_IS_BUILT_IN false
#endif

// LODFLOW_OPERATOR(type, Struct, gradient, doc) registers the schema, and LODFLOW_KERNELS(type,
// Struct, types...) the kernels. Put both, and the struct, in an unnamed namespace. The kernel's
// type is that of the first input that is not a kHostValue, or else of the first output.
#ifdef __CUDACC__
#define LODFLOW_IS_CUDA true
#define LODFLOW_OPERATOR(type, Op, gradient, doc) \
  [[maybe_unused]] const ::lodflow::GradientFunction type##_operator = gradient
#else
#define LODFLOW_IS_CUDA false
#define LODFLOW_OPERATOR(type, Op, gradient, doc) \
  const bool type##_operator =                    \
      ::lodflow::detail::RegisterOperator<Op>(#type, LODFLOW_IS_BUILT_IN, gradient, doc)
#endif

#define LODFLOW_KERNELS(type, Op, ...)                                                \
  const bool type##_kernels =                                                         \
      ::lodflow::detail::RegisterKernels(#type, LODFLOW_IS_BUILT_IN, LODFLOW_IS_CUDA, \
                                         ::lodflow::detail::Implement<Op, __VA_ARGS__>())

// Registers `<type>_grad`, with a kernel for each of the types, if any are listed.
#define LODFLOW_GRADIENT(type, Op, ...)                                                         \
  LODFLOW_OPERATOR(type##_grad, Op, ::lodflow::NotDifferentiable, "The gradient of " #type ".") \
  __VA_OPT__(; LODFLOW_KERNELS(type##_grad, Op, __VA_ARGS__))

// The usual case: an operator and its gradient, which both have kernels for float and double.
#define LODFLOW_DIFFERENTIABLE(type, Op, GradientOp, doc)    \
  LODFLOW_OPERATOR(type, Op, ::lodflow::PlainGradient, doc); \
  LODFLOW_KERNELS(type, Op, float, double);                  \
  LODFLOW_GRADIENT(type, GradientOp, float, double)
