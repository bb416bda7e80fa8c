#include "tests/support/patterns.h"
#include "tests/support/recurrent_reference.h"

namespace lodflow::test {
namespace {

Case BothWays(const std::string& type) {
  return SideBySide(
      RecurrentCase(type + "_both_ways", {.type = type, .first_states = true}),
      RecurrentCase("", {.type = type, .reverse = true, .variant = true, .number = 1}));
}

Cases RecurrentCases() {
  const LoDTensor gru_weight =
      Dense("[[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [0.7, 0.8, 0.9, 1, 1.1, 1.2]]");
  return {
      {.name = "lstm_gate_and_peephole_order",
       .script = "h c = lstm(x, w, b)",
       .feeds = {{"x", Seqs("[[[1, 2, -1, 0.5], [-0.5, 0, 1, 2]]]")},
                 {"w", Dense("[[0.5, -1, 2, 1]]")},
                 {"b", Dense("[[0.1, 0.2, 0.3, 0.4, 1, -2, 3]]")}},
       .expected = {{"h", Seqs("[[0.589714, 0.433879]]")}, {"c", Seqs("[[0.720649, 0.471224]]")}},
       .sequences = true},
      RecurrentCase("lstm", {}),
      RecurrentCase("lstm_reversed_with_peepholes_and_first_states",
                    {.reverse = true, .variant = true, .first_states = true}),
      RecurrentCase("lstm_relu", {.variant = true, .activation = "relu"}),
      RecurrentCase("lstm_identity", {.activation = "identity"}),
      BothWays("lstm"),
      RecurrentCase("lstmp", {.type = "lstmp", .width = 3, .projection = 2}),
      RecurrentCase("lstmp_widening_and_clipped", {.type = "lstmp",
                                                   .projection = 3,
                                                   .reverse = true,
                                                   .variant = true,
                                                   .first_states = true,
                                                   .clip = 0.3}),

      {"gru_weight_layout",
       "h = gru(x, h0, w)",
       {{"x", Seqs("[[[0, 0, 0, 0, 0, 0]]]")}, {"h0", Dense("[[1, -0.5]]")}, {"w", gru_weight}},
       {{"h", Seqs("[[[0.612507, -0.174451]]]")}}},
      RecurrentCase("gru", {.type = "gru", .width = 3}),
      RecurrentCase("gru_reversed_in_origin_mode",
                    {.type = "gru", .reverse = true, .variant = true, .first_states = true}),
      RecurrentCase("gru_relu", {.type = "gru", .first_states = true, .activation = "relu"}),
      BothWays("gru"),

      // h = relu(x + 2h + 1), from each end.
      {.name = "sequence_rnn_both_ways",
       .script = "y = sequence_rnn(x, [a b], [u v], [p q], [r s], mode=RNN_RELU)",
       .feeds = {{"x", Seqs("[[1, 3], [2]]")},
                 {"a", Dense("[[1]]")},
                 {"b", Dense("[[1]]")},
                 {"u", Dense("[[2]]")},
                 {"v", Dense("[[2]]")},
                 {"p", Dense("[1]")},
                 {"q", Dense("[0]")},
                 {"r", Dense("[0]")},
                 {"s", Dense("[1]")}},
       .expected = {{"y", Seqs("[[[2, 10], [8, 4]], [[3, 3]]]")}},
       .sequences = true},
      // The values of these two are from PyTorch.
      {.name = "sequence_rnn_lstm_with_states",
       .script = "y h c = sequence_rnn(x, [w], [u], H0=h0, C0=c0, is_reverse=true)",
       .feeds = {{"x", Seqs("[[1, -2], []]")},
                 {"w", Column("[0.5, -1, 2, 1]")},
                 {"u", Column("[1, 0.5, -0.5, 2]")},
                 {"h0", Shaped({1, 2, 1}, "[0.5, 3]")},
                 {"c0", Shaped({1, 2, 1}, "[-1, 4]")}},
       .expected = {{"y", Seqs("[[0.145263, -0.230490], []]")},
                    {"h", Shaped({1, 2, 1}, "[0.145263, 3]")},
                    {"c", Shaped({1, 2, 1}, "[0.234188, 4]")}}},
      {.name = "sequence_rnn_gru_time_major",
       .script = "y h = sequence_rnn(x, [w], [u], [a], [b], mode=GRU, time_major=true)",
       .feeds = {{"x", Shaped({2, 2, 1}, "[1, -2, 0.5, 0]")},
                 {"w", Column("[0.5, -1, 2]")},
                 {"u", Column("[1, 0.5, -0.5]")},
                 {"a", Dense("[0.1, 0.2, 0.3]")},
                 {"b", Dense("[-0.3, 0.4, 1]")}},
       .expected = {{"y", Shaped({2, 2, 1}, "[0.594885, -0.069004, 0.734637, 0.185682]")},
                    {"h", Shaped({1, 2, 1}, "[0.734637, 0.185682]")}}},

      // h = relu(x + 2h), over the sequences [1, 3] and [2], from their ends.
      {"sequence_rnn_over_steps",
       "y h = sequence_rnn(x, [w], [u], H0=h0, Order=rows, mode=RNN_RELU, time_major=true, "
       "is_reverse=true)",
       {{"x", Seqs("[[1, 2], [3]]")},
        {"w", Dense("[[1]]")},
        {"u", Dense("[[2]]")},
        {"h0", Shaped({1, 2, 1}, "[5, 1]")},
        {"rows", Dense("[1, 0]", kInt64)}},
       {{"y", Seqs("[[11, 12], [5]]")}, {"h", Shaped({1, 2, 1}, "[12, 11]")}}},

      {"lstm_unit",
       "c h = lstm_unit(x, old, forget_bias=1)",
       {{"x", Dense("[[1, 2, -1, 0.5], [0, -1, 0, 0]]")}, {"old", Column("[2, 4]")}},
       {{"c", Column("[2.242983, 2]")}, {"h", Column("[0.262949, 0.482014]")}}},
      {"gru_unit",
       "h gates reset = gru_unit(x, old, w, b)",
       {{"x", Dense("[[1, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]]")},
        {"b", Dense("[[-1, 0, 0, 0, 0, 0]]")},
        {"old", Dense("[[1, -0.5], [0, 0]]")},
        {"w", gru_weight}},
       {{"h", Dense("[[0.612507, -0.174451], [0, 0]]")},
        {"gates", Dense(R"([[0.462570, 0.475021, 0.487503, 0.5, 0.162304, 0.185336],
                            [0.5, 0.5, 0.5, 0.5, 0, 0]])")},
        {"reset", Dense("[[0.487503, -0.25], [0, 0]]")}}},
  };
}
LODFLOW_CASES(RecurrentCases);

}  // namespace
}  // namespace lodflow::test
