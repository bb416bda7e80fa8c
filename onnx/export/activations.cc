// Operators that apply a function to each element.
#include <cmath>
#include <numbers>

#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

void Unary(Emitter& g, Call& op) { op.Set(g(op.counterpart(), {op.In()})); }

void Assign(Emitter& /*g*/, Call& op) { op.Set(op.In()); }

void CastElements(Emitter& g, Call& op) {
  op.Ignore({"out_dtype"});
  op.Set(g.Cast(op.In(), op.Result().dtype));
}

// A constant of X's type, and an attribute as one.
Wire Literal(Emitter& g, Call& op, double value) { return g.Number(op.In().dtype, value); }
Wire Setting(Call& op, std::string_view name) { return op.Number(name, op.In().dtype); }

void Scale(Emitter& g, Call& op) {
  const bool scales = op.Has("ScaleTensor") || op.Real("scale") != 1;
  const auto scaled = [&](const Wire& x) {
    return scales ? g("Mul", {x, Setting(op, "scale")}) : x;
  };
  const auto shifted = [&](const Wire& x) {
    return op.Real("bias") != 0 ? g("Add", {x, Setting(op, "bias")}) : x;
  };
  const Wire x = op.In().name;
  op.Set(op.Flag("bias_after_scale") ? shifted(scaled(x)) : scaled(shifted(x)));
}

void DivideBy(Emitter& g, Call& op) { op.Set(g("Div", {op.In(), Setting(op, "divisor")})); }

void Increment(Emitter& g, Call& op) { op.Set(g("Add", {op.In(), Setting(op, "step")})); }

void Power(Emitter& g, Call& op) { op.Set(g("Pow", {op.In(), Setting(op, "factor")})); }

void Square(Emitter& g, Call& op) { op.Set(g("Mul", {op.In(), op.In()})); }

void Rsqrt(Emitter& g, Call& op) { op.Set(g("Reciprocal", {g("Sqrt", {op.In()})})); }

// ONNX's Round takes halves to the even number.
void RoundAway(Emitter& g, Call& op) {
  const Value& x = op.In();
  const Wire nearest = g("Round", {x});
  const Wire half = g("Mul", {g("Sign", {x}), Literal(g, op, 0.5)});
  const Wire fell_back = g("Equal", {g("Sub", {x, nearest}), half});
  op.Set(g("Where", {fell_back, g("Add", {x, half}), nearest}));
}

// exp(x) - 1 = tanh(x / 2) × (exp(x) + 1), in which nothing cancels.
void Expm1(Emitter& g, Call& op) {
  const Wire tanh = g("Tanh", {g("Mul", {op.In(), Literal(g, op, 0.5)})});
  op.Set(g("Mul", {tanh, g("Add", {g("Exp", {op.In()}), Literal(g, op, 1)})}));
}

// Near 0, the error of rounding u = 1 + x is taken back out of log(u).
void Log1p(Emitter& g, Call& op) {
  const Value& x = op.In();
  const Wire u = g("Add", {x, Literal(g, op, 1)});
  const Wire error = g("Div", {g("Sub", {g("Sub", {u, Literal(g, op, 1)}), x}), u});
  const Wire small = g("Less", {g("Abs", {x}), Literal(g, op, 0.5)});
  op.Set(g("Sub", {g("Log", {u}), g("Where", {small, error, Literal(g, op, 0)})}));
}

void Clip(Emitter& g, Call& op) {
  op.Set(g("Clip", {op.In(), Setting(op, "min"), Setting(op, "max")}));
}

void BoundedRelu(Emitter& g, Call& op) {
  op.Set(g("Clip", {op.In(), Setting(op, "t_min"), Setting(op, "t_max")}));
}

void Relu6(Emitter& g, Call& op) {
  op.Set(g("Clip", {op.In(), Literal(g, op, 0), Setting(op, "threshold")}));
}

void WithAlpha(Emitter& g, Call& op) {
  op.Set(g(op.counterpart(), {op.In()}, {{"alpha", static_cast<float>(op.Real("alpha"))}}));
}

void HardSigmoid(Emitter& g, Call& op) {
  op.Set(g("HardSigmoid", {op.In()},
           {{"alpha", static_cast<float>(op.Real("slope"))},
            {"beta", static_cast<float>(op.Real("offset"))}}));
}

void HardSwish(Emitter& g, Call& op) {
  const Wire shifted = g("Add", {op.In(), Setting(op, "offset")});
  const Wire gate = g("Clip", {shifted, Literal(g, op, 0), Setting(op, "threshold")});
  op.Set(g("Div", {g("Mul", {op.In(), gate}), Setting(op, "scale")}));
}

