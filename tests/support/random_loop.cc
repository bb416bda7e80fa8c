#include "tests/support/random_loop.h"

#include "tests/support/dice.h"
#include "tests/support/loop_writer.h"

namespace lodflow::test {
namespace {

using Start = LoopWriter::Start;
using Home = LoopWriter::Home;

struct Formula {
  std::string_view type;
  const char* attributes = "";
};

// These make no value much larger.
constexpr Formula kOfAnyNumber[] = {
    {"sigmoid"},
    {"tanh"},
    {"relu"},
    {"abs"},
    {"sin"},
    {"cos"},
    {"softsign"},
    {"softplus"},
    {"logsigmoid"},
    {"tanh_shrink"},
    {"gelu"},
    {"gelu", "approximate=true"},
    {"elu", "alpha=0.5"},
    {"swish", "beta=1.5"},
    {"stanh"},
    {"soft_relu", "threshold=0.93"},
    {"relu6", "threshold=0.71"},
    {"leaky_relu", "alpha=0.25"},
    {"hard_sigmoid", "slope=0.77"},
    {"brelu", "t_min=-0.41, t_max=0.63"},
    {"clip", "min=-0.37, max=0.59"},
    {"scale", "scale=-0.7, bias=0.2"},
    {"scale", "scale=0.6, bias=-0.3, bias_after_scale=false"},
    {"assign"},
};
constexpr Formula kOfPositiveNumbers[] = {
    {"log"}, {"sqrt"}, {"rsqrt"}, {"reciprocal"}, {"square"}, {"exp"}, {"pow", "factor=-1.5"},
};
constexpr Formula kWithJumps[] = {{"floor"}, {"ceil"}, {"round"}, {"sign"}};
constexpr Formula kOfWholeRows[] = {{"softmax"}, {"softmax", "axis=1"}, {"log_softmax"}};
constexpr Formula kDropouts[] = {
    {"dropout", "dropout_prob=0.3"},
    {"dropout", "dropout_prob=0.2, dropout_implementation=upscale_in_train"},
    {"dropout", "dropout_prob=0.4, fix_seed=true, seed=7"},
    {"dropout", "dropout_prob=0.3, is_test=true"},
};
// No cell holds these. The last three mix the rows of a step, so they cannot leave the loop either.
constexpr Formula kObstacles[] = {
    {"probe_negate"},      {"reverse", "axis=[1]"}, {"cumsum", "axis=1"},
    {"softmax", "axis=0"}, {"reverse", "axis=[0]"}, {"cumsum", "axis=0"},
};

class Generator {
 public:
  explicit Generator(uint64_t seed)
      : dice_(seed), loop_(Form()), unit_(dice_.Among({1, 2, 3, 4, 5, 8, 12, 17, 33})) {}

  LoopProgram Generate() {
    AddInputs();
    const std::vector<Term> states = AddStates();
    const int64_t count = dice_.Between(2, 12);
    const int64_t obstacle = dice_.OneIn(8) ? dice_.Between(0, count - 1) : -1;
    for (int64_t i = 0; i < count; ++i) {
      rows_.push_back(i == obstacle ? Obstacle() : Operation());
      if (dice_.OneIn(25)) loop_.Add("stop " + rows_.back().name);
      if (dice_.OneIn(8)) Overwrite();
      if (dice_.OneIn(12)) loop_.Output(Any());
    }
    for (const Term& state : states) loop_.Update(state, Next(state, states));
    loop_.Output(rows_.back());
    while (dice_.OneIn(2)) dice_.OneIn(3) ? loop_.FinalOutput(Any()) : loop_.Output(Any());

    LoopProgram program = loop_.Finish({UsualBatch(), OddBatch()});
    for (Names* names : {&program.outputs, &program.scored, &program.differentiated}) Thin(*names);
    return program;
  }

 private:
  LoopForm Form() {
    using Count = LoopForm::Count;
    return {.reversed = dice_.OneIn(4),
            .count = dice_.Among({Count::kAfterOutputs, Count::kFirst, Count::kLast}),
            .shuffle = dice_.OneIn(2) ? std::optional(dice_.Between(0, 999)) : std::nullopt};
  }

  Lengths UsualBatch() {
    Lengths lengths(dice_.Among({2, 3, 5, 9, 21}));
    for (int64_t& length : lengths) length = dice_.Between(0, 5);
    lengths[dice_.Between(0, std::ssize(lengths) - 1)] = 4;
    return lengths;
  }

  Lengths OddBatch() { return dice_.Among<Lengths>({{}, {0, 0, 0}, {1}, {6}, {2, 2}, {0, 1, 0}}); }

  // Sometimes leaves one out.
  void Thin(Names& names) {
    if (names.size() < 2 || !dice_.OneIn(3)) return;
    names.erase(names.begin() + dice_.Between(0, std::ssize(names) - 1));
  }

  int64_t Width() { return dice_.Among<int64_t>({unit_, unit_, unit_, 2 * unit_, unit_ + 3, 1}); }

