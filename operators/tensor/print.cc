// `y = print(x, message="scores")` writes a line such as
//
//   scores 'x': float32 [3, 1], LoD [[0, 1, 3]]: [1, 2, 3]
#include <algorithm>
#include <atomic>
#include <cstdio>

#include "framework/registry.h"

namespace lodflow {
namespace {

struct Print : Operator {
  enum Phase { kForward, kBackward, kBoth };

  using Operator::Operator;
  InputSlot in = Input("In", "Any tensor.");
  OutputSlot out = Output("Out", "A view of it.", kOptional);
  std::string message = Attr("message", std::string(), "What the line starts with.");
  int64_t most_values = Attr("summarize", int64_t{20}, "How many values to show; -1 for all.");
  int64_t most_lines = Attr("first_n", int64_t{-1}, "How many times to print; -1 for always.");
  int phase = Choice("print_phase", {"FORWARD", "BACKWARD", "BOTH"},
                     "Whether to print the value, its gradient or both.");
  bool is_forward = Attr("is_forward", true, "False if In is the gradient.");
  mutable std::atomic<int64_t> lines = 0;

  Independence Independent(Context& /*ctx*/) const override { return RowWise({in}); }
  std::optional<bool> HasSideEffects() const override { return true; }

  void InferShape(Context& ctx) const override { ctx.ShareShape(in, out); }

  void Compute(Context& ctx) const {
    const auto& tensor = ctx.Input<LoDTensor>(in);
    ctx.Share(tensor, out);
    if (phase == (is_forward ? kBackward : kForward)) return;
    if (most_lines > 0 && lines++ >= most_lines) return;
    const std::string line =
        Format("{}{}'{}': {} {}{}: {}\n", message, message.empty() ? "" : " ",
               arguments()[in.first].name, tensor.dtype(), tensor.dims(),
               tensor.lod().empty() ? "" : Format(", LoD {}", tensor.lod()), Values(ctx, tensor));
    std::fputs(line.c_str(), stderr);
  }

  std::string Values(Context& ctx, const Tensor& tensor) const {
    const int64_t count = most_values < 0 ? tensor.numel() : std::min(most_values, tensor.numel());
    std::string text = "[]";
    if (count > 0) {
      Tensor shown(tensor.dtype(), {count});
      ctx.device().Copy(shown.Allocate(HostAllocator()), Place::Cpu(), tensor.raw_data(),
                        tensor.place(), shown.bytes());
      ctx.device().Wait();
      text = ToString(LoDTensor(shown));
    }
    if (count < tensor.numel()) text.insert(text.size() - 1, count > 0 ? ", ..." : "...");
    return text;
  }
};

void PrintGradient(GradientMaker& g) {
  OpDesc op = {
      "print", {{"In", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("In")}}, g.attrs()};
  op.SetAttr("is_forward", false);
  g.Add(op);
}

LODFLOW_OPERATOR(print, Print, PrintGradient,
                 "Passes a tensor on, and writes a line about it to standard error, for which a "
                 "GPU run waits. Like any operator, it runs only if its result is used.");

}  // namespace
}  // namespace lodflow
