#include "framework/variable.h"

#include <array>

namespace lodflow {

std::string_view Variable::TypeName() const {
  constexpr std::array<std::string_view, std::variant_size_v<decltype(value_)>> kNames = {
      "nothing", "a tensor", "an array", "a rank table", "step scopes", "selected rows"};
  return kNames[value_.index()];
}

std::string Describe(const Variable& variable) {
  if (variable.Holds<LoDTensor>()) return Describe(variable.Get<LoDTensor>());
  if (variable.Holds<TensorArray>()) {
    const auto& array = variable.Get<TensorArray>();
    const LoDTensor& entry = array.Has(0) ? array.entries[0] : array.prototype;
    if (entry.dims().rank() > 0) return "an array of " + Describe(entry);
  }
  return std::string(variable.TypeName());
}

}  // namespace lodflow
