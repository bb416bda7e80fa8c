#pragma once

#include "operators/scan/segment_code.h"
#include "operators/scan/tile.h"

namespace lodflow::scan {

/// Runs the last phase of a float32 tile as threaded code.
void RunThreaded(const TileWork& work, const SegmentCode& code);

}  // namespace lodflow::scan
