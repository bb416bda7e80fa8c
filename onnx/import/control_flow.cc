#include "onnx/import/branch.h"
#include "onnx/import/graph_importer.h"
#include "onnx/import/loop.h"

namespace lodflow::onnx::importing {
namespace {

Values Call(N n, const char* attribute, const Values& inputs) {
  return n.importer().Translate(*n.Get<std::shared_ptr<const Graph>>(attribute), inputs);
}

Values TranslateIf(N n) {
  const Value condition = AsScalar(n[0]);
  const auto call = [&](bool then) { return Call(n, then ? "then_branch" : "else_branch", {}); };
  if (condition.is_constant()) return call(!condition.IsAll(0));
  const Branch yes(condition, [&] { return call(true); });
  const Branch no(Not(condition), [&] { return call(false); });
  if (!yes.DiffersInRankFrom(no)) return Branch::Either(yes, no);
  // This is how PyTorch squeezes an axis whose size is open, and so the lower rank is the likelier.
  const Decision decision =
      n.importer().Decide({&n.node(), 0}, condition, yes.TotalRank() <= no.TotalRank());
  Values results = call(decision.holds);
  for (Value& result : results) result = decision.Guard(result);
  return results;
}

// Cuts a list after `count` values.
std::pair<Values, Values> CutAfter(const Values& values, int64_t count) {
  LODFLOW_CHECK(count >= 0 && count <= std::ssize(values),
                "it has too few inputs, or its body too few outputs");
  return {{values.begin(), values.begin() + count}, {values.begin() + count, values.end()}};
}

Values Joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Values TranslateLoop(N n) {
  const Values first = CutAfter(n.inputs(), 2).second;
  const LoopStep result = Repeat(n[0], n[1], first, [&](const Value& step, const Values& carried) {
    // The condition is true whenever the body runs.
    const auto [flag, rest] =
        CutAfter(Call(n, "body", Joined({step, Constant(DataType::kBool, 1)}, carried)), 1);
    const auto [next, outputs] = CutAfter(rest, std::ssize(carried));
    return LoopStep{next, outputs, n[1] || !n[0] ? flag[0] : Value()};
  });
  return Joined(result.carried, result.outputs);
}

Values TranslateScan(N n) {
  if (n.opset() < 9) throw Unsupported{"the form of opset 8"};
  const int64_t count = n.Int("num_scan_inputs");
  LODFLOW_CHECK(count > 0, "it has nothing to scan");
  const auto parts = CutAfter(n.inputs(), std::ssize(n.inputs()) - count);
  const auto entry = [&](const char* attribute, size_t i) {
    if (!n.Has(attribute)) return int64_t{0};
    LODFLOW_CHECK(i < n.Ints(attribute).size(), "{} is too short", attribute);
    return n.Ints(attribute)[i];
  };
  const auto directed = [](const Value& x, int64_t backward) {
    return backward != 0 ? Slice(x, 0, -1, kToTheStart, -1) : x;
  };
  Values scanned = parts.second;
  for (size_t i = 0; i < scanned.size(); ++i) {
    scanned[i] = directed(MoveAxis(scanned[i], entry("scan_input_axes", i), 0),
                          entry("scan_input_directions", i));
    if (i > 0)
      scanned[i] = Checked(scanned[i], Equal(SizeOf(scanned[i], 0), SizeOf(scanned[0], 0)),
                           "its inputs differ in length");
  }
  LoopStep result =
      Repeat(SizeOf(scanned[0], 0), {}, parts.first, [&](const Value& step, const Values& carried) {
        Values inputs = carried;
        for (const Value& x : scanned) inputs.push_back(Take(x, step));
        const auto [next, outputs] = CutAfter(Call(n, "body", inputs), std::ssize(carried));
        return LoopStep{next, outputs};
      });
  for (size_t i = 0; i < result.outputs.size(); ++i) {
    Value& y = result.outputs[i];
    y = MoveAxis(directed(y, entry("scan_output_directions", i)), 0, entry("scan_output_axes", i));
  }
  return Joined(result.carried, result.outputs);
}

}  // namespace

Translations ControlFlowTranslations() {
  return {
      {"If", 1, "else_branch then_branch", TranslateIf},
      {"Loop", Translation::kAny, "body", TranslateLoop},
      {"Scan", Translation::kAny,
       "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes "
       "scan_output_directions",
       TranslateScan},
  };
}

}  // namespace lodflow::onnx::importing
