#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

#include "framework/lod_tensor.h"
#include "framework/rank_table.h"
#include "framework/selected_rows.h"
#include "framework/tensor_array.h"

namespace lodflow {

class Variable;

/// What a gradient block needs from each time that a block ran, one step after another.
struct StepScopes {
  int block = -1;
  int64_t steps = 0;
  PooledVector<Variable> saved;
};

/// Holds nothing, or one of LoDTensor, SelectedRows, TensorArray, RankTable and StepScopes. Asking
/// for a Tensor gives the LoDTensor's rows, so code that is not about sequences need not know of
/// LoD.
class Variable {
  template <class T>
  using Stored = std::conditional_t<std::is_same_v<T, Tensor>, LoDTensor, T>;

 public:
  bool IsSet() const { return value_.index() != 0; }
  void Clear() { value_.emplace<0>(); }

  template <class T>
  bool Holds() const {
    return std::holds_alternative<Stored<T>>(value_);
  }

  template <class T>
  const T& Get() const {
    const auto* value = std::get_if<Stored<T>>(&value_);
    LODFLOW_CHECK(value != nullptr, "the variable holds {}, not {}", TypeName(), NameOf<T>());
    return *value;
  }

  /// Makes a T if the variable holds nothing.
  template <class T>
  T* GetMutable() {
    if (!IsSet()) return &value_.emplace<Stored<T>>();
    return const_cast<T*>(&Get<T>());
  }

  /// Replaces whatever the variable holds.
  template <class T>
  void Set(T value) {
    value_.emplace<Stored<T>>(std::move(value));
  }

  /// "a tensor", "an array", and so on.
  std::string_view TypeName() const;
  template <class T>
  static std::string_view NameOf() {
    Variable example;
    example.GetMutable<T>();
    return example.TypeName();
  }

 private:
  std::variant<std::monostate, LoDTensor, TensorArray, RankTable, StepScopes, SelectedRows> value_;
};

/// Whether it holds a tensor with no axes.
inline bool IsScalar(const Variable& variable) {
  return variable.Holds<Tensor>() && variable.Get<Tensor>().dims().is_scalar();
}

/// The type and shape of the contents, for people.
std::string Describe(const Variable& variable);

}  // namespace lodflow
