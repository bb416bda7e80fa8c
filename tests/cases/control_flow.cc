#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

LoDTensor Int(int value) { return Dense(Format("[{}]", value), kInt64); }
LoDTensor Flag(bool value) { return Dense(Format("[{}]", value), kBool); }

// Runs `body` `count` times, with the counter `i`.
std::string Times(const std::string& i, const std::string& count, const std::string& body) {
  return Format(R"(
      {0} = fill_constant(shape=[1], dtype=3); {0}_more = less_than({0}, {1})
      while({0}_more) {{ {2}; {0} = increment({0}); {0}_more = less_than({0}, {1}) }}
  )",
                i, count, body);
}

Cases Conditions() {
  return {
      {"comparisons",
       R"(lt = less_than(x, y); le = less_equal(x, y); gt = greater_than(x, y, force_cpu=true)
                         ge = greater_equal(x, y); eq = equal(x, y); ne = not_equal(x, y))",
       {{"x", Seqs("[[-1], [0, 1e-9, 1]]")}, {"y", Dense("[0]")}},
       {{"lt", Seqs("[[1], [0, 0, 0]]", kBool)},
        {"le", Seqs("[[1], [1, 0, 0]]", kBool)},
        {"gt", Seqs("[[0], [0, 1, 1]]", kBool)},
        {"ge", Seqs("[[0], [1, 1, 1]]", kBool)},
        {"eq", Seqs("[[0], [1, 0, 0]]", kBool)},
        {"ne", Seqs("[[1], [0, 1, 1]]", kBool)}}},
      {"logic",
       "a = logical_and(x, y); o = logical_or(x, y); e = logical_xor(x, y); n = logical_not(x)",
       {{"x", Dense("[0, 0, 1, 1]", kBool)}, {"y", Dense("[0, 1, 0, 1]", kBool)}},
       {{"a", Dense("[0, 0, 0, 1]", kBool)},
        {"o", Dense("[0, 1, 1, 1]", kBool)},
        {"e", Dense("[0, 1, 1, 0]", kBool)},
        {"n", Dense("[1, 1, 0, 0]", kBool)}}},
      {"small_operators",
       R"(a = increment(x, step=2.5); b = rnn_memory_helper(a); c = assign(b); c = assign()
                             full = is_empty(x); empty = is_empty(none))",
       {{"x", Dense("[1]")}, {"none", Column("[]")}},
       {{"c", Dense("[3.5]")}, {"full", Flag(false)}, {"empty", Flag(true)}}},
      {"select_input",
       "y = select_input([a never b a], mask)",
       {{"a", Dense("[1]")}, {"b", Dense("[2]")}, {"mask", Dense("[2]", kInt32)}},
       {{"y", Dense("[2]")}}},
      {"select_output",
       "[a b] = select_output(x, mask); y = elementwise_mul(a, b)",
       {{"x", Dense("[3]")}, {"a", Dense("[5]")}, {"b", Dense("[7]")}, {"mask", Int(1)}},
       {{"y", Dense("[15]")}}},
  };
}

