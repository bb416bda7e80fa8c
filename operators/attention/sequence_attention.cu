// Flash attention over sequences without padding. For each sequence and head:
//
//   P = softmax(scale × Q·Kᵀ + bias),   Out = P·V.
//
// P exists only a tile at a time. The forward pass is an online softmax: it keeps a running maximum
// and sum for each query, and rescales what it has added up whenever the maximum grows. The
// backward pass recomputes each tile from the log-sum-exp of its rows:
//
//   dS = scale × P * (dOut·Vᵀ - Σ dOut * Out),   dQ = dS·K,   dK = dSᵀ·Q,   dV = Pᵀ·dOut
//
// Dropout multiplies P in Out and in dV, and dOut·Vᵀ in dS.
#include <algorithm>
#include <cmath>
#include <limits>

#include "framework/registry.h"
#include "operators/attention/position_bias.h"
#include "operators/attention/thread_block.h"
#include "operators/attention/weight_dropout.h"
#include "operators/common/team_sums.h"
#include "operators/sequence/layout.h"
#include "platform/cpu/simd.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

// Some queries against some keys of one sequence, as rows of Q and K. No two tasks write the same
// memory, so results do not depend on their order.
struct Task {
  Range queries;
  Range keys;
  // The query in row r sees the `window` keys up to row r + reach.
  int64_t reach;
  int64_t window;
  // It lines up with the key in row r + shift.
  int64_t shift;
  bool writes_queries;
  bool writes_keys;

  // Which of the `count` keys from `first` on a query sees.
  LODFLOW_DEVICE Range Seen(int64_t query, int64_t first, int64_t count) const {
    const int64_t end = query + reach + 1 - first;
    return {Max<int64_t>(0, Min(count, end - window)), Max<int64_t>(0, Min(count, end))};
  }
};

// Q, K and V, or their gradients.
template <class T>
struct Operands {
  Matrix<T> q, k, v;
  PositionBias<T> bias = {};
};

template <class T>
struct Heads {
  int64_t count;
  int64_t key_width;
  int64_t value_width;
  T scale;
  WeightDropout dropout;

  template <class U>
  LODFLOW_DEVICE Operands<U> Of(const Operands<U>& all, int64_t head) const {
    return {all.q.From(0, head * key_width), all.k.From(0, head * key_width),
            all.v.From(0, head * value_width), all.bias.Row(head)};
  }
};

// Calls `visit(first query, queries, first key, keys)` for each tile in which a key is seen.
template <class T, class Visit>
LODFLOW_DEVICE void ForEachTile(const Task& task, const Visit& visit) {
  constexpr int64_t kSide = kTileSide<T>;
  for (int64_t query = task.queries.begin; query < task.queries.end; query += kSide) {
    const int64_t queries = Min(kSide, task.queries.end - query);
    const int64_t all = task.keys.end - task.keys.begin;
    const int64_t past = task.Seen(query, task.keys.begin, all).begin;
    const int64_t end = task.Seen(query + queries - 1, task.keys.begin, all).end;
    for (int64_t key = past / kSide * kSide; key < end && past < end; key += kSide)
      visit(query, queries, task.keys.begin + key, Min(kSide, end - key));
  }
}

// A tile of P or of dS, which is 0 where a key is hidden from a query. In a GEMM, 0 would not
// hide a NaN, so an operand that has one is taken a row at a time.
template <class T, class Block>
struct Weights {
  const Block& block;
  const Task& task;
  int64_t query, queries, key, keys;

  LODFLOW_DEVICE Range Seen(int64_t r) const { return task.Seen(query + r, key, keys); }
  LODFLOW_DEVICE bool HidesNone() const {
    return Seen(0).end == keys && Seen(queries - 1).begin == 0;
  }

  // to[queries] += tile · from[keys]
  LODFLOW_DEVICE void AddToQueries(Matrix<T> tile, Matrix<const T> from, int64_t width,
                                   Matrix<T> to) const {
    const int64_t rows = HidesNone() || block.IsFinite(keys, width, from.From(key)) ? queries : 1;
    for (int64_t r = 0; r < queries; r += rows) {
      const int64_t first = Seen(r).begin;
      block.Multiply(rows, width, Seen(r + rows - 1).end - first, tile.From(r, first),
                     from.From(key + first), to.From(query + r), true);
    }
  }

