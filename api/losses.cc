#include "api/losses.h"

namespace lodflow {

namespace {

// In int64, with the rank of the scores.
Var AsClasses(Builder& builder, Var labels, int rank) {
  const LoDTensor given = builder.ShapeOf(labels);
  LODFLOW_CHECK(!IsFloat(given.dtype()),
                "the labels are {}, but must be integers; for probabilities, use "
                "softmax_with_cross_entropy with soft_label",
                given.dtype());
  if (given.dtype() != DataType::kInt64)
    labels = builder.Op("cast", {{"X", labels}}, {{"out_dtype", DataType::kInt64}});
  if (given.dims().rank() != rank - 1) return labels;
  return builder.Op("unsqueeze", {{"X", labels}}, {{"axes", std::vector{rank - 1}}});
}

}  // namespace

Var CrossEntropy(Builder& builder, const Var& scores, const Var& labels, int ignore_index) {
  const Var classes = AsClasses(builder, labels, builder.ShapeOf(scores).dims().rank());
  const auto sum = [&](const Var& x) {
    return builder.Op("reduce_sum", {{"X", x}}, {{"reduce_all", true}});
  };
  const auto filled = [&](const Var& like, int value) {
    return builder.Op("fill_any_like", {{"X", like}}, {{"value", value}});
  };
  const Var losses = builder.Local("cross_entropy");
  builder.Write("softmax_with_cross_entropy", {{"Logits", scores}, {"Label", classes}},
                {{"Loss", losses}}, {{"ignore_index", ignore_index}});
  const Var counts =
      builder.Op("not_equal", {{"X", classes}, {"Y", filled(classes, ignore_index)}});
  const Var count =
      sum(builder.Op("cast", {{"X", counts}}, {{"out_dtype", builder.ShapeOf(scores).dtype()}}));
  const Var divisor = builder.Op("elementwise_max", {{"X", count}, {"Y", filled(count, 1)}});
  return builder.Op("elementwise_div", {{"X", sum(losses)}, {"Y", divisor}});
}

}  // namespace lodflow