Cases Arrays() {
  const Batch indices = {{"i0", Int(0)}, {"i1", Int(1)}, {"i2", Int(2)}};
  const auto with_indices = [&](Batch feeds) {
    feeds.insert(indices.begin(), indices.end());
    return feeds;
  };
  const LoDTensor nested = Nested("[[[1, 2]], [[3], [], [4, 5]], [[6], [7]]]");
  return {
      {"unstack_to_arrays",
       R"([xs ys] = unstack_to_arrays([x y])
          a = read_from_array(X=xs, I=i2); b = read_from_array(X=ys, I=i0))",
       with_indices({{"x", Dense("[[1, 2], [3, 4], [5, 6]]")}, {"y", Dense("[7, 8, 9]")}}),
       {{"a", Dense("[5, 6]")}, {"b", Dense("[7]")}}},
      {"array_entries",
       R"(arr = write_to_array(X=a, I=i2); first = read_from_array(X=arr, I=i2)
                           arr = write_to_array(X=b, I=i2); second = read_from_array(X=arr, I=i2)
                           third = read_from_array(X=arr, I=i2); y = sum([first second third])
                           hole = read_from_array(X=arr, I=i1, X_W=a); n = lod_array_length(arr))",
       with_indices({{"a", Seqs("[[1], [2]]")}, {"b", Seqs("[[10], [20]]")}}),
       {{"y", Seqs("[[21], [42]]")}, {"hole", Seqs("[[0], [0]]")}, {"n", Int(3)}}},
      {"arrays_add_and_copy",
       R"(p = write_to_array(X=a, I=i0); q = write_to_array(X=b, I=i1); r = assign(q)
                                 q = write_to_array(X=b, I=i0); s = sum([p q r]); y = tensor_array_to_tensor(s))",
       with_indices({{"a", Column("[1]")}, {"b", Column("[10]")}}),
       {{"y", Column("[11, 20]")}}},
      {"tensor_array_to_tensor",
       R"(arr = write_to_array(X=a, I=i0); arr = write_to_array(X=b, I=i1)
                                    y, sizes = tensor_array_to_tensor(arr, axis=1))",
       with_indices({{"a", Seqs("[[1], [2]]")}, {"b", Dense("[[3, 4], [5, 6]]")}}),
       {{"y", Dense("[[1, 3, 4], [2, 5, 6]]")}, {"sizes", Dense("[1, 2]", kInt32)}}},
      {"tensor_array_stacked",
       R"(arr = write_to_array(X=a, I=i0); arr = write_to_array(X=b, I=i1)
                                  y, sizes = tensor_array_to_tensor(arr, use_stack=true)
                                  z = tensor_array_to_tensor(arr, use_stack=true, axis=1))",
       with_indices({{"a", Dense("[1, 2, 3]")}, {"b", Dense("[4, 5, 6]")}}),
       {{"y", Dense("[[1, 2, 3], [4, 5, 6]]")},
        {"z", Dense("[[1, 4], [2, 5], [3, 6]]")},
        {"sizes", Dense("[3, 3]", kInt32)}}},
      {"an_empty_array_has_no_rows",
       Times("i", "i0", "arr = write_to_array(X=a, I=i)") +
           "y = tensor_array_to_tensor(arr); z = read_from_array(X=arr, I=i0)",
       with_indices({{"a", Dense("[[1, 2]]")}}),
       {{"y", Noise({0, 2}, 0)}, {"z", Noise({0, 2}, 0)}}},
      {"steps_of_two_levels",
       R"(table = lod_rank_table(x); arr = lod_tensor_to_array(x, table)
                                 first = read_from_array(X=arr, I=i0); second = read_from_array(X=arr, I=i1)
                                 n = max_sequence_len(table); ranked = reorder_lod_tensor_by_rank(x, table)
                                 kept = shrink_rnn_memory(ranked, table, i1))",
       with_indices({{"x", nested}}),
       {{"first", Seqs("[[3], [6], [1, 2]]")},
        {"second", Seqs("[[], [7]]")},
        {"n", Int(3)},
        {"ranked", Nested("[[[3], [], [4, 5]], [[6], [7]], [[1, 2]]]")},
        {"kept", Nested("[[[3], [], [4, 5]], [[6], [7]]]")}}},
      {.name = "steps_and_back_at_each_level",
       .script =
           R"(t0 = lod_rank_table(x); a0 = lod_tensor_to_array(x, t0); y0 = array_to_lod_tensor(a0, t0)
                    t1 = lod_rank_table(x, level=1); a1 = lod_tensor_to_array(x, t1); y1 = array_to_lod_tensor(a1, t1))",
       .feeds = {{"x", nested}},
       .expected = {{"y0", nested}, {"y1", nested}},
       .sequences = true},
      {"shrink_past_the_end",
       "table = lod_rank_table(x); y = shrink_rnn_memory(h, table, i2)",
       with_indices({{"x", Seqs("[[1], [2, 3]]")}, {"h", Column("[4, 5]")}}),
       {{"y", Column("[]")}}},
  };
}