  // to[keys] += tileᵀ · from[queries]
  LODFLOW_DEVICE void AddToKeys(Matrix<T> tile, Matrix<const T> from, int64_t width,
                                Matrix<T> to) const {
    const int64_t rows = HidesNone() || block.IsFinite(queries, width, from.From(query)) ? keys : 1;
    for (int64_t j = 0; j < keys; j += rows) {
      const int64_t nearest = key + j - task.reach - query;  // The first query to see key j.
      const int64_t first = Max<int64_t>(0, nearest);
      const int64_t end = Max(first, Min(queries, nearest + rows - 1 + task.window));
      block.Multiply(rows, width, end - first, tile.From(first, j).Transposed(),
                     from.From(query + first), to.From(key + j), true);
    }
  }
};

// In a long sequence, sums move to totals in double after each k-block of this many rows, so that
// their rounding does not grow with the length.
constexpr int64_t kKBlock = 4096;

// Whether `count` rows from `first` on end a k-block of `range`, and more follow.
LODFLOW_DEVICE bool EndsKBlock(Range range, int64_t first, int64_t count) {
  return (first + count - range.begin) % kKBlock == 0 && first + count < range.end;
}

template <class T, class Block>
LODFLOW_DEVICE void MoveSums(const Block& block, int64_t first, int64_t rows, int64_t width,
                             Matrix<T> sums, Matrix<double> totals) {
  block.ForEachRow(rows, [&](int64_t r, Team team) {
    for (int64_t j = team.lane; j < width; j += Team::kSize) {
      totals[first + r][j] += sums[first + r][j];
      sums[first + r][j] = 0;
    }
  });
}

// For scores that have yet to be scaled. `distance` is that of the first.
template <class T>
LODFLOW_DEVICE void AddBias(Team team, PositionBias<const T> bias, int64_t distance, T scale,
                            int64_t keys, T* scores) {
  if (bias.values == nullptr) return;
  const T inverse = 1 / scale;
  for (int64_t j = team.lane; j < keys; j += Team::kSize) scores[j] += bias[distance + j] * inverse;
}

// Adds up the diagonals of a tile of dS, whose first element has that `distance`.
template <class T, class Block>
LODFLOW_DEVICE void AddToBias(const Block& block, Matrix<T> ds, int64_t queries, int64_t keys,
                              int64_t distance, T scale, PositionBias<T> sums) {
  const int64_t first = sums.ColumnOf(distance - queries + 1);
  block.ForEachRow(sums.ColumnOf(distance + keys - 1) - first + 1, [&](int64_t i, Team team) {
    const int64_t column = first + i;
    T sum = 0;
    for (int64_t r = team.lane; r < queries; r += Team::kSize) {
      const int64_t on_diagonal = column - sums.farthest - distance + r;
      const int64_t end = column + 1 == sums.Columns() ? keys : Min(keys, on_diagonal + 1);
      for (int64_t j = column == 0 ? 0 : Max<int64_t>(0, on_diagonal); j < end; ++j)
        sum += ds[r][j];
    }
    sum = team.Sum(sum);
    if (team.lane == 0) sums.values[column] += sum / scale;
  });
}

// Scales the scores that are `seen`. Returns the largest, or `max` if that is larger.
template <class T>
LODFLOW_DEVICE T ScaleScores(Team team, T* scores, Range seen, T scale, T max) {
  // Each worker keeps its own columns.
  const int64_t first =
      seen.begin + (team.lane - seen.begin % Team::kSize + Team::kSize) % Team::kSize;
#ifndef __CUDACC__
#pragma omp simd reduction(max : max)
#endif
  for (int64_t j = first; j < seen.end; j += Team::kSize) {
    const T score = scores[j] * scale;
    scores[j] = score;
    max = score > max ? score : max;
  }
  return team.Reduce(max, [](T a, T b) { return Max(a, b); });
}

