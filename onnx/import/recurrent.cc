// LSTM, GRU and RNN. The usual forms are `sequence_rnn` and `gru`. The others are spelled out in a
// loop.
#include "onnx/import/loop.h"
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

struct CellKind {
  const char* mode;
  Integers order;  // Where ONNX has each of sequence_rnn's gates.
  Names activations;
  int states;
};

// An activation, which takes its constants from the front of the node's two lists.
class CellActivation {
 public:
  CellActivation(std::string name, std::vector<float>& alphas, std::vector<float>& betas)
      : name_(std::move(name)) {
    static const std::map<std::string, std::vector<double>> kDefaults = {
        {"affine", {1, 0}},
        {"elu", {1}},
        {"hardsigmoid", {0.2, 0.5}},
        {"leakyrelu", {0.01}},
        {"relu", {}},
        {"scaledtanh", {1, 1}},
        {"sigmoid", {}},
        {"softplus", {}},
        {"softsign", {}},
        {"tanh", {}},
        {"thresholdedrelu", {1}}};
    if (!kDefaults.contains(name_)) throw Unsupported{"the activation " + name_};
    constants_ = kDefaults.at(name_);
    for (size_t i = 0; i < constants_.size(); ++i) {
      std::vector<float>& list = i == 0 ? alphas : betas;
      if (list.empty()) continue;
      constants_[i] = list.front();
      list.erase(list.begin());
    }
  }

  Value operator()(const Value& x) const {
    if (constants_.empty()) return Apply(name_, x);
    const double alpha = constants_.front(), beta = constants_.back();
    if (name_ == "affine") return x * alpha + beta;
    if (name_ == "scaledtanh") return Apply("tanh", x * beta) * alpha;
    if (name_ == "hardsigmoid")
      return Apply("hard_sigmoid", x, {{"slope", alpha}, {"offset", beta}});
    if (name_ == "thresholdedrelu") return Where(Like(x, alpha) < x, x, Like(x, 0));
    return Apply(name_ == "elu" ? "elu" : "leaky_relu", x, {{"alpha", alpha}});
  }

 private:
  std::string name_;
  std::vector<double> constants_;
};

