#include "operators/common/overrides.h"

namespace lodflow {

OverridableList::OverridableList(Operator& op, std::string_view name, std::string_view doc,
                                 Slots slots, bool required)
    : each_wins_(slots.each_wins) {
  if (!slots.whole.empty()) {
    whole_ =
        op.OverridingInput(slots.whole, Format("Integers, which override `{}`.", name), name, true);
  }
  if (!slots.each.empty()) {
    each_ = op.OverridingInput(slots.each,
                               Format("One integer each, which together override `{}`.", name),
                               name, true, kList);
  }
  attribute_ = required && !overridden() ? op.RequiredAttr<std::vector<int64_t>>(name, doc)
                                         : op.Attr(name, std::vector<int64_t>(), doc);
}

Integers OverridableList::Get(const Context& ctx) const {
  if (ctx.Has(whole_) && !(each_wins_ && each_.size > 0)) {
    LODFLOW_CHECK(!IsFloat(ctx.TypeOf(whole_)), "{} is {}, but must hold integers",
                  ctx.Name(whole_), ctx.TypeOf(whole_));
    if (!ctx.building()) return ctx.HostValues(whole_);
    const int64_t declared = ctx.Input<Tensor>(whole_).numel();
    LODFLOW_CHECK(declared != kUnknown || !attribute_.empty(),
                  "the length of {} must be declared, since the rank of the result depends on it",
                  ctx.Name(whole_));
    LODFLOW_CHECK(declared <= 2 * Dims::kMaxRank, "{} has too many elements", ctx.Name(whole_));
    return Integers(declared != kUnknown ? declared : attribute_.size(), kUnknown);
  }
  if (each_.size == 0) return {attribute_.begin(), attribute_.end()};
  Integers values;
  for (int i = 0; i < each_.size; ++i) {
    ctx.ExpectIndex(each_[i]);
    values.push_back(ctx.building() ? kUnknown : ctx.HostValue<int64_t>(each_[i]));
  }
  return values;
}

Dims UnknownDims(int64_t rank) {
  Dims dims;
  while (dims.rank() < rank) dims.push_back(kUnknown);
  return dims;
}

}  // namespace lodflow
