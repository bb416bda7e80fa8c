// What a file of Paddle 2 says only by its version and its declarations. An operator whose meaning
// depends on that declares one of these attributes, and gets it when the file is read.
#pragma once

#include <string_view>

#include "framework/program.h"

namespace lodflow {

/// The version that wrote the operator, as files have it: 2.6.2 is 2006002.
inline constexpr std::string_view kPaddleVersion = "paddle_version";
/// The slots that hold scalars with no axes, where lodflow has tensors of the shape [1].
inline constexpr std::string_view kScalarInputs = "scalar_inputs";

inline constexpr int kPaddle20 = 2'000'000;
/// The first version whose scalars have no axes.
inline constexpr int kPaddle25 = 2'005'000;
inline constexpr int kPaddle26 = 2'006'000;

/// 0 if the program's file names none. A development build of Paddle 2 names none either, and
/// counts as 2.5.
int PaddleVersionOf(const ProgramDesc& program);

/// The slots of an operator of `block` whose variables Paddle declared with no axes.
Names ScalarInputsOf(const ProgramDesc& program, int block, const OpDesc& op);

/// Those of the two attributes that the file implies for an operator, if it declares them.
OpDesc::Attributes ImpliedAttributes(const ProgramDesc& program, int block, const OpDesc& op);

}  // namespace lodflow