void Silu(Emitter& g, Call& op) { op.Set(g("Mul", {op.In(), g("Sigmoid", {op.In()})})); }

void Swish(Emitter& g, Call& op) {
  op.Set(g("Mul", {op.In(), g("Sigmoid", {g("Mul", {op.In(), Setting(op, "beta")})})}));
}

void Gelu(Emitter& g, Call& op) {
  const Value& x = op.In();
  Wire gate;
  if (op.Flag("approximate")) {
    const Wire cubic = g("Mul", {g("Pow", {x, Literal(g, op, 3)}), Literal(g, op, 0.044715)});
    const Wire slope = Literal(g, op, std::sqrt(2 / std::numbers::pi));
    gate = g("Tanh", {g("Mul", {g("Add", {x, cubic}), slope})});
  } else {
    gate = g("Erf", {g("Div", {x, Literal(g, op, std::numbers::sqrt2)})});
  }
  op.Set(g("Mul", {g("Mul", {x, g("Add", {gate, Literal(g, op, 1)})}), Literal(g, op, 0.5)}));
}

void Softplus(Emitter& g, Call& op) {
  const Wire z = g("Mul", {op.In(), Setting(op, "beta")});
  const Wire bent = g("Div", {g("Softplus", {z}), Setting(op, "beta")});
  op.Set(g("Where", {g("Greater", {z, Setting(op, "threshold")}), op.In(), bent}));
}

void SoftRelu(Emitter& g, Call& op) {
  const Wire bound = Setting(op, "threshold");
  op.Set(g("Softplus", {g("Clip", {op.In(), g("Neg", {bound}), bound})}));
}

void LogSigmoid(Emitter& g, Call& op) { op.Set(g("Neg", {g("Softplus", {g("Neg", {op.In()})})})); }

void ScaledTanh(Emitter& g, Call& op) {
  const Wire tanh = g("Tanh", {g("Mul", {op.In(), Setting(op, "scale_a")})});
  op.Set(g("Mul", {tanh, Setting(op, "scale_b")}));
}

void TanhShrink(Emitter& g, Call& op) { op.Set(g("Sub", {op.In(), g("Tanh", {op.In()})})); }

void Dropout(Emitter& g, Call& op) {
  LODFLOW_CHECK(op.Flag("is_test"), "in training");
  op.Ignore({"Seed", "seed", "fix_seed"});
  const double kept = 1 - op.Real("dropout_prob");
  const bool scales = op.Text("dropout_implementation") == "downgrade_in_infer";
  op.Set(scales ? g("Mul", {op.In(), Literal(g, op, kept)}) : op.In().name);
}

constexpr Translation kActivations[] = {
    {"abs", Unary, "Abs"},
    {"assign", Assign},
    {"atan", Unary, "Atan"},
    {"brelu", BoundedRelu},
    {"cast", CastElements},
    {"ceil", Unary, "Ceil"},
    {"clip", Clip},
    {"cos", Unary, "Cos"},
    {"divide_by", DivideBy},
    {"dropout", Dropout},
    {"elu", WithAlpha, "Elu"},
    {"erf", Unary, "Erf"},
    {"exp", Unary, "Exp"},
    {"expm1", Expm1},
    {"floor", Unary, "Floor"},
    {"gelu", Gelu},
    {"hard_sigmoid", HardSigmoid},
    {"hard_swish", HardSwish},
    {"increment", Increment},
    {"leaky_relu", WithAlpha, "LeakyRelu"},
    {"log", Unary, "Log"},
    {"log1p", Log1p},
    {"logical_not", Unary, "Not"},
    {"logsigmoid", LogSigmoid},
    {"pow", Power},
    {"reciprocal", Unary, "Reciprocal"},
    {"relu", Unary, "Relu"},
    {"relu6", Relu6},
    {"rint", Unary, "Round"},
    {"rnn_memory_helper", Assign},
    {"round", RoundAway},
    {"rsqrt", Rsqrt},
    {"scale", Scale},
    {"sigmoid", Unary, "Sigmoid"},
    {"sign", Unary, "Sign"},
    {"silu", Silu},
    {"sin", Unary, "Sin"},
    {"soft_relu", SoftRelu},
    {"softplus", Softplus},
    {"softsign", Unary, "Softsign"},
    {"sqrt", Unary, "Sqrt"},
    {"square", Square},
    {"stanh", ScaledTanh},
    {"swish", Swish},
    {"tanh", Unary, "Tanh"},
    {"tanh_shrink", TanhShrink},
};

}  // namespace

Translations Activations() { return kActivations; }

}  // namespace lodflow::onnx::exporting
