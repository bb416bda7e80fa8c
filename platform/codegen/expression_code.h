// An Expression as numbers, to be an attribute, and as source, to be part of a kernel.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "platform/expression.h"

namespace lodflow {

/// Appends to `words`.
void Encode(const Expression& expression, std::vector<int64_t>& words);
/// Takes what Encode wrote from the front of `words`.
Expression DecodeExpression(std::span<const int64_t>& words);

/// CUDA statements over a type `T`, which declare v0, v1, ... They read input k as the text
/// inputs[k], and at their end assign result k to outputs[k], unless that is empty. They call the
/// functions of platform/codegen/cuda/runtime_math.h unqualified, so an inner namespace may hide
/// some.
std::string PrintStatements(const Expression& expression, std::span<const std::string> inputs,
                            std::span<const std::string> outputs);

}  // namespace lodflow