  void AddInputs() {
    do {
      rows_.push_back(dice_.OneIn(6) ? Embedding() : loop_.Input(Width()));
    } while (dice_.OneIn(3));
    while (dice_.OneIn(4)) rows_.push_back(loop_.Static(Width()));
  }

  Term Embedding() {
    const Term table = loop_.Weight({6, Width()});
    return loop_.Call(table.width,
                      Format("lookup_table({}, {}, padding_idx=2)", table, loop_.Ids(6)));
  }

  std::vector<Term> AddStates() {
    std::vector<Term> states;
    for (int count = dice_.Among({1, 1, 1, 2, 2, 2, 3, 4}); count > 0; --count) {
      const Start start = dice_.Among({Start::kGiven, Start::kGiven, Start::kGivenRanked,
                                       Start::kConstant, Start::kConstantIfRunning});
      const Home home = dice_.Among({Home::kArray, Home::kVariable});
      states.push_back(loop_.State(Width(), start, home));
    }
    rows_.insert(rows_.end(), states.begin(), states.end());
    return states;
  }

  Term Any() { return dice_.Among(rows_); }
  // Favours the latest, so that most results are used.
  Term Recent() { return dice_.OneIn(3) ? Any() : rows_.back(); }

  Term OfWidth(int64_t width) {
    std::vector<Term> fitting;
    std::ranges::copy_if(rows_, std::back_inserter(fitting),
                         [&](const Term& row) { return row.width == width; });
    return fitting.empty() || dice_.OneIn(5) ? Fitted(Any(), width) : dice_.Among(fitting);
  }

  Term Fitted(const Term& x, int64_t width) {
    if (x.width == width) return x;
    return x.width > width && dice_.OneIn(2) ? Slice(x, width) : Multiplied(x, width);
  }

  template <size_t kCount>
  Term OneOf(const Formula (&formulas)[kCount], const Term& x) {
    const Formula formula = dice_.Among(formulas);
    return Apply(formula.type, x, formula.attributes);
  }

  static Term Positive(const Term& x) { return Scaled(Sigmoid(x), 1, 0.5); }

  Term Operation() {
    const Term x = Recent();
    const std::function<Term()> choices[] = {
        [&] { return Unary(x); },
        [&] { return Unary(x); },
        [&] { return Binary(x); },
        [&] { return Binary(x); },
        [&] { return Binary(x); },
        [&] { return Multiplied(x, Width()); },
        [&] { return Multiplied(x, Width()); },
        [&] { return Rearranged(x); },
        [&] { return Rearranged(x); },
        [&] { return AcrossTheRow(x); },
        [&] { return Uncommon(x); },
    };
    return dice_.Among(choices)();
  }

  Term Unary(const Term& x) {
    if (dice_.OneIn(5)) return OneOf(kOfPositiveNumbers, Positive(x));
    // The offset keeps round numbers away from the jumps.
    if (dice_.OneIn(15)) return OneOf(kWithJumps, Scaled(x, 0.9, 0.137));
    return OneOf(kOfAnyNumber, x);
  }

  Term Invariant(int64_t width) {
    const Term weight = loop_.Weight(dice_.Among<Dims>({{width}, {1, width}, {1}}));
    return dice_.OneIn(4) ? OneOf(kOfAnyNumber, weight) : weight;
  }

  Term Binary(Term x) {
    Term y = dice_.OneIn(3) ? Invariant(x.width == 1 ? Width() : x.width)
                            : OfWidth(dice_.OneIn(5) ? 1 : x.width);
    if (dice_.OneIn(3)) std::swap(x, y);
    const std::string operation =
        dice_.Among({"add", "add", "sub", "mul", "mul", "div", "max", "min", "pow"});
    if (operation == "div") y = Positive(y);
    if (operation == "pow") return Tanh(Combine(operation, Positive(x), y));
    const Term result = Combine(operation, x, y);
    return dice_.OneIn(2) ? result : Tanh(result);
  }

  Term Multiplied(const Term& x, int64_t width) {
    const auto [call, transposed] = dice_.Among<std::pair<const char*, bool>>({
        {"mul({}, {})", false},
        {"mul({}, {})", false},
        {"fc({}, {})", false},
        {"matmul({}, {}, alpha=0.75)", false},
        {"matmul({}, {}, transpose_Y=true)", true},
        {"matmul_v2({}, {})", false},
        {"matmul_v2({}, {}, trans_y=true)", true},
    });
    const Term w = transposed ? SharedMatrix(width, x.width) : SharedMatrix(x.width, width);
    if (transposed || !dice_.OneIn(5)) return loop_.Call(width, Format(call, x, w));
    const char* activation = dice_.Among({"sigmoid", "tanh", "relu"});
    return loop_.Call(width, Format("fc({}, {}, {}, activation_type={})", x, w,
                                    loop_.Weight({width}), activation));
  }

  Term SharedMatrix(int64_t rows, int64_t columns) {
    Term& known = matrices_[{rows, columns}];
    if (known.name.empty() || dice_.OneIn(2)) known = Matrix(loop_, rows, columns);
    return known;
  }