// The scores that are `seen` become exp(score - shift), and the others 0. Returns their sum.
template <class T>
LODFLOW_DEVICE T Exponentiate(Team team, T* scores, Range seen, int64_t keys, T shift) {
  if constexpr (!kOnGpu && std::is_same_v<T, float>) {
    std::fill(scores, scores + seen.begin, T(0));
    std::fill(scores + seen.end, scores + keys, T(0));
    return simd::ShiftedExp(scores + seen.begin, shift, scores + seen.begin, seen.size());
  } else {
    T sum = 0;
    for (int64_t j = team.lane; j < keys; j += Team::kSize) {
      sum += scores[j] = j >= seen.begin && j < seen.end ? Exp(scores[j] - shift) : T(0);
    }
    return team.Sum(sum);
  }
}

// Applies dropout to `count` values of a query and head, for the keys from row `key` on.
template <class T>
LODFLOW_DEVICE void Drop(Team team, const Heads<T>& heads, int64_t head, int64_t query, int64_t key,
                         int64_t count, T* values) {
  const WeightDropout dropout = heads.dropout;
  if (!dropout.drops()) return;
  const uint32_t seed = dropout.SeedOf(query * heads.count + head);
  const auto first = static_cast<uint32_t>(key);
  for (int j = team.lane; j < count; j += Team::kSize)
    values[j] *= static_cast<T>(dropout.FactorOf(seed, first + j));
}

// One tile of queries against all their keys. `out` starts at zero. So do the `totals` of a long
// sequence, where a row has those of Out and then that of the weights.
template <class T, class Block>
LODFLOW_DEVICE void Attend(const Block& block, const Task& task, const Heads<T>& heads,
                           int64_t head, const Operands<const T>& in, Matrix<T> out,
                           Matrix<T> log_sums, Matrix<double> totals) {
  const Matrix<T> scores = block.shared.Tile(0);
  T* maxima = block.shared.vectors[0];
  T* sums = block.shared.vectors[1];
  const int64_t rows = task.queries.end - task.queries.begin;
  const int64_t width = heads.value_width;
  const bool is_long = task.keys.end - task.keys.begin > kKBlock;
  block.ForEachRow(rows, [&](int64_t r, Team team) {
    if (team.lane != 0) return;
    maxima[r] = std::numeric_limits<T>::lowest();
    sums[r] = 0;
  });
  ForEachTile<T>(task, [&](int64_t query, int64_t queries, int64_t key, int64_t keys) {
    block.Multiply(queries, keys, heads.key_width, in.q.From(query), in.k.From(key).Transposed(),
                   scores, false);
    block.ForEachRow(queries, [&](int64_t r, Team team) {
      const Range seen = task.Seen(query + r, key, keys);
      AddBias(team, in.bias, key - query - r - task.shift, heads.scale, keys, scores[r]);
      const T old_max = maxima[r];
      const T max = ScaleScores(team, scores[r], seen, heads.scale, old_max);
      const T sum = Exponentiate(team, scores[r], seen, keys, max);
      Drop(team, heads, head, query + r, key, keys, scores[r]);
      const T fade = max == old_max || key == task.keys.begin ? T(1) : Exp(old_max - max);
      T* total = out[query + r];
      if (fade != 1) {
        for (int64_t j = team.lane; j < width; j += Team::kSize) total[j] *= fade;
        for (int64_t j = team.lane; is_long && j <= width; j += Team::kSize)
          totals[query + r][j] *= fade;
      }
      team.Sync();
      if (team.lane != 0) return;
      maxima[r] = max;
      sums[r] = sums[r] * fade + sum;
    });
    Weights<T, Block>{block, task, query, queries, key, keys}.AddToQueries(scores, in.v, width,
                                                                           out);
    if (!EndsKBlock(task.keys, key, keys)) return;
    MoveSums(block, query, queries, width, out, totals);
    MoveSums(block, 0, queries, 1, Matrix<T>{sums, 1}, totals.From(query, width));
  });
  block.ForEachRow(rows, [&](int64_t r, Team team) {
    const int64_t query = task.queries.begin + r;
    const T sum = is_long ? static_cast<T>(totals[query][width] + sums[r]) : sums[r];
    const T inverse = sum == 0 ? T(0) : 1 / sum;
    T* total = out[query];
    for (int64_t j = team.lane; is_long && j < width; j += Team::kSize)
      total[j] = static_cast<T>(totals[query][j] + total[j]);
    for (int64_t j = team.lane; j < width; j += Team::kSize) total[j] *= inverse;
    if (team.lane == 0) *log_sums[query] = sum == 0 ? T(0) : maxima[r] + Log(sum);
  });
}

