// A program that registers an operator of its own, and runs a model that uses it.
#include <iostream>
#include <numeric>

#include "api/model.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

struct SequenceDifference : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences of numbers: [T, 1].");
  OutputSlot out = Output("Out", "Each number less the one before it, with X's LoD.");

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, 1});
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const std::span<const int64_t> offsets = ctx.LoDOf(x).last();
    const T* in = ctx.Read<T>(x);
    T* changes = ctx.Write<T>(out);
    for (size_t i = 0; i + 1 < offsets.size(); ++i) {
      std::adjacent_difference(in + offsets[i], in + offsets[i + 1], changes + offsets[i]);
    }
  }
};
LODFLOW_OPERATOR(sequence_difference, SequenceDifference, NotDifferentiable,
                 "The change at each step of each sequence, which starts from 0.");
LODFLOW_KERNELS(sequence_difference, SequenceDifference, float, double);

}  // namespace
}  // namespace lodflow

int main(int argc, char** argv) try {
  using namespace lodflow;
  LODFLOW_CHECK(argc == 2, "usage: embed model.pbtxt");
  const Function predict = Model::Load(argv[1]).Predict();
  const std::vector<std::vector<float>> x = {{1, 2, 7, 8}, {3, 4}};
  std::cout << predict({{"x", LoDTensor::FromNested(x)}})["greatest"] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
