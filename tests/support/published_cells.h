// Recurrent cells from the literature, each written from primitive operators.
#pragma once

#include "tests/support/loop_writer.h"

namespace lodflow::test {

Names PublishedCells();

/// The cell of that name, with `width` units, over inputs of another width.
LoopProgram PublishedCell(const std::string& name, int64_t width, const LoopForm& form,
                          LoopWriter::Start start, const std::vector<Lengths>& batches);

}  // namespace lodflow::test