// Adds to the gradients `d`, and in a long sequence to their `totals`. `dots` is Σ dOut * Out.
template <class T, class Block>
LODFLOW_DEVICE void AttendBack(const Block& block, const Task& task, const Heads<T>& heads,
                               int64_t head, const Operands<const T>& in, Matrix<const T> dout,
                               Matrix<const T> log_sums, Matrix<const T> dots, const Operands<T>& d,
                               const Operands<double>& totals) {
  const Matrix<T> p = block.shared.Tile(0);
  const Matrix<T> ds = block.shared.Tile(1);
  ForEachTile<T>(task, [&](int64_t query, int64_t queries, int64_t key, int64_t keys) {
    block.Multiply(queries, keys, heads.key_width, in.q.From(query), in.k.From(key).Transposed(), p,
                   false);
    block.Multiply(queries, keys, heads.value_width, dout.From(query), in.v.From(key).Transposed(),
                   ds, false);
    block.ForEachRow(queries, [&](int64_t r, Team team) {
      const T scale = heads.scale;
      const T dot = *dots[query + r];
      T* weights = p[r];
      T* slopes = ds[r];
      AddBias(team, in.bias, key - query - r - task.shift, scale, keys, weights);
      for (int64_t j = team.lane; j < keys; j += Team::kSize) weights[j] *= scale;
      const Range seen = task.Seen(query + r, key, keys);
      Exponentiate(team, weights, seen, keys, *log_sums[query + r]);
      Drop(team, heads, head, query + r, key, keys, slopes);
      for (int64_t j = team.lane; j < keys; j += Team::kSize) {
        slopes[j] = MultiplyNoNan(scale * weights[j], slopes[j] - dot);
      }
      Drop(team, heads, head, query + r, key, keys, weights);
    });
    const Weights<T, Block> tile = {block, task, query, queries, key, keys};
    if (task.writes_queries) {
      if (d.bias.values != nullptr)
        AddToBias(block, ds, queries, keys, key - query - task.shift, heads.scale, d.bias);
      tile.AddToQueries(ds, in.k, heads.key_width, d.q);
      if (EndsKBlock(task.keys, key, keys))
        MoveSums(block, query, queries, heads.key_width, d.q, totals.q);
    }
    if (!task.writes_keys) return;
    tile.AddToKeys(ds, in.q, heads.key_width, d.k);
    tile.AddToKeys(p, dout, heads.value_width, d.v);
    if (!EndsKBlock(task.queries, query, queries)) return;
    MoveSums(block, key, keys, heads.key_width, d.k, totals.k);
    MoveSums(block, key, keys, heads.value_width, d.v, totals.v);
  });
}

// Adds `task` once for each tile of its queries, or of its keys.
void AddTiles(Task task, Range Task::*side, int64_t size, PooledVector<Task>& tasks) {
  const Range whole = task.*side;
  for (int64_t first = whole.begin; first < whole.end; first += size) {
    task.*side = {first, std::min(whole.end, first + size)};
    tasks.push_back(task);
  }
}

int64_t Pairs(const Task& task) {
  return task.queries.size() * std::min(task.keys.size(), task.window);
}

// An output to add to, or scratch memory if it is unwanted.
template <class T>
Matrix<T> Zeros(Context& ctx, OutputSlot slot, const Dims& dims) {
  const T zero = 0;
  T* data = ctx.WriteOrScratch<T>(slot, dims.Product());
  ctx.device().Fill(kTypeOf<T>, data, dims.Product(), &zero);
  return {data, dims[1]};
}

