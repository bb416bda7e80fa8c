// An operator that can also be half of a pair (compiler/passes/pair_operators.h).
#pragma once

#include <string>

#include "framework/registry.h"
#include "platform/grouped_launch.h"

namespace lodflow {

/// Declares slots and attributes as an operator does. Those of a second half end in `suffix`.
class Half {
 public:
  Half(Operator& op, std::string_view suffix) : op_(op), suffix_(suffix) {}

 protected:
  InputSlot Input(const std::string& name, std::string_view doc, unsigned flags = 0) {
    return op_.Input(name + suffix_, doc, flags);
  }
  OutputSlot Output(const std::string& name, std::string_view doc, unsigned flags = 0) {
    return op_.Output(name + suffix_, doc, flags);
  }
  template <class T>
  T Attr(const std::string& name, const T& fallback, std::string_view doc) {
    return op_.Attr(name + suffix_, fallback, doc);
  }
  int Choice(const std::string& name, std::initializer_list<std::string_view> choices,
             std::string_view doc) {
    return op_.Choice(name + suffix_, choices, doc);
  }

 private:
  Operator& op_;
  std::string suffix_;
};

/// An operator of one or two halves.
template <class Kind, int kCount>
struct Halves : Operator {
  using Operator::Operator;
  std::array<Kind, kCount> halves = Declare();

  void InferShape(Context& ctx) const override {
    for (const Kind& half : halves) half.InferShape(ctx);
  }

 private:
  std::array<Kind, kCount> Declare() {
    if constexpr (kCount == 1) {
      return {Kind(*this, "")};
    } else {
      return {Kind(*this, ""), Kind(*this, "@2")};
    }
  }
};

/// For halves that only ask the device for products.
template <class Kind, int kCount>
struct Products : Halves<Kind, kCount> {
  using Halves<Kind, kCount>::Halves;

  void Compute(Context& ctx) const {
    Together(ctx.device(), [&] {
      for (const Kind& half : this->halves) half.Compute(ctx);
    });
  }
};
template <class Kind>
using OneProduct = Products<Kind, 1>;
template <class Kind>
using TwoProducts = Products<Kind, 2>;

}  // namespace lodflow