  Term Slice(const Term& x, int64_t width) {
    const int64_t first = dice_.Between(0, x.width - width);
    const int64_t start = dice_.OneIn(3) ? first - x.width : first;
    const int64_t end = first + width == x.width ? 1000 : first + width;
    return loop_.Call(width, Format("slice({}, axes=[1], starts=[{}], ends=[{}])", x, start, end));
  }

  Term Rearranged(const Term& x) {
    if (x.width == 1 || (x.width < 50 && dice_.OneIn(3))) return Concat(x, Any());
    if (dice_.OneIn(4)) return Slice(x, dice_.Between(1, x.width));
    const bool even = x.width % 2 == 0 && !dice_.OneIn(4);
    const int64_t cut = even ? x.width / 2 : dice_.Between(1, x.width - 1);
    const std::vector<Term> parts =
        loop_.Call({cut, x.width - cut}, Format("split({}, axis={}, {})", x, dice_.Among({1, -1}),
                                                even ? "num=2" : Format("sections=[{} -1]", cut)));
    const int64_t first = dice_.Between(0, 1);
    rows_.push_back(parts[first]);
    return parts[1 - first];
  }

  Term AcrossTheRow(const Term& x) {
    if (dice_.OneIn(3)) return Scaled(OneOf(kOfWholeRows, x), 0.5);
    if (dice_.OneIn(2)) {
      // With a small ε, a narrow row would magnify rounding errors.
      std::string arguments = "epsilon=0.25";
      if (!dice_.OneIn(3)) arguments += ", Scale=" + loop_.Weight({x.width}).name;
      if (!dice_.OneIn(3)) arguments += ", Bias=" + loop_.Weight({x.width}).name;
      return Apply("layer_norm", x, arguments);
    }
    const char* kind = dice_.Among({"sum", "mean", "max"});
    const Term column = loop_.Call(
        1, Format("reduce_{}({}, dim=[{}], keep_dim=true)", kind, x, dice_.Among({1, -1})));
    rows_.push_back(Apply("softsign", column));
    return dice_.OneIn(3) ? rows_.back() : x - rows_.back();
  }

  Term Uncommon(const Term& x) {
    const int64_t d = x.width;
    const std::function<Term()> choices[] = {
        [&] { return OneOf(kDropouts, x); },
        [&] { return OneOf(kDropouts, x); },
        [&] { return Scaled(loop_.Call(d, Format("sum([{0} {1} {0}])", x, OfWidth(d))), 0.4); },
        [&] { return x + Constant(x); },
        [&] {
          const Term gates = Fitted(Any(), 4 * d);
          const std::vector<Term> c_and_h =
              loop_.Call({d, d}, Format("lstm_unit({}, {}, forget_bias=0.5)", gates, x));
          rows_.push_back(c_and_h[0]);
          return c_and_h[1];
        },
        [&] {
          const Term gates = Fitted(Any(), 3 * d);
          const Term w = SharedMatrix(d, 3 * d);
          const std::string bias = dice_.OneIn(2) ? loop_.Weight({1, 3 * d}).name : "";
          return loop_.Call(d, Format("gru_unit({}, {}, {} {}, origin_mode={})", gates, x, w, bias,
                                      dice_.OneIn(2)));
        },
    };
    return dice_.Among(choices)();
  }

  Term Constant(const Term& like) {
    const char* call = dice_.Among({
        "fill_zeros_like({0})",
        "fill_any_like({0}, value=0.3)",
        "fill_constant_batch_size_like({0}, shape=[-1 {1}], value=-0.4, dtype=REAL)",
        "fill_constant(shape=[{1}], value=0.6, dtype=REAL)",
    });
    return loop_.Call(like.width, Format(call, like, like.width));
  }

  Term Obstacle() {
    const Term x = Recent();
    if (!dice_.OneIn(6)) return Tanh(OneOf(kObstacles, x));
    return x * Apply("cos", Apply("cast", loop_.Now(), "in_dtype=3, out_dtype=REAL"));
  }

  // The name stays among the rows, with its new value.
  void Overwrite() {
    const Term x = Any();
    loop_.Add(dice_.OneIn(2) ? Format("{0} = tanh({0})", x)
                             : Format("{0} = elementwise_sub({0}, {1})", x, OfWidth(x.width)));
  }

  Term Next(const Term& state, const std::vector<Term>& states) {
    Term other = dice_.Among(states);
    if (other.width == state.width && dice_.OneIn(6)) return other;
    if (dice_.OneIn(8)) return OfWidth(state.width);
    const Term next = Fitted(Recent(), state.width);
    rows_.push_back(Tanh(dice_.OneIn(3) ? next : next + Fitted(other, state.width)));
    return rows_.back();
  }

  Dice dice_;
  LoopWriter loop_;
  int64_t unit_;
  // What has a row for each running sequence.
  std::vector<Term> rows_;
  std::map<std::pair<int64_t, int64_t>, Term> matrices_;
};

}  // namespace

LoopProgram RandomLoop(uint64_t seed) { return Generator(seed).Generate(); }

}  // namespace lodflow::test