// Zeros, for sums over the sequences of `terms`. Without a long one, there is no memory.
Matrix<double> Totals(Context& ctx, InputSlot terms, const Dims& dims) {
  if (LongestSequence(ctx.LoDOf(terms)) <= kKBlock) return {nullptr, 0};
  return Zeros<double>(ctx, OutputSlot(), dims);
}

template <class T>
void AddTotals(DeviceContext& device, Matrix<double> totals, int64_t rows, T* sums) {
  const double* terms = totals.data;
  ForEach(
      device, rows * totals.pitch,
      LODFLOW_LAMBDA(int64_t i) { sums[i] = static_cast<T>(sums[i] + terms[i]); });
}

struct AttentionBase : Operator {
  using Operator::Operator;
  InputSlot q = Input("Q", "N sequences of queries: [T, heads × D].");
  InputSlot k = Input("K", "N sequences of keys: [S, heads × D].");
  InputSlot v = Input("V", "A value for each key: [S, heads × E].");
  InputSlot bias =
      Input("PositionBias",
            "[heads, 2 R + 1]: what is added to the score of a key that is from R rows "
            "before its query to R after. Farther keys get the outermost.",
            kOptional);
  int num_heads = Attr("num_heads", 1, "The columns are cut into this many equal parts.");
  bool causal = Attr("causal", false,
                     "Hides later keys. The last query lines up with the last key: of L queries "
                     "and M keys, query t sees keys 0 to t + M - L.");
  int window =
      Attr("window", 0,
           "If above 0, a query sees only the keys that are fewer rows than this from its own.");
  double scale = Attr("scale", 0.0, "The factor of the scores; 0 means 1 / √D.");
  DropoutAttributes dropout{*this};

  Dims OutDims(Context& ctx) const {
    LODFLOW_CHECK(num_heads > 0, "num_heads is {}, but must be positive", num_heads);
    LODFLOW_CHECK(window >= 0, "window is {}, but cannot be negative", window);
    if (ctx.Has(bias)) {
      ctx.ExpectShape(bias, ctx.TypeOf(q), {num_heads, kUnknown});
      LODFLOW_CHECK(ctx.DimsOf(bias)[1] % 2 != 0, "{} needs an odd number of columns",
                    ctx.Name(bias));
    }
    for (const InputSlot slot : {q, k, v}) {
      ctx.ExpectShape(slot, ctx.TypeOf(q), {kUnknown, kUnknown});
      const int64_t width = ctx.DimsOf(slot)[1];
      LODFLOW_CHECK(width == kUnknown || (width > 0 && width % num_heads == 0),
                    "{} has {} columns, which do not make {} equal heads", ctx.Name(slot), width,
                    num_heads);
    }
    ctx.ExpectShape(k, ctx.TypeOf(q), {kUnknown, ctx.DimsOf(q)[1]});
    ExpectSameLengths(ctx, v, k);
    const int64_t queries = SequencesOf(ctx.LoDOf(q)).count;
    const int64_t keys = SequencesOf(ctx.LoDOf(k)).count;
    LODFLOW_CHECK(queries == keys, "{} has {} sequences, but {} has {}", ctx.Name(q), queries,
                  ctx.Name(k), keys);
    return {ctx.DimsOf(q)[0], ctx.DimsOf(v)[1]};
  }

  template <class T>
  Heads<T> HeadsOf(Context& ctx, WeightDropout drawn) const {
    const int64_t width = ctx.DimsOf(q)[1] / num_heads;
    return {num_heads, width, ctx.DimsOf(v)[1] / num_heads,
            static_cast<T>(scale != 0 ? scale : 1 / std::sqrt(width)), drawn};
  }

  template <class T>
  Operands<const T> Inputs(Context& ctx) const {
    const auto matrix = [&](InputSlot slot) {
      return Matrix<const T>{ctx.Read<T>(slot), ctx.DimsOf(slot)[1]};
    };
    return {matrix(q),
            matrix(k),
            matrix(v),
            {ctx.ReadIfAny<T>(bias), ctx.Has(bias) ? ctx.DimsOf(bias)[1] / 2 : 0}};
  }

