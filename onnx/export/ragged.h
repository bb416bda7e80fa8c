// Index arithmetic on a batch of N sequences, which has T rows and is padded to L steps. For the
// lengths [2, 0, 1]:
//
//   Starts          [0, 2, 2]        Mask    [[1, 1],
//   SequenceOfRow   [0, 0, 2]                 [0, 0],
//   PositionOfRow   [0, 1, 0]                 [1, 0]]
#pragma once

#include "onnx/export/value.h"

namespace lodflow::onnx::exporting {

/// The longest length, as a size.
Wire Longest(Emitter& g, WireView lengths);
/// The same, but at least 1: neither a loop nor a maximum can do without steps.
Wire Steps(Emitter& g, WireView lengths);

Wire Starts(Emitter& g, WireView lengths);
Wire Mask(Emitter& g, WireView lengths, WireView steps);
Wire SequenceOfRow(Emitter& g, WireView lengths);
Wire PositionOfRow(Emitter& g, WireView lengths);
/// The rows of all the ranges [start, start + length), one after another.
Wire RowsOfRanges(Emitter& g, WireView starts, WireView lengths);

/// `x` with `count` more rows, of the scalar `fill` or else of zeros.
Wire AppendRows(Emitter& g, WireView x, WireView count, WireView fill = "");
/// Gathers `rows` where `valid` holds, and gives `fill`, or zeros, elsewhere.
Wire GatherOr(Emitter& g, WireView x, WireView rows, WireView valid, WireView fill = "");

/// From [T, ...] to [N, steps, ...], and back.
Wire Pad(Emitter& g, WireView x, WireView lengths, WireView steps, WireView fill = "");
Wire Unpad(Emitter& g, WireView padded, WireView lengths);
/// The same for [steps, N, ...].
Wire PadTimeMajor(Emitter& g, WireView x, WireView lengths, WireView steps);
Wire UnpadTimeMajor(Emitter& g, WireView padded, WireView lengths);

/// [T, K, ...]: for each row, those at the K `offsets` from it, or `fill` outside its sequence.
Wire Neighbours(Emitter& g, const Value& x, const Integers& offsets, WireView fill = "");
/// Each sequence from its last row to its first.
Wire Reversed(Emitter& g, WireView x, WireView lengths);
/// Picks sequences, or rows if `x` has no LoD.
Value TakeItems(Emitter& g, Value x, WireView items);
/// Integers in any shape, as a vector of int64.
Wire AsVector(Emitter& g, const Value& integers);

}  // namespace lodflow::onnx::exporting
