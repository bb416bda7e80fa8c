// What a pass hands to an internal operator, as the integers of an attribute. A struct lists its
// members once, for writing and for reading:
//
//   template <class Archive> void Members(Archive& archive, Point& p) { archive(p.x, p.y); }
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "platform/codegen/expression_code.h"

namespace lodflow {

template <bool kReads>
struct Archive {
  template <class... Ts>
  void operator()(Ts&... members) {
    (One(members), ...);
  }

  template <class T>
  void One(T& member) {
    if constexpr (!std::is_scalar_v<T>) {
      Members(*this, member);
    } else if constexpr (kReads) {
      member = static_cast<T>(words[0]);
      words = words.subspan(1);
    } else {
      words.push_back(static_cast<int64_t>(member));
    }
  }
  template <class T, size_t kSize>
  void One(std::array<T, kSize>& list) {
    for (T& item : list) One(item);
  }
  template <class T>
  void One(std::vector<T>& list) {
    size_t size = list.size();
    One(size);
    if constexpr (!std::is_same_v<T, Expression>) {
      list.resize(size);
      for (T& item : list) One(item);
    } else if constexpr (kReads) {
      while (list.size() < size) list.push_back(DecodeExpression(words));
    } else {
      for (const Expression& formula : list) Encode(formula, words);
    }
  }

  std::conditional_t<kReads, std::span<const int64_t>, std::vector<int64_t>> words;
};

template <class T>
std::vector<int64_t> ToWords(T value) {
  Archive<false> archive;
  archive(value);
  return archive.words;
}

/// No words give a default value.
template <class T>
T FromWords(std::span<const int64_t> words) {
  T value;
  if (!words.empty()) Archive<true>{words}(value);
  return value;
}

}  // namespace lodflow
