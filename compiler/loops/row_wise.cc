#include "compiler/loops/row_wise.h"

#include <algorithm>

namespace lodflow {

Properties PropertiesIn(const LoopContext& loop, const OpDesc& op) {
  return {op, [&](const std::string& name) { return loop.ShapeOf(name); },
          [&](const std::string& name) { return loop.IsRead(name); }};
}

bool IsRowWise(const LoopContext& loop, const OpDesc& op) {
  const auto varies = [&](const std::string& name) { return !loop.IsInvariant(name); };
  const auto has_rows = [&](const std::string& name) {
    const Dims& dims = loop.ShapeOf(name).dims();
    return varies(name) && dims.rank() > 0 && dims[0] == kUnknown;
  };
  const auto fits = [&](const std::string& name) { return !varies(name) || has_rows(name); };
  return std::ranges::all_of(op.Reads(), fits) && std::ranges::any_of(op.Writes(), has_rows) &&
         PropertiesIn(loop, op).Independent(varies).of == Independence::Of::kRows;
}

}  // namespace lodflow
