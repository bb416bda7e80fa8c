// Programs that hold their own gradient operators, in the form that Fluid writes.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Case Saved(const std::string& name, const std::string& script, const Batch& feeds,
           const Batch& expected) {
  return {.name = "saved_" + name,
          .script = script,
          .feeds = feeds,
          .expected = expected,
          .gradients = false};
}

Case Power(int n, std::string_view dx, std::string_view dw) {
  return Saved(Format("while_grad_of_{}_steps", n), R"(
      i = fill_constant(shape=[1], dtype=3); more = less_than(i, n)
      StepScopes=steps, Out=[x i more] = while(X=[x w i n], Condition=more) {
        p = elementwise_mul(x, w); x = assign(p); i = increment(i); more = less_than(i, n)
      }
      x@GRAD@RENAME@0 = fill_any_like(x, value=1)
      X@GRAD=[x@GRAD w@GRAD _ _] = while_grad(X=[x w i n], Out=[x i more], StepScopes=steps, Out@GRAD=[x@GRAD@RENAME@0], original_output_grad=[x@GRAD]) {
        var x@GRAD; var w@GRAD
        i = increment(i, step=-1); p@GRAD = assign(x@GRAD)
        x@GRAD, w@GRAD = elementwise_mul_grad(X=x, Y=w, Out@GRAD=p@GRAD)
      })",
               {{"x", Dense("[5]")}, {"w", Dense("[2]")}, {"n", Dense(Format("[{}]", n), kInt64)}},
               {{"x@GRAD", Dense(dx)}, {"w@GRAD", Dense(dw)}, {"i", Dense("[0]", kInt64)}});
}

// Each step gives y = x h, and then h = w h + x. The loss is the sum of y.
Case DynamicRnn(const std::string& name, const std::string& read_memory, const LoDTensor& x,
                const Batch& expected) {
  return Saved(name,
               Rnn("out = elementwise_mul(xt, h); p = elementwise_mul(h, w); next = sum([p xt])") +
                   R"(
      y@GRAD = fill_any_like(y, value=1)
      ys@GRAD = lod_tensor_to_array(y@GRAD, table)
      X@GRAD=[xs@GRAD _ mem@GRAD w@GRAD] = while_grad(X=[xs t mem w], StepScopes=steps, Out@GRAD=[mem@GRAD ys@GRAD], original_output_grad=[mem@GRAD ys@GRAD]) {
        var xs@GRAD; var mem@GRAD; var ys@GRAD; var w@GRAD
        next@GRAD = read_from_array(X=mem@GRAD, I=t)
        t = increment(t, step=-1)
        out@GRAD = read_from_array(X=ys@GRAD, I=t, X_W=out)
        p@GRAD = scale(next@GRAD); xt@GRAD@RENAME@0 = scale(next@GRAD)
        h@GRAD@RENAME@0, w@GRAD = elementwise_mul_grad(X=h, Y=w, Out@GRAD=p@GRAD)
        xt@GRAD@RENAME@1, h@GRAD@RENAME@1 = elementwise_mul_grad(X=xt, Y=h, Out@GRAD=out@GRAD)
        h@GRAD = sum([h@GRAD@RENAME@0 h@GRAD@RENAME@1])
        m@GRAD = shrink_rnn_memory_grad(X=m, Out@GRAD=h@GRAD)
        )" + read_memory +
                   R"(
        xt@GRAD = sum([xt@GRAD@RENAME@0 xt@GRAD@RENAME@1])
        xs@GRAD = write_to_array(X=xt@GRAD, I=t)
      }
      ranked@GRAD = read_from_array(X=mem@GRAD, I=zero, X_W=ranked)
      h0@GRAD = reorder_lod_tensor_by_rank_grad(ranked@GRAD, table)
      x@GRAD = array_to_lod_tensor(xs@GRAD, table))",
               {{"x", x}, {"h0", Column("[1, 1]")}, {"w", Dense("[2]")}}, expected);
}

Case Branch(bool taken, std::string_view dx) {
  return Saved(Format("conditional_block_grad_{}", taken), R"(
      y = fill_zeros_like(x)
      Scope=scope, Out=[y] = conditional_block(Cond=yes, Input=[x], is_scalar_condition=true) { y = square(x) }
      y@GRAD = fill_any_like(y, value=1)
      Input@GRAD=[x@GRAD] = conditional_block_grad(Cond=yes, Input=[x], Out=[y], Out@GRAD=[y@GRAD], Scope=scope, is_scalar_condition=true) {
        x@GRAD = square_grad(X=x, Out=y, Out@GRAD=y@GRAD)
      })",
               {{"x", Seqs("[[3], [4]]")}, {"yes", Dense(Format("[{}]", taken), kBool)}},
               {{"x@GRAD", Seqs(dx)}});
}

Cases SavedGradientCases() {
  const std::string once = "mem@GRAD = write_to_array(X=m@GRAD, I=t)";
  const std::string in_halves = R"(
      half = scale(m@GRAD, scale=0.5)
      mem@GRAD@RENAME@0 = write_to_array(X=half, I=t); mem@GRAD@RENAME@1 = write_to_array(X=half, I=t)
      mem@GRAD = sum([mem@GRAD@RENAME@0 mem@GRAD@RENAME@1]))";
  const LoDTensor x = Seqs("[[4], [1, 2, 3]]");
  const Batch gradients = {{"x@GRAD", Seqs("[[1], [9, 6, 8]]")},
                           {"w@GRAD", Dense("[17]")},
                           {"h0@GRAD", Column("[4, 17]")}};
  return {
      Power(3, "[8]", "[60]"),
      Power(0, "[1]", "[0]"),
      DynamicRnn("rnn", once, x, gradients),
      DynamicRnn("rnn_that_reads_its_memory_twice", in_halves, x, gradients),
      DynamicRnn(
          "rnn_of_empty_sequences", once, Seqs("[[], []]"),
          {{"x@GRAD", Seqs("[[], []]")}, {"w@GRAD", Dense("[0]")}, {"h0@GRAD", Column("[0, 0]")}}),
      Branch(true, "[[6], [8]]"),
      Branch(false, "[[0], [0]]"),
      Saved("gradient_that_nothing_writes", R"(
                y = tanh(x); x@GRAD = tanh_grad(Out=y, Out@GRAD=y@GRAD)
                a = shrink_rnn_memory_grad(X=x); b = rnn_memory_helper_grad(X=x, Out=y, Out@GRAD=z@GRAD))",
            {{"x", Seqs("[[3], [4]]")}},
            {{"x@GRAD", Seqs("[[0], [0]]")}, {"a", Seqs("[[0], [0]]")}, {"b", Seqs("[[0], [0]]")}}),
      Saved("add_grad_without_x", "dx, dy = elementwise_add_grad(Y=y, Out@GRAD=dz)",
            {{"y", Dense("[0, 0]")}, {"dz", Dense("[[1, 2], [3, 4]]")}},
            {{"dx", Dense("[[1, 2], [3, 4]]")}, {"dy", Dense("[4, 6]")}}),
  };
}
LODFLOW_CASES(SavedGradientCases);

}  // namespace
}  // namespace lodflow::test
