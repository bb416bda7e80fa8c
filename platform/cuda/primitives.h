// The kernels behind the GPU's DeviceContext, whose methods of the same names describe them.
#pragma once

#include <span>

#include "platform/device_context.h"

namespace lodflow::cuda {

/// The most GEMMs or strided copies in one launch.
inline constexpr int kMaxMerged = 8;

/// A context has so many counters for last_block.h. They are zeros between kernels.
inline constexpr int kCounters = 2048;
unsigned* CountersOf(DeviceContext& device);

/// A copy of host memory that kernels can read where it lies, until the next Wait. For what is read
/// only once, that is quicker than an upload.
const void* Staged(DeviceContext& device, const void* data, int64_t bytes);

/// A GPU's architecture, as in 90. LODFLOW_CUDA_ARCHITECTURE may name an older one, whose paths the
/// GPU then takes.
int DeviceArchitecture(int device);
/// That of the library's code for a GPU, which must be the current one. It may be older still.
/// Throws if the library has none that the GPU and its driver take.
int CodeArchitecture(int device);
/// The same, as a context remembers it.
int ArchitectureOf(const DeviceContext& device);
/// Whether it runs code for sm_90a, which no later GPU does.
bool IsHopper(const DeviceContext& device);

/// Returns any host memory that must last until the copies are done. They are one chunk of a
/// dependent launch, which `follows` another or not.
Buffer CopyRanges(DeviceContext& device, std::span<const CopyRange> ranges, bool follows = false);
void CopyStrided(DeviceContext& device, std::span<const StridedCopy> copies);
void Fill(DeviceContext& device, DataType type, void* to, int64_t count, const void* element);
void Add(DeviceContext& device, DataType type, const void* a, const void* b, void* out,
         int64_t count);
void SumAxis(DeviceContext& device, DataType type, const void* in, AxisSplit axis, double scale,
             void* out);
/// MergeRows, or without `merged_ids` AddRows.
void ScatterRows(DeviceContext& device, const RowScatter& scatter, int64_t* merged_ids, void* out);

/// Whether a GEMM would take less time than a call of cuBLAS, which may round its operands or not.
bool IsSmall(const Product& gemm, bool may_round);
/// Here a null `a` is a matrix of ones.
void MultiplySmall(DeviceContext& device, std::span<const Product> gemms);
/// The same for a larger GEMM in TF32, which needs Ampere's tensor cores. One that shares its
/// launch may be larger still, since together they fill the GPU.
bool SuitsTf32Group(const Product& gemm, bool shares_launch);
void MultiplyTf32Group(DeviceContext& device, std::span<const Product> gemms);
/// The same for BFloat16x3 operands, if IsHopper.
bool SuitsSplitGroup(const Product& gemm, bool shares_launch);
void MultiplySplitGroup(DeviceContext& device, std::span<const Product> gemms);
/// Applies the bias and the activation of a GEMM to its sums. Those are in c, unless their type is
/// wider than its own. They are then in `sums`, as [batch, m, n], and not yet added to c.
void RunEpilogue(DeviceContext& device, const Product& gemm, const void* sums);

}  // namespace lodflow::cuda
