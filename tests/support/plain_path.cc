#include "tests/support/plain_path.h"

#include <cmath>

#include "compiler/fluid/fluid_gradients.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// The sine gives each element a gradient of its own.
ProgramDesc WithLoss(const LoopProgram& loop, DataType real) {
  std::string script = loop.script;
  Names terms;
  for (const std::string& y : loop.scored) {
    script += Format(R"(
        {0}_angle = scale({0}, scale=1.5, bias=0.5); {0}_wave = sin({0}_angle)
        {0}_score = reduce_sum({0}_wave, reduce_all=true))",
                     y);
    terms.push_back(y + "_score");
  }
  if (!terms.empty()) script += Format("\nloss = sum([{}])", Join(terms));
  return Script(script, WithReal(real, loop.batches.at(0)), real);
}

// Sums are taken in another order, so errors go with a tensor's largest element.
std::string DifferenceOf(const LoDTensor& actual, const LoDTensor& expected) {
  double largest = 1;
  for (const double value : ToDoubles(expected)) {
    if (!std::isfinite(value)) return Format("the plain path gives {}", value);
    largest = std::max(largest, std::abs(value));
  }
  return Difference(actual, expected, largest * (expected.dtype() == kFloat32 ? 5e-5 : 1e-11));
}

std::string FirstDifference(const Function& compiled, const Function& plain, const Batch& feeds) {
  std::string_view path = "plain";
  try {
    const Batch expected = plain(feeds);
    path = "compiled";
    const Batch actual = compiled(feeds);
    for (const std::string& name : plain.fetches()) {
      const std::string difference = DifferenceOf(actual.at(name), expected.at(name));
      if (!difference.empty()) return Format("{}: {}", name, difference);
    }
  } catch (const Error& error) {
    return Format("the {} path throws: {}", path, error.what());
  }
  return "";
}

}  // namespace

std::string DifferenceFromPlainPath(const LoopProgram& loop, Place place, DataType real) {
  const ProgramDesc program = WithLoss(loop, real);
  const Model compiled(program, {.place = place});
  const Model plain(program, {.place = place, .optimize = false});
  Names fetches = loop.outputs;
  for (const std::string& name : loop.differentiated) fetches.push_back(GradientName(name));

  for (const bool train : {false, true}) {
    if (train && loop.scored.empty()) break;
    const auto function_of = [&](const Model& model) {
      return train ? model.Differentiate("loss", fetches) : model.Run(loop.outputs);
    };
    const Function actual = function_of(compiled);
    const Function expected = function_of(plain);
    for (size_t i = 0; i < loop.batches.size(); ++i) {
      const std::string found = FirstDifference(actual, expected, WithReal(real, loop.batches[i]));
      if (found.empty()) continue;
      return Format("{} in {}, batch {}: {}", train ? "training" : "inference", real, i, found);
    }
  }
  return "";
}

std::vector<LoopReport> ReportsOn(const LoopProgram& loop) {
  ProgramDesc program = Script(loop.script, loop.batches.at(0));
  Verify(program);
  AdoptFluidGradients(program);
  MakeNamesUnique(program);
  const Names feeds = NamesOf(loop.batches[0]);
  return CompileLoops(program, {loop.outputs.begin(), loop.outputs.end()},
                      {feeds.begin(), feeds.end()});
}

}  // namespace lodflow::test