class RecurrentLayer {
 public:
  RecurrentLayer(N n, CellKind kind)
      : n_(n),
        kind_(std::move(kind)),
        direction_(n.Choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        units_(n.Int("hidden_size", n[2].size(-1))),
        x_(TimeMajor(n[0])) {
    LODFLOW_CHECK(units_ > 0 && units_ < INT32_MAX, "hidden_size is {}", units_);
    const int64_t sums = std::ssize(kind_.order) * units_;
    Expect(1, {directions_, sums, x_.size(2)});
    Expect(2, {directions_, sums, units_});
    Expect(3, {directions_, 2 * sums});
    Expect(4, {x_.size(1)});
    Expect(7, {directions_, 3 * units_});
    for (int k = 0; k < kind_.states; ++k)
      first_.push_back(IsZero(n[5 + k]) ? Value() : TimeMajor(n[5 + k]));
  }

  Values Translate() const {
    const Names names = ActivationNames();
    const bool resets_first = kind_.order.size() == 3 && !n_.Flag("linear_before_reset");
    Values results = !IsUsual(names) ? SpelledOut(names)
                     : resets_first  ? EachWay([&](int way) { return ResettingFirst(way); })
                                     : OnEngine(names[0] == "relu");
    if (n_.Flag("layout")) results[0] = MoveAxis(results[0], 2, 0);
    for (int k = 1; k <= kind_.states; ++k) {
      // An empty sequence ends with zeros, as in ONNX Runtime.
      if (n_[4] && first_[k - 1])
        results[k] = Where(Unsqueeze(Like(n_[4], 0) < n_[4], Integers{1}), results[k], Like(x_, 0));
      results[k] = TimeMajor(results[k]);
    }
    for (Value& result : results) result = Cast(result, n_[0].dtype());
    return results;
  }

 private:
  static bool IsZero(const Value& x) { return !x || x.facts().zeros || x.IsAll(0); }

  Value TimeMajor(const Value& x) const {
    LODFLOW_CHECK(x.rank() == 3, "an input or a state has the shape {}, but needs three axes",
                  x.dims());
    return n_.Flag("layout") ? MoveAxis(Widened(x), 0, 1) : Widened(x);
  }

  void Expect(int input, const Dims& dims) const {
    LODFLOW_CHECK(!n_[input] || MayEqual(n_[input].dims(), dims),
                  "its input {} has the shape {}, but must have {}", input, n_[input].dims(), dims);
  }

  Names ActivationNames() const {
    Names usual;
    for (int way = 0; way < directions_; ++way)
      usual.insert(usual.end(), kind_.activations.begin(), kind_.activations.end());
    Names names = n_.Get<Names>("activations", usual);
    // An RNN's default is two of them, even for one direction.
    LODFLOW_CHECK(names.size() >= usual.size(), "it has {} activations, but needs {}", names.size(),
                  usual.size());
    names.resize(usual.size());
    for (std::string& name : names)
      std::ranges::transform(name, name.begin(), [](unsigned char c) { return tolower(c); });
    return names;
  }

  bool IsUsual(const Names& names) const {
    const bool simple = kind_.order.size() == 1;
    for (size_t i = 0; i < names.size(); ++i) {
      const std::string usual =
          simple && names[0] == "relu" ? "relu" : kind_.activations[i % kind_.activations.size()];
      if (names[i] != usual) return false;
    }
    return !n_.Has("clip") && !n_.Flag("input_forget") && IsZero(n_[7]);
  }

  Value Chunk(const Value& x, int64_t axis, int64_t chunk) const {
    return Slice(x, axis, chunk * units_, (chunk + 1) * units_);
  }

  // For each direction, the gates from `first` on, in sequence_rnn's order.
  Values Reordered(const Value& weights, int64_t first = 0) const {
    if (!weights) return {};
    const int64_t each =
        weights.rank() == 2 ? 2 * std::ssize(kind_.order) : std::ssize(kind_.order);
    const Value count = Constant(Integers{directions_ * each * units_});
    const Value rows =
        Reshape(Widened(weights), Concat({count, Slice(Shape(weights), 0, 2, kToTheEnd)}));
    Values list;
    for (int way = 0; way < directions_; ++way) {
      Integers starts;
      for (const int64_t gate : kind_.order) starts.push_back((way * each + first + gate) * units_);
      const Value order =
          Unsqueeze(Constant(starts), Integers{1}) + Arange(Constant(Integers{units_}));
      list.push_back(Take(rows, AsVector(order)));
    }
    return list;
  }

  Values OnEngine(bool relu) const {
    const Value rows =
        n_[4] ? Emit("sequence_unpad", {{"X", MoveAxis(x_, 0, 1)}, {"Length", n_[4]}}) : x_;
    Values results = Emitter::Current().Emit("sequence_rnn",
                                             {{"Input", rows},
                                              {"InputWeight", Reordered(n_[1])},
                                              {"Weight", Reordered(n_[2])},
                                              {"InputBias", Reordered(n_[3])},
                                              {"Bias", Reordered(n_[3], std::ssize(kind_.order))},
                                              {"H0", first_[0]},
                                              {"C0", kind_.states > 1 ? first_[1] : Value()}},
                                             {{"mode", relu ? "RNN_RELU" : kind_.mode},
                                              {"is_reverse", direction_ == "reverse"},
                                              {"time_major", !n_[4]}},
                                             {"Out", "LastH", "LastC"});
    results.resize(1 + kind_.states);
    for (int k = 1; k <= kind_.states; ++k)
      results[k] = results[k].WithDims({directions_, x_.size(1), units_});
    Value& y = results[0];
    if (n_[4])
      y = Emit("sequence_to_layout", {{"X", y}, {"Sequences", rows}, {"Like", x_}},
               {{"layout", "time_major"}});
    y = MoveAxis(Reshape(y, Constant(Integers{0, 0, directions_, units_}), false), 2, 1);
    return results;
  }

  bool RunsBackward(int way) const { return way == 1 || direction_ == "reverse"; }

  // `one_way` gives Y and the last states of a direction, each with no axis for the direction.
  Values EachWay(const std::function<Values(int way)>& one_way) const {
    Values results(1 + kind_.states);
    for (int way = 0; way < directions_; ++way) {
      const Values own = one_way(way);
      for (size_t k = 0; k < results.size(); ++k) {
        const int64_t axis = k == 0 ? 1 : 0;
        const Value part = Unsqueeze(own[k], Integers{axis});
        results[k] = way == 0 ? part : Concat({results[k], part}, axis);
      }
    }
    return results;
  }

  // A GRU whose reset gate comes before the candidate's product.
  Values ResettingFirst(int way) const {
    const Value lengths = n_[4] ? n_[4] : Broadcast(SizeOf(x_, 0), SizeOf(x_, 1));
    const Value rows = Emit("sequence_unpad", {{"X", MoveAxis(x_, 0, 1)}, {"Length", lengths}});
    const auto own = [&](int input) { return MoveAxis(Widened(Take(n_[input], way)), 0, -1); };
    const Value weights =
        Concat({AsVector(Slice(own(2), 1, 0, 2 * units_)), AsVector(Chunk(own(2), 1, 2))});
    const Value bias =
        n_[3] ? Reduce("reduce_sum", Reshape(own(3), Constant(Integers{2, 3 * units_})), {0})
              : Value();
    const Value first = first_[0] ? Take(first_[0], way) : Value();
    const Value states = Emitter::Current().Emit(
        "gru",
        {{"Input", Emit("mul", {{"X", rows}, {"Y", own(1)}})},
         {"H0", first},
         {"Weight", Reshape(weights, Constant(Integers{units_, 3 * units_}))},
         {"Bias", bias}},
        {{"is_reverse", RunsBackward(way)}, {"origin_mode", true}}, {"Hidden"})[0];
    const Value pooled = Emit("sequence_pool", {{"X", states}},
                              {{"pooltype", RunsBackward(way) ? "FIRST" : "LAST"}});
    // The shape of a pool would be unknown even for feeds of fixed shapes.
    const Value shape = Concat({SizeOf(x_, 1), Constant(Integers{units_})});
    const Value last = Emit("reshape", {{"X", pooled}, {"Shape", shape}},
                            {{"shape", Integers{0, 0}}, {"allow_zero", true}})
                           .WithDims({x_.size(1), units_});
    return {Emit("sequence_to_layout", {{"X", states}, {"Sequences", rows}, {"Like", x_}},
                 {{"layout", "time_major"}}),
            first && !n_[4] ? Where(Like(lengths, 0) < SizeOf(x_, 0), last, first) : last};
  }

  // The next states, given a step's input times W, plus that side's bias.
  Values Step(int way, const Value& input, const Values& states,
              std::span<const CellActivation> f) const {
    const Value& h = states[0];
    const Value weights = MoveAxis(Widened(Take(n_[2], way)), 0, 1);
    const Value bias =
        n_[3] ? Slice(Widened(Take(n_[3], way)), 0, std::ssize(kind_.order) * units_, kToTheEnd)
              : Value();
    const auto recalled = [&](const Value& state, int chunk) {
      const Value product = MatMul(state, Chunk(weights, 1, chunk));
      return bias ? product + Chunk(bias, 0, chunk) : product;
    };
    const auto clipped = [&](const Value& sum) {
      return n_.Has("clip")
                 ? Min(Max(sum, Like(sum, -n_.Float("clip"))), Like(sum, n_.Float("clip")))
                 : sum;
    };
    const auto sum = [&](int chunk) { return Chunk(input, 1, chunk) + recalled(h, chunk); };
    const Value one = Like(h, 1);
    if (kind_.order.size() == 1) return {f[0](clipped(sum(0)))};
    if (kind_.order.size() == 3) {
      const Value update = f[0](clipped(sum(0))), reset = f[0](clipped(sum(1)));
      const Value old =
          n_.Flag("linear_before_reset") ? reset * recalled(h, 2) : recalled(reset * h, 2);
      return {(one - update) * f[1](clipped(Chunk(input, 1, 2) + old)) + update * h};
    }
    const auto gate = [&](int chunk, const Value& c) {
      return f[0](clipped(n_[7] ? sum(chunk) + Chunk(Widened(Take(n_[7], way)), 0, chunk) * c
                                : sum(chunk)));
    };
    const Value in = gate(0, states[1]),
                forget = n_.Flag("input_forget") ? one - in : gate(2, states[1]);
    const Value c = forget * states[1] + in * f[1](clipped(sum(3)));
    return {gate(1, c) * f[2](c), c};
  }

  // Beyond its length, a sequence keeps its state.
  Values InALoop(int way, std::span<const CellActivation> activations) const {
    const bool backward = RunsBackward(way);
    Value inputs = MatMul(x_, MoveAxis(Widened(Take(n_[1], way)), 0, 1));
    if (n_[3])
      inputs = inputs + Slice(Widened(Take(n_[3], way)), 0, 0, std::ssize(kind_.order) * units_);
    const Value zeros = Full(Concat({SizeOf(x_, 1), Constant(Integers{units_})}), x_.dtype(), 0);
    Values first;
    for (const Value& state : first_) first.push_back(state ? Take(state, way) : zeros);
    const Value steps = AsScalar(SizeOf(x_, 0));
    const LoopStep result = Repeat(steps, {}, first, [&](const Value& step, const Values& states) {
      const Value t = backward ? steps - 1 - step : step;
      Values next = Step(way, Take(inputs, t), states, activations);
      if (!n_[4]) return LoopStep{next, {next[0]}};
      const Value inside = Unsqueeze(t < Cast(n_[4], DataType::kInt64), Integers{1});
      const Value y = Where(inside, next[0], Like(x_, 0));
      for (size_t k = 0; k < next.size(); ++k) next[k] = Where(inside, next[k], states[k]);
      return LoopStep{next, {y}};
    });
    const Value y = result.outputs[0];
    Values results = {backward ? Slice(y, 0, -1, kToTheStart, -1) : y};
    results.insert(results.end(), result.carried.begin(), result.carried.end());
    return results;
  }

  Values SpelledOut(const Names& names) const {
    auto alphas = n_.Get<std::vector<float>>("activation_alpha", std::vector<float>());
    auto betas = n_.Get<std::vector<float>>("activation_beta", std::vector<float>());
    std::vector<CellActivation> activations;
    for (const std::string& name : names) activations.emplace_back(name, alphas, betas);
    return EachWay([&](int way) {
      return InALoop(way, std::span(activations).subspan(way * kind_.activations.size()));
    });
  }

  N n_;
  CellKind kind_;
  std::string direction_;
  int directions_;
  int64_t units_;
  Value x_;       // [steps, batch, width].
  Values first_;  // Each [directions, batch, units], or null for zeros.
};

auto LayerOf(const CellKind& kind) {
  return [kind](N n) { return RecurrentLayer(n, kind).Translate(); };
}

}  // namespace

Translations RecurrentTranslations() {
#define LODFLOW_OF_ALL \
  "activation_alpha activation_beta activations clip direction hidden_size layout"
  return {
      {"GRU", 6, LODFLOW_OF_ALL " linear_before_reset",
       LayerOf({"GRU", {1, 0, 2}, {"sigmoid", "tanh"}, 1})},
      {"LSTM", 8, LODFLOW_OF_ALL " input_forget",
       LayerOf({"LSTM", {0, 2, 3, 1}, {"sigmoid", "tanh", "tanh"}, 2})},
      {"RNN", 6, LODFLOW_OF_ALL, LayerOf({"RNN_TANH", {0}, {"tanh"}, 1})},
  };
#undef LODFLOW_OF_ALL
}

}  // namespace lodflow::onnx::importing
