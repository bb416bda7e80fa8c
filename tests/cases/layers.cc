// Layers, losses and optimizers.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

// Every feed but the gradient is a parameter, updated in place.
Case Update(const std::string& name, const std::string& step, Batch state, const Batch& expected) {
  state["p"] = Dense("[1, -1]");
  std::string script = step;
  for (const auto& [variable, value] : state) script += "; param " + variable;
  state["g"] = Dense("[2, 0]");
  state["lr"] = Dense("[0.1]", kFloat32);
  return {.name = name, .script = script, .feeds = state, .expected = expected, .gradients = false};
}

Cases LayerCases() {
  const LoDTensor table = Dense("[[1, 2], [3, 4], [5, 6], [7, 8]]");
  const LoDTensor scores = Seqs("[[[1, 2, 3]], [[0, 0, 0], [2, 0, -1]]]");
  const LoDTensor softmax = Seqs(R"([[[0.090031, 0.244728, 0.665241]],
      [[0.333333, 0.333333, 0.333333], [0.843795, 0.114195, 0.042010]]])");
  const Batch adam = {{"m", Dense("[0, 0]")},
                      {"v", Dense("[0, 0]")},
                      {"b1", Dense("[0.9]")},
                      {"b2", Dense("[0.999]")}};
  return {
      {.name = "lookup_table",
       .script = "y = lookup_table(w, ids, padding_idx=2)",
       .feeds = {{"w", table}, {"ids", Seqs("[[3, 0, 3], [2, 3]]", kInt64)}},
       .expected = {{"y", Seqs("[[[7, 8], [1, 2], [7, 8]], [[0, 0], [7, 8]]]")}},
       .sequences = true},
      {.name = "sparse_gradients",
       .script =
           R"(y = lookup_table(w, ids, is_sparse=true); z = lookup_table(w, ids, padding_idx=3)
                    s = sum([y z]))",
       .feeds = {{"w", table}, {"ids", Seqs("[[3, 0, 3], [2]]", kInt64)}},
       .expected = {{"y", Seqs("[[[7, 8], [1, 2], [7, 8]], [[5, 6]]]")},
                    {"s", Seqs("[[[7, 8], [2, 4], [7, 8]], [[10, 12]]]")}},
       .sequences = true},
      {.name = "a_sparse_gradient_stays_sparse_while_zeros_stay_zeros",
       .script =
           R"(g = lookup_table_grad(w, ids, dy, is_sparse=true); merged = merge_selected_rows(g)
                    twice = scale(merged, scale=2); half = elementwise_mul(twice, factor)
                    both = sum([g half]); rows = get_tensor_from_selected_rows(half)
                    shifted = scale(both, bias=1))",
       .feeds = {{"w", table},
                 {"ids", Column("[3, 1, 3]", kInt64)},
                 {"dy", Dense("[[1, 2], [3, 4], [5, 6]]")},
                 {"factor", Dense("[0.25]")}},
       .expected = {{"rows", Dense("[[1.5, 2], [3, 4], [0, 0]]")},
                    {"both", Dense("[[0, 0], [4.5, 6], [0, 0], [9, 12]]")},
                    {"shifted", Dense("[[1, 1], [5.5, 7], [1, 1], [10, 13]]")}},
       .gradients = false},
      {.name = "layers_that_a_pass_fuses",
       .script = R"(p = mul(x, w); q = elementwise_add(p, b); s = sigmoid(q)
                    r = matmul_v2(s, w); u = elementwise_add(r, b); y = tanh(u); param w; param b)",
       .feeds = {{"x", Seqs("[[[0, 1]], [[1, 0.5]]]")},
                 {"w", Dense("[[1, 0], [0, 2]]")},
                 {"b", Dense("[0, -1]")}},
       .expected = {{"y", Seqs("[[[0.462117, 0.431808]], [[0.623713, 0]]]")}},
       .sequences = true},
      {"lookup_table_v2",
       "y = lookup_table_v2(w, ids)",
       {{"w", table}, {"ids", Column("[1, 1]", kInt64)}},
       {{"y", Dense("[[[3, 4]], [[3, 4]]]")}}},
      {"softmax", "y = softmax(x)", {{"x", scores}}, {{"y", softmax}}},
      {"softmax_of_large_values_on_axis_0",
       "y = softmax(x, axis=0)",
       {{"x", Dense("[[500, 0], [501, 0], [502, 0]]")}},
       {{"y", Dense("[[0.090031, 0.333333], [0.244728, 0.333333], [0.665241, 0.333333]]")}}},
      {"cross_entropy",
       "p, loss = softmax_with_cross_entropy(x, label)",
       {{"x", scores}, {"label", Column("[2, -100, 1]", kInt64)}},
       {{"p", softmax}, {"loss", Seqs("[[0.407606], [0, 2.169846]]")}}},
      {"cross_entropy_soft",
       "Loss=loss = softmax_with_cross_entropy(x, label, soft_label=true)",
       {{"x", Dense("[[1, 2, 3]]")}, {"label", Dense("[[0.5, 0.25, 1]]")}},
       {{"loss", Dense("[[1.963310]]")}}},
      {"cross_entropy_far_off_on_axis_0",
       "Loss=loss = softmax_with_cross_entropy(x, label, axis=0)",
       {{"x", Dense("[[900, 1], [0, 1]]")}, {"label", Dense("[[1, 0]]", kInt64)}},
       {{"loss", Dense("[[900, 0.693147]]")}}},
      {"accuracy",
       "v, i = top_k(x, k=2); a, right, all = accuracy(Out=v, Indices=i, Label=label)",
       {{"x", Seqs("[[[1, 2, 3]], [[3, 2, 1], [2, 3, 1], [1, 3, 2]]]")},
        {"label", Seqs("[[1], [2, 1, 2]]", kInt64)}},
       {{"a", Dense("[0.75]", kFloat32)},
        {"right", Dense("[3]", kInt32)},
        {"all", Dense("[4]", kInt32)}}},
      Update("sgd", "p = sgd(p, g, lr)", {}, {{"p", Dense("[0.8, -1]")}}),
      Update("sgd_twice", "p = sgd(p, g, lr); old = assign(p); p = sgd(p, g, lr)", {},
             {{"old", Dense("[0.8, -1]")}, {"p", Dense("[0.6, -1]")}}),
      Update("momentum", "p, v = momentum(p, g, lr, v, mu=0.5)", {{"v", Dense("[2, 4]")}},
             {{"p", Dense("[0.7, -1.2]")}, {"v", Dense("[3, 2]")}}),
      Update("momentum_nesterov_with_decay",
             "p, v = momentum(p, g, lr, v, mu=0.5, use_nesterov=true, "
             "regularization_method=l2_decay, regularization_coeff=1)",
             {{"v", Dense("[2, 4]")}}, {{"p", Dense("[0.5, -0.95]")}, {"v", Dense("[4, 1]")}}),
      Update("adagrad", "p, m = adagrad(p, g, lr, m, epsilon=1)", {{"m", Dense("[5, 0]")}},
             {{"p", Dense("[0.95, -1]")}, {"m", Dense("[9, 0]")}}),
      Update("adam", "p, m, v, b1, b2 = adam(p, g, lr, m, v, b1, b2, epsilon=0.01)", adam,
             {{"p", Dense("[0.900498, -1]")},
              {"m", Dense("[0.2, 0]")},
              {"v", Dense("[0.004, 0]")},
              {"b1", Dense("[0.81]")},
              {"b2", Dense("[0.998001]")}}),
      Update(
          "adam_of_older_programs",
          "p, m, v = adam(p, g, lr, m, v, b1, b2, epsilon=0.01); b1 = scale(b1, scale=0.9)", adam,
          {{"p", Dense("[0.900498, -1]")}, {"b1", Dense("[0.81]")}, {"b2", Dense("[0.998001]")}}),
  };
}
LODFLOW_CASES(LayerCases);

}  // namespace
}  // namespace lodflow::test
