// From a program to an ONNX model; see docs/onnx_export.md.
//
//   WriteFile("tagger.onnx", Serialize(Export(InferenceProgram(program, {}, {"best"}), values)));
//
// The graph takes and gives padded sequences, but inside it a batch is rows and lengths, as it is
// in a run (ragged.h). Most operators therefore become their ONNX namesakes, and see no padding.
#pragma once

#include "onnx/graph.h"

namespace lodflow::onnx {

/// `program` is an InferenceProgram (compiler/passes/pruning.h), and `parameters` are on the CPU.
/// If anything has no translation, the error lists all of it.
ModelFile Export(const ProgramDesc& program, const Batch& parameters);

}  // namespace lodflow::onnx
