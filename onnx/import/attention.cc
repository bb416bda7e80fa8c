#include <cmath>

#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

// [batch, steps, heads × size] as [batch, heads, steps, size].
Value SplitHeads(N n, const Value& x, const char* heads) {
  if (x.rank() == 4) return x;
  return MoveAxis(Reshape(x, Constant(Integers{0, 0, n.Int(heads), -1}), false), 2, 1);
}

Value JoinHeads(const Value& x, const Value& like) {
  return like.rank() == 4 ? x : Flatten(MoveAxis(x, 1, 2), 2, 2);
}

// Each head of keys or values, once for each head of queries in its group.
Value ForEachQueryHead(const Value& x, const Value& queries) {
  const Value copies = SizeOf(queries, 1) / SizeOf(x, 1);
  if (copies.IsAll(1)) return x;
  return Flatten(Broadcast(Unsqueeze(x, Integers{2}), Concat({copies, Constant(Integers{1, 1})})),
                 1, 2);
}

// Whether each query may see each key, by their positions. Null if all may.
Value VisibleKeys(N n, const Value& queries, const Value& keys) {
  const Value key = Arange(SizeOf(keys, 2));
  const Value lengths = n[6] ? Unsqueeze(AsVector(n[6]), Integers{1, 2, 3}) : Value();
  Value query = Unsqueeze(Arange(SizeOf(queries, 2)), Integers{1});
  if (n[4] || lengths) query = query + (n[4] ? SizeOf(n[4], 2) : lengths - SizeOf(queries, 2));
  Value visible;
  const auto require = [&](const Value& condition) {
    visible = visible ? Apply("logical_and", visible, condition) : condition;
  };
  const int64_t left = n.Int("left_window_size", -1);
  const int64_t right = n.Flag("is_causal") ? 0 : n.Int("right_window_size", -1);
  if (left >= 0) require(Apply("less_equal", query - key, Constant(Integers{left})));
  if (right >= 0) require(Apply("less_equal", key - query, Constant(Integers{right})));
  if (lengths) require(key < lengths);
  return visible;
}

// What is added to the scores. Null if nothing is.
Value ScoreBias(N n, const Value& queries, const Value& keys) {
  const Value hidden = Like(queries, -HUGE_VAL);
  Value bias = n[3];
  if (bias) {
    bias = bias.dtype() == DataType::kBool ? Where(bias, Like(queries, 0), hidden)
                                           : Cast(bias, queries.dtype());
    bias = PadWith(bias, bias.Axis(-1), Constant(Integers{0}), SizeOf(keys, 2) - SizeOf(bias, -1),
                   hidden);
  }
  const Value visible = VisibleKeys(n, queries, keys);
  return visible ? Where(visible, bias ? bias : Like(queries, 0), hidden) : bias;
}

Values TranslateAttention(N n) {
  const Value q = Widened(SplitHeads(n, n[0], "q_num_heads"));
  Value k = SplitHeads(n, n[1], "kv_num_heads"), v = SplitHeads(n, n[2], "kv_num_heads");
  if (n[4] || n[5]) {
    k = Concat({n[4], k}, 2);
    v = Concat({n[5], v}, 2);
  }
  const Value scale =
      n.Has("scale") ? Like(q, n.Float("scale")) : Apply("rsqrt", Cast(SizeOf(q, 3), q.dtype()));
  // The scores after each of four steps.
  Values scores = {MatMul(q * scale, MoveAxis(ForEachQueryHead(Widened(k), q), 2, 3))};
  const double cap = n.Float("softcap", 0);
  scores.push_back(cap > 0 ? Apply("tanh", scores[0] / cap) * cap : scores[0]);
  const Value bias = ScoreBias(n, q, k);
  scores.push_back(bias ? scores[1] + bias : scores[1]);
  const bool in_double = n.Type("softmax_precision", q.dtype()) == DataType::kFloat64;
  Value weights =
      Cast(Softmax(Cast(scores[2], in_double ? DataType::kFloat64 : q.dtype()), 3), q.dtype());
  // A query that sees no key gets zeros.
  if (bias)
    weights =
        Where(Equal(Reduce("reduce_max", bias, {-1}), Like(q, -HUGE_VAL)), Like(q, 0), weights);
  scores.push_back(weights);
  const int64_t step = n.Int("qk_matmul_output_mode", 0);
  LODFLOW_CHECK(step >= 0 && step < std::ssize(scores), "qk_matmul_output_mode is {}", step);
  const Value y = JoinHeads(MatMul(weights, ForEachQueryHead(Cast(v, q.dtype()), q)), n[0]);
  return {Cast(y, n[0].dtype()), k, v, Cast(scores[step], n[0].dtype())};
}

Value TranslateRotaryEmbedding(N n) {
  const Value x = Widened(SplitHeads(n, n[0], "num_heads"));
  const auto at_positions = [&](const Value& table) {
    return Unsqueeze(Widened(n[3] ? Take(table, n[3]) : table), Integers{1});
  };
  const Value cosines = at_positions(n[1]), sines = at_positions(n[2]);
  const int64_t size =
      n.Int("rotary_embedding_dim", 0) > 0 ? n.Int("rotary_embedding_dim") : x.size(3);
  if (size == kUnknown) throw Unsupported{"heads whose size varies"};
  const bool interleaved = n.Flag("interleaved");
  const Value a = interleaved ? Slice(x, 3, 0, size, 2) : Slice(x, 3, 0, size / 2);
  const Value b = interleaved ? Slice(x, 3, 1, size, 2) : Slice(x, 3, size / 2, size);
  const Integers pair = {interleaved ? 4 : 3};
  const Value turned =
      Concat({Unsqueeze(cosines * a - sines * b, pair), Unsqueeze(sines * a + cosines * b, pair)},
             pair[0]);
  return Cast(JoinHeads(Concat({Flatten(turned, 3, 2), Slice(x, 3, size, kToTheEnd)}, 3), n[0]),
              n[0].dtype());
}

}  // namespace

Translations AttentionTranslations() {
  return {
      {"Attention", 7,
       "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode "
       "right_window_size scale softcap softmax_precision",
       TranslateAttention},
      {"RotaryEmbedding", 4, "interleaved num_heads rotary_embedding_dim",
       TranslateRotaryEmbedding},
  };
}

}  // namespace lodflow::onnx::importing