  struct Work {
    PooledVector<Task> sequences;
    int64_t pairs = 0;
    int64_t cost = 0;
  };
  Work WorkOf(Context& ctx) const {
    const std::span<const int64_t> queries = ctx.LoDOf(q).last();
    const std::span<const int64_t> keys = ctx.LoDOf(k).last();
    Work work;
    for (size_t i = 1; i < queries.size(); ++i) {
      const int64_t shift = keys[i] - queries[i];
      const int64_t around = (window > 0 ? window : queries[i] + keys[i]) - 1;
      const int64_t ahead = causal ? 0 : around;
      work.sequences.push_back({{queries[i - 1], queries[i]},
                                {keys[i - 1], keys[i]},
                                shift + ahead,
                                around + 1 + ahead,
                                shift,
                                true,
                                true});
      work.pairs += Pairs(work.sequences.back());
    }
    work.cost = work.pairs * (num_heads + ctx.DimsOf(q)[1] / 8);
    return work;
  }
};

struct Attention : AttentionBase {
  using AttentionBase::AttentionBase;
  OutputSlot out = Output("Out", "[T, heads × E], with Q's LoD. Zeros for a query with no keys.");
  OutputSlot log_sum_exp = Output("LogSumExp", "[T, heads], for the gradient.", kOptional);
  OutputSlot seed = Output("Seed", "That of dropout, for the gradient.", kOptional);

  bool IsRandom() const override { return dropout.drops(); }
  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({q, k, v}); }

  void InferShape(Context& ctx) const override {
    const Dims dims = OutDims(ctx);
    ctx.ShareShape(q, out, dims);
    ctx.SetShape(log_sum_exp, ctx.TypeOf(q), {dims[0], num_heads});
    dropout.InferSeed(ctx, seed);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Work work = WorkOf(ctx);
    PooledVector<Task> list;
    for (const Task& task : work.sequences) AddTiles(task, &Task::queries, kTileSide<T>, list);
    const Task* tasks = ctx.Upload(list);
    const Heads<T> heads = HeadsOf<T>(ctx, dropout.Draw(ctx, seed));
    const Operands<const T> in = Inputs<T>(ctx);
    const Matrix<T> result = Zeros<T>(ctx, out, OutDims(ctx));
    const Matrix<T> log_sums = {ctx.WriteOrScratch<T>(log_sum_exp, ctx.DimsOf(q)[0] * num_heads),
                                num_heads};
    const Matrix<double> totals =
        Totals(ctx, k, {ctx.DimsOf(q)[0], num_heads * (heads.value_width + 1)});
    ForEachTask<T>(
        ctx.device(), std::ssize(list) * num_heads, work.cost,
        LODFLOW_LAMBDA(int64_t i, const auto& block) {
          const int64_t head = i % heads.count;
          Attend(block, Task(tasks[i / heads.count]), heads, head, heads.Of(in, head),
                 result.From(0, head * heads.value_width), log_sums.From(0, head),
                 totals.From(0, head * (heads.value_width + 1)));
        });
  }
};

struct AttentionGrad : AttentionBase {
  using AttentionBase::AttentionBase;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot log_sum_exp = Input("LogSumExp", "From the forward operator.");
  InputSlot seed = dropout.SeedInput(*this);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dq = Output("Q@GRAD", "The gradient of Q.", kOptional);
  OutputSlot dk = Output("K@GRAD", "The gradient of K.", kOptional);
  OutputSlot dv = Output("V@GRAD", "The gradient of V.", kOptional);
  OutputSlot dbias = Output("PositionBias@GRAD", "The gradient of PositionBias.", kOptional);

  void InferShape(Context& ctx) const override {
    const Dims dims = OutDims(ctx);
    ctx.ExpectShape(out, ctx.TypeOf(q), dims);
    ctx.ExpectShape(dout, ctx.TypeOf(q), dims);
    ctx.ExpectShape(log_sum_exp, ctx.TypeOf(q), {dims[0], num_heads});
    ctx.ShareShape(q, dq);
    ctx.ShareShape(k, dk);
    ctx.ShareShape(v, dv);
    if (ctx.Has(bias)) ctx.ShareShape(bias, dbias);
  }

