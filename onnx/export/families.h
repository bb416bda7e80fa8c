// The table of translations, which has a part in the file of each family.
#pragma once

#include "onnx/export/call.h"

namespace lodflow::onnx::exporting {

Translations Activations();
Translations Arithmetic();
Translations Constants();
Translations Crfs();
Translations DenseLayers();
Translations FluidLayers();
Translations Reductions();
Translations Scans();
Translations SequenceLayers();
Translations SequenceMoves();
Translations TensorMoves();
Translations TorchLayers();
Translations Windows();

}  // namespace lodflow::onnx::exporting
