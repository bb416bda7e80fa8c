#include "operators/fusion/generated_map.h"

#include "operators/math/formula.h"
#include "platform/codegen/expression_code.h"

namespace lodflow {

KernelSource MapSource(const Expression& expression, DataType type) {
  constexpr std::string_view kSource = R"(
#include "operators/fusion/cuda/map_kernel.h"
#include "platform/codegen/cuda/runtime_math.h"
namespace lodflow::generated {{
using T = {};
__global__ void Map(const __grid_constant__ MapLaunch launch) {{
ForEachElement<T, {}, {}>(launch, [](const auto& in, T* out) {{
{}}});
}}
}}
)";
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  for (int k = 0; k < static_cast<int>(kMaxOperands); ++k) {
    inputs.push_back(Format("in({})", k));
    if (k < std::ssize(expression.results())) outputs.push_back(Format("out[{}]", k));
  }
  while (inputs.size() > 1 && !expression.Reads(static_cast<int>(inputs.size()) - 1))
    inputs.pop_back();
  const char* name = type == DataType::kFloat64 ? "double" : "float";
  // Each operator rounds its own result, so a × b - a × b must stay 0.
  return {.text = Format(kSource, name, inputs.size(), outputs.size(),
                         PrintStatements(expression, inputs, outputs)),
          .contract = false};
}

}  // namespace lodflow
