// A short notation for the programs of tests. One statement on each line, or between semicolons:
//
//   y = elementwise_add(x, b, axis=0)         inputs in the schema's order, or as Slot=name
//   [a b] = split(y, num=2)                   outputs likewise; brackets make a list; _ is unwanted
//   z = fill_constant(shape=[1], dtype=REAL)  REAL is the floating type under test
//   while(more) {                             the statements up to } are the sub-block
//   }
//   param w; stop x; var h                    persistable; stop_gradient; declared in this block
#pragma once

#include <string>
#include <string_view>

#include "api/model.h"

namespace lodflow::test {

/// The variables of `feeds` are declared like them, with any number of rows unless they are
/// `param`.
ProgramDesc Script(std::string_view script, const Batch& feeds, DataType real = DataType::kFloat64);

/// The statements of a dynamic RNN over `x`, around `step`. That reads `xt` and `h`, and writes the
/// next state to `next` and its result to `out`. The state starts as `h0`, and the results are `y`.
std::string Rnn(std::string_view step);

/// h = 2h + x.
inline constexpr std::string_view kDoubling = "next = sum([h h xt]); out = assign(next)";

}  // namespace lodflow::test
