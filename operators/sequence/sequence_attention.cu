// For each sequence and head:   P = softmax(scale × Q·Kᵀ),   Out = P·V.
//
// P exists only a tile at a time. The forward pass keeps a running maximum and sum for each query,
// and rescales what it has added up whenever the maximum grows. The backward pass makes each tile
// again from the log-sum-exp of its rows:
//
//   dS = scale × P * (dOut·Vᵀ - Σ dOut * Out),   dQ = dS·K,   dK = dSᵀ·Q,   dV = Pᵀ·dOut
#include <algorithm>
#include <cmath>
#include <limits>

#include "framework/registry.h"
#include "operators/sequence/crew.h"
#include "operators/sequence/layout.h"
#include "platform/expression.h"
#include "platform/simd.h"

namespace lodflow {
namespace {

// Some queries against some keys of one sequence, as rows of Q and K. No two tasks write the same
// memory, so results do not depend on their order.
struct Task {
  Range queries;
  Range keys;
  // The query in row r sees no key after row r + reach.
  int64_t reach;
  bool writes_queries;
  bool writes_keys;

  // How many of the `count` keys from `first` on a query sees.
  LODFLOW_DEVICE int64_t Seen(int64_t query, int64_t first, int64_t count) const {
    return Max<int64_t>(0, Min(count, query + reach + 1 - first));
  }
};

// Q, K and V, or their gradients.
template <class T>
struct Operands {
  Matrix<T> q, k, v;
};

template <class T>
struct Heads {
  int64_t count;
  int64_t key_width;
  int64_t value_width;
  T scale;

