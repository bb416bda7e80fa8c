#include "api/losses.h"

namespace lodflow {

Var CrossEntropy(Builder& builder, const Var& scores, const Var& labels, int ignore_index) {
  const auto sum = [&](const Var& x) {
    return builder.Op("reduce_sum", {{"X", x}}, {{"reduce_all", true}});
  };
  const auto filled = [&](const Var& like, int value) {
    return builder.Op("fill_any_like", {{"X", like}}, {{"value", value}});
  };
  const Var losses = builder.Local("cross_entropy");
  builder.Write("softmax_with_cross_entropy", {{"Logits", scores}, {"Label", labels}},
                {{"Loss", losses}}, {{"ignore_index", ignore_index}});
  const Var counts = builder.Op("not_equal", {{"X", labels}, {"Y", filled(labels, ignore_index)}});
  const Var count =
      sum(builder.Op("cast", {{"X", counts}}, {{"out_dtype", builder.ShapeOf(scores).dtype()}}));
  const Var divisor = builder.Op("elementwise_max", {{"X", count}, {"Y", filled(count, 1)}});
  return builder.Op("elementwise_div", {{"X", sum(losses)}, {"Y", divisor}});
}

}  // namespace lodflow