Cases Loops() {
  const Batch xw = {{"x", Dense("[5]")}, {"w", Dense("[2]")}};
  const auto with = [&](Batch more) {
    more.insert(xw.begin(), xw.end());
    return more;
  };
  const std::string branches = R"(
      no = logical_not(yes)
      conditional_block(Cond=yes, is_scalar_condition=true) { y = elementwise_mul(x, w) }
      conditional_block(Cond=no, is_scalar_condition=true) { y = square(x) })";
  const std::string maybe = "conditional_block(Input=[gate]) { x = elementwise_mul(x, w) }";
  return {
      {"while_overwrites",
       Times("i", "n", "x = elementwise_mul(x, w)"),
       with({{"n", Int(3)}}),
       {{"x", Dense("[40]")}}},
      {"while_never_runs",
       Times("i", "n", "x = elementwise_mul(x, w)"),
       with({{"n", Int(0)}}),
       {{"x", Dense("[5]")}}},
      {"while_keeps_only_the_last_value",
       Times("i", "n", "y = elementwise_mul(x, w); x = increment(x)") + "z = square(y)",
       with({{"n", Int(3)}}),
       {{"z", Dense("[196]")}}},
      {"weight_changes_after_the_loop",
       Times("i", "n", "x = elementwise_mul(x, w)") + "w = square(w); y = elementwise_mul(x, w)",
       with({{"n", Int(2)}}),
       {{"y", Dense("[80]")}}},
      {"nested_while",
       Times("i", "n", Times("j", "i", "x = elementwise_mul(x, w)") + "x = sum([x w])"),
       with({{"n", Int(3)}}),
       {{"x", Dense("[66]")}}},
      {"while_grows_a_tensor",
       "y = assign(x)" + Times("i", "n", "z = elementwise_mul(y, w); y = concat([y z])"),
       with({{"n", Int(2)}}),
       {{"y", Dense("[5, 10, 10, 20]")}}},
      {"a_local_hides_an_outer_variable",
       Times("i", "n", "var w; w = square(x); x = sum([x w])") + "y = sum([x w])",
       with({{"n", Int(1)}}),
       {{"y", Dense("[32]")}}},
      {"a_condition_on_the_device",
       "more = less_than(x, limit); while(more) { x = elementwise_mul(x, w); more = less_than(x, "
       "limit) }",
       with({{"limit", Dense("[30]")}}),
       {{"x", Dense("[40]")}}},
      {"branch_taken", branches, with({{"yes", Flag(true)}}), {{"y", Dense("[10]")}}},
      {"other_branch_taken", branches, with({{"yes", Flag(false)}}), {{"y", Dense("[25]")}}},
      {"branch_on_a_full_input", maybe, with({{"gate", Column("[1]")}}), {{"x", Dense("[10]")}}},
      {"branch_on_an_empty_input", maybe, with({{"gate", Column("[]")}}), {{"x", Dense("[5]")}}},
      {"branch_in_a_loop",
       Times("i", "n", R"(odd = equal(i, one); x = sum([x w])
                          conditional_block(Cond=odd, is_scalar_condition=true) { x = square(x) })"),
       with({{"n", Int(3)}, {"one", Int(1)}}),
       {{"x", Dense("[83]")}}},
  };
}

Cases DynamicRnns() {
  const LoDTensor x = Seqs("[[1], [2, 3, 4], [5, 6]]");
  const auto rnn = [](const std::string& name, const std::string& script, const Batch& feeds,
                      const LoDTensor& y) {
    return Case{.name = name,
                .script = script,
                .feeds = feeds,
                .expected = {{"y", y}},
                .sequences = true,
                .per_sequence = {"h0", "s"}};
  };
  return {
      rnn("rnn", Rnn(kDoubling), {{"x", x}, {"h0", Column("[10, 20, 30]")}},
          Seqs("[[21], [42, 87, 178], [65, 136]]")),
      rnn("rnn_with_weights_and_a_static_input",
          Rnn(R"(all = reorder_lod_tensor_by_rank(s, table); st = shrink_rnn_memory(all, table, t)
                 p = mul(h, w); q = elementwise_mul(xt, st); next = sum([p q]); out = square(next))"),
          {{"x", x},
           {"h0", Column("[1, 0, -2]")},
           {"s", Column("[1, -1, 0.5]")},
           {"w", Column("[0.5]")}},
          Seqs("[[2.25], [4, 16, 36], [2.25, 14.0625]]")),
      rnn("rnn_outputs_more_rows_than_are_running", Rnn("next = sum([h xt]); out = assign(m)"),
          {{"x", x}, {"h0", Column("[10, 20, 30]")}}, Seqs("[[10], [20, 22, 25], [30, 35]]")),
      // Each sentence is summed by an inner RNN that starts from the outer state.
      rnn("rnn_of_rnns",
          Rnn(R"(
              inner = lod_rank_table(xt); words = lod_tensor_to_array(xt, inner); count = max_sequence_len(inner)
              g = reorder_lod_tensor_by_rank(h, inner))" +
              Times("j", "count", R"(
                  word = read_from_array(X=words, I=j); kept = shrink_rnn_memory(g, inner, j)
                  scaled = elementwise_mul(kept, w); g = sum([scaled word]); gs = write_to_array(X=g, I=j))") +
              R"(
              states = array_to_lod_tensor(gs, inner); next = sequence_pool(states, pooltype=LAST); out = assign(states))"),
          {{"x", Nested("[[[1, 2]], [[3], [4, 5, 6]]]")},
           {"h0", Column("[1, 0]")},
           {"w", Dense("[2]")}},
          Nested("[[[3, 8]], [[3], [10, 25, 56]]]")),
  };
}

Cases ControlFlowCases() {
  Cases cases;
  for (const Cases& more : {Conditions(), Arrays(), Loops(), DynamicRnns()})
    cases.insert(cases.end(), more.begin(), more.end());
  return cases;
}
LODFLOW_CASES(ControlFlowCases);

}  // namespace
}  // namespace lodflow::test
