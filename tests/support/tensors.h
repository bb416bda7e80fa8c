// Tensors written as nested brackets, and their comparison.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "framework/lod_tensor.h"

namespace lodflow::test {

inline constexpr DataType kBool = DataType::kBool;
inline constexpr DataType kInt32 = DataType::kInt32;
inline constexpr DataType kInt64 = DataType::kInt64;
inline constexpr DataType kFloat32 = DataType::kFloat32;
inline constexpr DataType kFloat64 = DataType::kFloat64;

/// A tensor with no LoD, whose rank is the depth of the lists.
LoDTensor Dense(std::string_view lists, DataType dtype = kFloat64);
/// A flat list, as one column.
LoDTensor Column(std::string_view list, DataType dtype = kFloat64);
/// Sequences whose rows are numbers, or lists.
LoDTensor Seqs(std::string_view lists, DataType dtype = kFloat64);
/// Sequences of sequences.
LoDTensor Nested(std::string_view lists, DataType dtype = kFloat64);

LoDTensor FromDoubles(const std::vector<double>& values, DataType dtype, const Dims& dims,
                      const LoD& lod = {});
std::vector<double> ToDoubles(const LoDTensor& tensor);
LoDTensor As(DataType dtype, const LoDTensor& tensor);
/// Values in [-1, 1).
LoDTensor Noise(const Dims& dims, uint64_t seed, const LoD& lod = {});

/// Empty if type, shape and LoD are equal and each value is within `tolerance` × (1 + |value|);
/// else it says how they differ.
std::string Difference(const LoDTensor& actual, const LoDTensor& expected, double tolerance = 1e-5);

}  // namespace lodflow::test

#define EXPECT_TENSOR(...) EXPECT_EQ(::lodflow::test::Difference(__VA_ARGS__), "")