  template <class U>
  LODFLOW_DEVICE Operands<U> Of(const Operands<U>& all, int64_t head) const {
    return {all.q.From(0, head * key_width), all.k.From(0, head * key_width),
            all.v.From(0, head * value_width)};
  }
};

// Calls `visit(first query, queries, first key, keys)` for each tile in which a key is seen.
template <class T, class Visit>
LODFLOW_DEVICE void ForEachTile(const Task& task, const Visit& visit) {
  constexpr int64_t kSide = kTileSide<T>;
  for (int64_t query = task.queries.begin; query < task.queries.end; query += kSide) {
    const int64_t queries = Min(kSide, task.queries.end - query);
    for (int64_t key = task.keys.begin; key < task.keys.end; key += kSide) {
      const int64_t keys = task.Seen(query + queries - 1, key, Min(kSide, task.keys.end - key));
      if (keys > 0) visit(query, queries, key, keys);
    }
  }
}

// Scales the first `seen` scores. Returns the largest, or `max` if that is larger.
template <class T>
LODFLOW_DEVICE T ScaleScores(Team team, T* scores, int64_t seen, T scale, T max) {
#ifndef __CUDACC__
#pragma omp simd reduction(max : max)
#endif
  for (int64_t j = team.lane; j < seen; j += Team::kSize) {
    const T score = scores[j] * scale;
    scores[j] = score;
    max = score > max ? score : max;
  }
  return team.Reduce(max, [](T a, T b) { return Max(a, b); });
}

// The first `seen` scores become exp(score - shift), and the others 0. Returns their sum.
template <class T>
LODFLOW_DEVICE T Exponentiate(Team team, T* scores, int64_t seen, int64_t keys, T shift) {
  if constexpr (!kOnGpu && std::is_same_v<T, float>) {
    std::fill(scores + seen, scores + keys, T(0));
    return simd::ShiftedExp(scores, shift, scores, seen);
  } else {
    T sum = 0;
    for (int64_t j = team.lane; j < keys; j += Team::kSize) {
      sum += scores[j] = j < seen ? Exp(scores[j] - shift) : T(0);
    }
    return team.Sum(sum);
  }
}

// One tile of queries against all their keys. `out` starts at zero.
template <class T>
LODFLOW_DEVICE void Attend(const Crew<T>& crew, const Task& task, const Heads<T>& heads,
                           const Operands<const T>& in, Matrix<T> out, Matrix<T> log_sums) {
  const Matrix<T> scores = crew.bench.Tile(0);
  T* maxima = crew.bench.vectors[0];
  T* sums = crew.bench.vectors[1];
  const int64_t rows = task.queries.end - task.queries.begin;
  crew.ForEachRow(rows, [&](int64_t r, Team team) {
    if (team.lane != 0) return;
    maxima[r] = std::numeric_limits<T>::lowest();
    sums[r] = 0;
  });
  ForEachTile<T>(task, [&](int64_t query, int64_t queries, int64_t key, int64_t keys) {
    crew.Multiply(queries, keys, heads.key_width, in.q.From(query), in.k.From(key).Transposed(),
                  scores, false);
    crew.ForEachRow(queries, [&](int64_t r, Team team) {
      const int64_t seen = task.Seen(query + r, key, keys);
      const T old_max = maxima[r];
      const T max = ScaleScores(team, scores[r], seen, heads.scale, old_max);
      const T sum = Exponentiate(team, scores[r], seen, keys, max);
      const T fade = max == old_max || key == task.keys.begin ? T(1) : Exp(old_max - max);
      T* total = out[query + r];
      if (fade != 1) {
        for (int64_t j = team.lane; j < heads.value_width; j += Team::kSize) total[j] *= fade;
      }
      team.Sync();
      if (team.lane != 0) return;
      maxima[r] = max;
      sums[r] = sums[r] * fade + sum;
    });
    crew.Multiply(queries, heads.value_width, keys, scores, in.v.From(key), out.From(query), true);
  });
  crew.ForEachRow(rows, [&](int64_t r, Team team) {
    const bool blind = sums[r] == 0;
    const T inverse = blind ? T(0) : 1 / sums[r];
    T* total = out[task.queries.begin + r];
    for (int64_t j = team.lane; j < heads.value_width; j += Team::kSize) total[j] *= inverse;
    if (team.lane == 0) *log_sums[task.queries.begin + r] = blind ? T(0) : maxima[r] + Log(sums[r]);
  });
}

// Adds to the gradients `d`. `dots` is Σ dOut * Out.
template <class T>
LODFLOW_DEVICE void AttendBack(const Crew<T>& crew, const Task& task, const Heads<T>& heads,
                               const Operands<const T>& in, Matrix<const T> dout,
                               Matrix<const T> log_sums, Matrix<const T> dots,
                               const Operands<T>& d) {
  const Matrix<T> p = crew.bench.Tile(0);
  const Matrix<T> ds = crew.bench.Tile(1);
  ForEachTile<T>(task, [&](int64_t query, int64_t queries, int64_t key, int64_t keys) {
    crew.Multiply(queries, keys, heads.key_width, in.q.From(query), in.k.From(key).Transposed(), p,
                  false);
    crew.Multiply(queries, keys, heads.value_width, dout.From(query), in.v.From(key).Transposed(),
                  ds, false);
    crew.ForEachRow(queries, [&](int64_t r, Team team) {
      const T scale = heads.scale;
      const T dot = *dots[query + r];
      T* weights = p[r];
      T* slopes = ds[r];
      for (int64_t j = team.lane; j < keys; j += Team::kSize) weights[j] *= scale;
      Exponentiate(team, weights, task.Seen(query + r, key, keys), keys, *log_sums[query + r]);
      for (int64_t j = team.lane; j < keys; j += Team::kSize) {
        slopes[j] = scale * weights[j] * (slopes[j] - dot);
      }
    });
    if (task.writes_queries) {
      crew.Multiply(queries, heads.key_width, keys, ds, in.k.From(key), d.q.From(query), true);
    }
    if (!task.writes_keys) return;
    crew.Multiply(keys, heads.key_width, queries, ds.Transposed(), in.q.From(query), d.k.From(key),
                  true);
    crew.Multiply(keys, heads.value_width, queries, p.Transposed(), dout.From(query), d.v.From(key),
                  true);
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

int64_t Pairs(const Task& task) { return task.queries.size() * task.keys.size(); }

// An output to add to, or scratch memory if it is unwanted.
template <class T>
Matrix<T> Zeros(Context& ctx, OutputSlot slot, const Dims& dims) {
  const T zero = 0;
  T* data = ctx.WriteOrScratch<T>(slot, dims.Product());
  ctx.device().Fill(kTypeOf<T>, data, dims.Product(), &zero);
  return {data, dims[1]};
}

struct AttentionBase : Operator {
  using Operator::Operator;
  InputSlot q = Input("Q", "N sequences of queries: [T, heads × D].");
  InputSlot k = Input("K", "N sequences of keys: [S, heads × D].");
  InputSlot v = Input("V", "A value for each key: [S, heads × E].");
  int num_heads = Attr("num_heads", 1, "The columns are cut into this many equal parts.");
  bool causal = Attr("causal", false,
                     "Hides later keys. The last query lines up with the last key: of L queries "
                     "and M keys, query t sees keys 0 to t + M - L.");
  double scale = Attr("scale", 0.0, "The factor of the scores; 0 means 1 / √D.");

  Dims OutDims(Context& ctx) const {
    LODFLOW_CHECK(num_heads > 0, "num_heads is {}, but must be positive", num_heads);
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
  Heads<T> HeadsOf(Context& ctx) const {
    const int64_t width = ctx.DimsOf(q)[1] / num_heads;
    return {num_heads, width, ctx.DimsOf(v)[1] / num_heads,
            static_cast<T>(scale != 0 ? scale : 1 / std::sqrt(width))};
  }

  template <class T>
  Operands<const T> Inputs(Context& ctx) const {
    const auto matrix = [&](InputSlot slot) {
      return Matrix<const T>{ctx.Read<T>(slot), ctx.DimsOf(slot)[1]};
    };
    return {matrix(q), matrix(k), matrix(v)};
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
      const int64_t reach = causal ? keys[i] - queries[i] : keys[i];
      work.sequences.push_back(
          {{queries[i - 1], queries[i]}, {keys[i - 1], keys[i]}, reach, true, true});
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

  void InferShape(Context& ctx) const override {
    const Dims dims = OutDims(ctx);
    ctx.SetShape(out, ctx.TypeOf(q), dims);
    ctx.ShareLoD(q, out);
    ctx.SetShape(log_sum_exp, ctx.TypeOf(q), {dims[0], num_heads});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Work work = WorkOf(ctx);
    PooledVector<Task> list;
    for (const Task& task : work.sequences) AddTiles(task, &Task::queries, kTileSide<T>, list);
    const Task* tasks = ctx.Upload(list);
    const Heads<T> heads = HeadsOf<T>(ctx);
    const Operands<const T> in = Inputs<T>(ctx);
    const Matrix<T> result = Zeros<T>(ctx, out, OutDims(ctx));
    const Matrix<T> log_sums = {ctx.WriteOrScratch<T>(log_sum_exp, ctx.DimsOf(q)[0] * num_heads),
                                num_heads};
    ForEachTask<T>(
        ctx.device(), std::ssize(list) * num_heads, work.cost,
        LODFLOW_LAMBDA(int64_t i, const Crew<T>& crew) {
          const int64_t head = i % heads.count;
          Attend(crew, Task(tasks[i / heads.count]), heads, heads.Of(in, head),
                 result.From(0, head * heads.value_width), log_sums.From(0, head));
        });
  }
};

struct AttentionGrad : AttentionBase {
  using AttentionBase::AttentionBase;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot log_sum_exp = Input("LogSumExp", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dq = Output("Q@GRAD", "The gradient of Q.", kOptional);
  OutputSlot dk = Output("K@GRAD", "The gradient of K.", kOptional);
  OutputSlot dv = Output("V@GRAD", "The gradient of V.", kOptional);

  void InferShape(Context& ctx) const override {
    const Dims dims = OutDims(ctx);
    ctx.ExpectShape(out, ctx.TypeOf(q), dims);
    ctx.ExpectShape(dout, ctx.TypeOf(q), dims);
    ctx.ExpectShape(log_sum_exp, ctx.TypeOf(q), {dims[0], num_heads});
    ctx.ShareShape(q, dq);
    ctx.ShareShape(k, dk);
    ctx.ShareShape(v, dv);
  }

  // A sequence is one task, unless that would leave workers idle. It is then gone through twice:
  // by tiles of queries for dQ, and by tiles of keys for dK and dV. The bits are the same.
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
    const Heads<T> heads = HeadsOf<T>(ctx);
    const int64_t lines = ctx.DimsOf(q)[0] * num_heads;
    const T* y = ctx.Read<T>(out);
    const Matrix<const T> dy = {ctx.Read<T>(dout), ctx.DimsOf(v)[1]};
    T* dots = ctx.Scratch<T>(lines);
    ForEachRow(
        ctx.device(), lines, heads.value_width, LODFLOW_LAMBDA(int64_t line, Team team) {
          const int64_t first = line * heads.value_width;
          T dot = 0;
          for (int64_t j = team.lane; j < heads.value_width; j += Team::kSize) {
            dot += dy.data[first + j] * y[first + j];
          }
          dot = team.Sum(dot);
          if (team.lane == 0) dots[line] = dot;
        });

    const Work work = WorkOf(ctx);
    const PooledVector<Task> list = Tasks(ctx, work, kTileSide<T>);
    const Task* tasks = ctx.Upload(list);
    const Operands<const T> in = Inputs<T>(ctx);
    const Operands<T> gradients = {Zeros<T>(ctx, dq, ctx.DimsOf(q)),
                                   Zeros<T>(ctx, dk, ctx.DimsOf(k)),
                                   Zeros<T>(ctx, dv, ctx.DimsOf(v))};
    const T* log_sums = ctx.Read<T>(log_sum_exp);
    ForEachTask<T>(
        ctx.device(), std::ssize(list) * num_heads, 3 * work.cost,
        LODFLOW_LAMBDA(int64_t i, const Crew<T>& crew) {
          const int64_t head = i % heads.count;
          AttendBack<T>(crew, Task(tasks[i / heads.count]), heads, heads.Of(in, head),
                        dy.From(0, head * heads.value_width), {log_sums + head, heads.count},
                        {dots + head, heads.count}, heads.Of(gradients, head));
        });
  }
};

LODFLOW_OPERATOR(sequence_attention, Attention, PlainGradient,
                 "Scaled dot-product attention of each last-level sequence of queries over its own "
                 "keys and values. It needs no padding, and its memory is linear in the lengths.");
LODFLOW_KERNELS(sequence_attention, Attention, float, double);
LODFLOW_OPERATOR(sequence_attention_grad, AttentionGrad, NotDifferentiable,
                 "The gradient of sequence_attention.");
LODFLOW_KERNELS(sequence_attention_grad, AttentionGrad, float, double);

}  // namespace
}  // namespace lodflow
