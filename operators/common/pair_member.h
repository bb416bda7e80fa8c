// Horizontal fusion: an operator that can also run as one of a pair of its kind, which
// compiler/passes/pair_operators.h finds.
#pragma once

#include <string>

#include "framework/registry.h"
#include "platform/grouped_launch.h"

namespace lodflow {

/// Declares slots and attributes as an operator does. Those of a second member end in `suffix`.
class PairMember {
 public:
  PairMember(Operator& op, std::string_view suffix) : op_(op), suffix_(suffix) {}

  /// As Operator's. They count only while the member runs alone.
  Independence Independent(Context& /*ctx*/) const { return {}; }
  void Decompose(Context& /*ctx*/, Decomposer& /*d*/) const {}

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

/// An operator of one or two members.
template <class Kind, int kCount>
struct Pairable : Operator {
  using Operator::Operator;
  std::array<Kind, kCount> members = Declare();

  Independence Independent(Context& ctx) const override {
    return members[0].Independent(ctx).If(kCount == 1);
  }
  void Decompose(Context& ctx, Decomposer& d) const override {
    if (kCount == 1) members[0].Decompose(ctx, d);
  }

  void InferShape(Context& ctx) const override {
    for (const Kind& member : members) member.InferShape(ctx);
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

/// For members that only ask the device for GEMMs.
template <class Kind, int kCount>
struct PairableGemm : Pairable<Kind, kCount> {
  using Pairable<Kind, kCount>::Pairable;

  void Compute(Context& ctx) const {
    GroupedLaunch(ctx.device(), [&] {
      for (const Kind& member : this->members) member.Compute(ctx);
    });
  }
};
template <class Kind>
using SingleGemm = PairableGemm<Kind, 1>;
template <class Kind>
using GemmPair = PairableGemm<Kind, 2>;

}  // namespace lodflow