  // A sequence is one task, unless that would leave workers idle. It is then gone through twice:
  // by tiles of queries for dQ, and by tiles of keys for dK and dV. Their bits are the same.
  PooledVector<Task> Tasks(Context& ctx, const Work& work, int64_t side) const {
    const int64_t threads = ctx.device().threads;
    PooledVector<Task> tasks;
    for (Task task : work.sequences) {
      const bool one_tile = task.queries.size() <= side && task.keys.size() <= side;
      const bool fair = !kOnGpu && Pairs(task) * (2 * threads - 1) <= work.pairs * num_heads;
      if (one_tile || fair) {
        tasks.push_back(task);
        continue;
      }
      task.writes_keys = false;
      AddTiles(task, &Task::queries, side, tasks);
      std::swap(task.writes_queries, task.writes_keys);
      AddTiles(task, &Task::keys, side, tasks);
    }
    return tasks;
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Heads<T> heads = HeadsOf<T>(ctx, dropout.Drawn(ctx, seed));
    const int64_t lines = ctx.DimsOf(q)[0] * num_heads;
    const T* y = ctx.Read<T>(out);
    const Matrix<const T> dy = {ctx.Read<T>(dout), ctx.DimsOf(v)[1]};
    T* dots = ctx.Scratch<T>(lines);
    ForEachRow(
        ctx.device(), lines, heads.value_width, LODFLOW_LAMBDA(int64_t line, Team team) {
          const int64_t first = line * heads.value_width;
          const T dot = TeamSum<T>(team, heads.value_width,
                                   [&](int64_t j) { return dy.data[first + j] * y[first + j]; });
          if (team.lane == 0) dots[line] = dot;
        });

    const Work work = WorkOf(ctx);
    const PooledVector<Task> list = Tasks(ctx, work, kTileSide<T>);
    const Task* tasks = ctx.Upload(list);
    const Operands<const T> in = Inputs<T>(ctx);
    const Operands<T> gradients = {Zeros<T>(ctx, dq, ctx.DimsOf(q)),
                                   Zeros<T>(ctx, dk, ctx.DimsOf(k)),
                                   Zeros<T>(ctx, dv, ctx.DimsOf(v))};
    // Each task has sums of its own for the bias.
    const bool sums_bias = ctx.Has(bias) && ctx.Wants(dbias);
    const AxisSplit by_task = {1, std::ssize(list), num_heads * in.bias.Columns()};
    const PositionBias<T> bias_sums = {
        sums_bias ? Zeros<T>(ctx, OutputSlot(), {by_task.count, by_task.inner}).data : nullptr,
        in.bias.farthest};
    const T* log_sums = ctx.Read<T>(log_sum_exp);
    const Operands<double> totals = {Totals(ctx, k, ctx.DimsOf(q)), Totals(ctx, q, ctx.DimsOf(k)),
                                     Totals(ctx, q, ctx.DimsOf(v))};
    ForEachTask<T>(
        ctx.device(), std::ssize(list) * num_heads, 3 * work.cost,
        LODFLOW_LAMBDA(int64_t i, const auto& block) {
          const int64_t head = i % heads.count;
          Operands<T> d = heads.Of(gradients, head);
          d.bias = bias_sums.Row(i);
          AttendBack<T>(block, Task(tasks[i / heads.count]), heads, head, heads.Of(in, head),
                        dy.From(0, head * heads.value_width), {log_sums + head, heads.count},
                        {dots + head, heads.count}, d, heads.Of(totals, head));
        });
    if (sums_bias)
      ctx.device().SumAxis(kTypeOf<T>, bias_sums.values, by_task, 1, ctx.Write<T>(dbias));
    AddTotals(ctx.device(), totals.q, ctx.DimsOf(q)[0], gradients.q.data);
    AddTotals(ctx.device(), totals.k, ctx.DimsOf(k)[0], gradients.k.data);
    AddTotals(ctx.device(), totals.v, ctx.DimsOf(v)[0], gradients.v.data);
  }
};

LODFLOW_DIFFERENTIABLE(
    sequence_attention, Attention, AttentionGrad,
    "Scaled dot-product attention of each last-level sequence of queries over its own "
    "keys and values. It needs no padding, and its memory is linear in the lengths.");

}  // namespace
}  // namespace lodflow
