// The CUDA source of a cell's kernels, for NVRTC.
#pragma once

#include <map>
#include <string>

#include "operators/recurrent/engine/job.h"

namespace lodflow::recurrent {

std::string SourceOf(const CellCode& code, const KernelKey& key, const Specialization& known);

/// What all of these jobs have in common.
Specialization SpecializationOf(std::span<const Job> jobs);

/// Those that a generated cell needs for batches of any shape, on an architecture such as 90. A
/// built-in cell has the same ones in the library.
std::map<KernelKey, std::string> SourcesOf(const CellCode& code, int units, Precision precision,
                                           int architecture);

/// Whether the registers of grid_kernel.h can hold a tile of each matrix.
bool SuitsGrid(const CellCode& code);

}  // namespace lodflow::recurrent
