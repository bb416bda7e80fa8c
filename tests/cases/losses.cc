// Losses and metrics. The values come from the formulas, and those of auc from Fluid 1.8.5.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

// The third batch of three, with the state that Fluid had after two.
Case Auc(const std::string& name, int steps, std::string_view area,
         const std::array<std::string_view, 2>& positive,
         const std::array<std::string_view, 2>& negative) {
  return {.name = name,
          .script = Format(R"(a, yes, no = auc(p, label, yes, no, num_thresholds=4, slide_steps={})
                              real = cast(a, out_dtype=REAL); param yes; param no)",
                           steps),
          .feeds = {{"p", Dense("[[0.2, 0.8], [0.7, 0.3], [0, 1]]", kFloat32)},
                    {"label", Column("[0, 1, 1]", kInt64)},
                    {"yes", Dense(positive[0], kInt64)},
                    {"no", Dense(negative[0], kInt64)}},
          .expected = {{"real", Dense(area)},
                       {"yes", Dense(positive[1], kInt64)},
                       {"no", Dense(negative[1], kInt64)}}};
}

Cases LossCases() {
  const LoDTensor chances = Seqs("[[[0.25, 0.75]], [[0.5, 0.5], [0.9, 0.1]]]");
  const LoDTensor labels = Seqs("[[1], [-100, 0]]", kInt64);
  const LoDTensor losses = Seqs("[[0.287682], [0, 0.105361]]");
  return {
      {.name = "log_loss",
       .script = "loss = log_loss(p, y, epsilon=0.0001)",
       .feeds = {{"p", Seqs("[[0.1], [0.2, 0.3]]")}, {"y", Seqs("[[1], [0, 1]]")}},
       .expected = {{"loss", Seqs("[[2.301586], [0.223019, 1.203640]]")}},
       .sequences = true},
      {.name = "sigmoid_cross_entropy",
       .script = "loss = sigmoid_cross_entropy_with_logits(x, y)",
       .feeds = {{"x", Seqs("[[1], [-200, 2]]")}, {"y", Seqs("[[1], [0.5, 0]]")}},
       .expected = {{"loss", Seqs("[[0.313262], [100, 2.126928]]")}},
       .sequences = true},
      {"sigmoid_cross_entropy_normalized",
       R"(y = assign_value(shape=[3], dtype=REAL, fp32_values=[1, 7, 0]); none = fill_any_like(x, value=-100)
          a = sigmoid_cross_entropy_with_logits(x, y, ignore_index=7, normalize=true)
          b = sigmoid_cross_entropy_with_logits(x, none, normalize=true))",
       {{"x", Dense("[1, 5, 2]")}},
       {{"a", Dense("[0.156631, 0, 1.063464]")}, {"b", Dense("[0, 0, 0]")}}},
      {.name = "cross_entropy_of_probabilities",
       .script = "a = cross_entropy(x, label); b = cross_entropy2(x, label)",
       .feeds = {{"x", chances}, {"label", labels}},
       .expected = {{"a", losses}, {"b", losses}},
       .sequences = true},
      {"cross_entropy_with_bare_labels",
       "a = cross_entropy(x, label); b = cross_entropy2(x, label)",
       {{"x", Dense("[[0.25, 0.75]]")}, {"label", Dense("[0]", kInt64)}},
       {{"a", Dense("[1.386294]")}, {"b", Dense("[1.386294]")}}},
      {.name = "cross_entropy_with_weights",
       .script = "y = cross_entropy(x, w, soft_label=true)",
       .feeds = {{"x", chances}, {"w", Seqs("[[[0, 1]], [[0.5, 1.5], [0.5, 0.5]]]")}},
       .expected = {{"y", Seqs("[[0.287682], [1.386294, 1.203973]]")}},
       .sequences = true},
      {.name = "cross_entropy_of_the_impossible",
       .script = "a = cross_entropy(x, label); b = cross_entropy(x, x, soft_label=true)",
       .feeds = {{"x", Dense("[[0, 1]]")}, {"label", Column("[0]", kInt64)}},
       .expected = {{"a", Column("[1e20]")}, {"b", Column("[0]")}},
       .gradients = false},
      {.name = "label_smooth",
       .script = R"(prior = assign_value(shape=[1, 2], dtype=REAL, fp32_values=[0.25, 0.75])
                    a = label_smooth(x, epsilon=0.1); b = label_smooth(x, prior, epsilon=0.4))",
       .feeds = {{"x", Seqs("[[[0, 1]], [[1, 0]]]")}},
       .expected = {{"a", Seqs("[[[0.05, 0.95]], [[0.95, 0.05]]]")},
                    {"b", Seqs("[[[0.1, 0.9]], [[0.7, 0.3]]]")}},
       .sequences = true},
      Auc("auc", 0, "[0.4]", {"[[0, 1, 2, 0, 0]]", "[[0, 2, 2, 0, 1]]"},
          {"[[1, 0, 0, 2, 0]]", "[[1, 0, 0, 3, 0]]"}),
      Auc("auc_of_the_last_two_batches", 2, "[0.25]",
          {"[0, 0, 1, 0, 0, 0, 1, 1, 0, 0, 0, 1, 2, 0, 0, 2]",
           "[0, 1, 0, 0, 1, 0, 1, 1, 0, 0, 0, 2, 1, 0, 1, 3]"},
          {"[1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 2, 0, 2]",
           "[0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 2, 0, 3]"}),
      Auc("auc_of_older_programs", 2, "[0.25]",
          {"[[0, 0, 1, 0, 0], [0, 1, 1, 0, 0]]", "[[0, 1, 1, 0, 0], [0, 1, 0, 0, 1]]"},
          {"[[1, 0, 0, 1, 0], [0, 0, 0, 1, 0]]", "[[0, 0, 0, 1, 0], [0, 0, 0, 1, 0]]"}),
  };
}
LODFLOW_CASES(LossCases);

}  // namespace
}  // namespace lodflow::test
