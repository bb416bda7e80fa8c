// Whole tensors from rank to rank. The operators override Run, so that all ranks use the run's
// device, even where one of them happens to have its input on the host.
#pragma once

#include "framework/context.h"
#include "platform/distributed/process_group.h"

namespace lodflow {

void ExpectSummable(const Context& ctx, InputSlot slot);
/// Throws unless every rank has this type and shape.
void ExpectAlikeOnAllRanks(DataType dtype, const Dims& dims);

/// A copy in new memory on the run's device, with the LoD.
LoDTensor CopyOnDevice(Context& ctx, const LoDTensor& tensor);
LoDTensor SumOverRanks(Context& ctx, const LoDTensor& tensor);

/// Where the rows of each rank start among those of all, and where the last end.
ProcessGroup::Numbers RowOffsets(int64_t rows);
/// The rows of all ranks, where this rank's go at its offset.
Tensor GatherRows(Context& ctx, const Tensor& mine, const ProcessGroup::Numbers& offsets);

}  // namespace lodflow
