// Reads each input as an ONNX model. If it opens, it must survive being saved, and give results of
// the same types and shapes with and without the passes.
#include "api/model.h"
#include "framework/io/program_io.h"
#include "onnx/import/import.h"
#include "proto/onnx.pb.h"
#include "tests/fuzz/target.h"
#include "tests/support/dice.h"
#include "tests/support/onnx_feeds.h"

namespace lodflow::test {
namespace {

// Changes one thing in a node. Few changes of bytes would get past protobuf.
void EditGraph(onnx::proto::Graph& graph, Dice& dice) {
  if (graph.node_size() == 0) return;
  const auto any = [&](auto& list) -> auto& {
    return *list.Mutable(dice.Between(0, list.size() - 1));
  };
  const auto number = [&] {
    constexpr int64_t kOdd[] = {INT64_MIN, -(int64_t{1} << 31), 1000,
                                1 << 30,   int64_t{1} << 40,    INT64_MAX};
    return dice.Between(0, 3) > 0 ? dice.Between(-3, 5)
                                  : kOdd[dice.Between(0, std::ssize(kOdd) - 1)];
  };
  static const Names types = onnx::ImportedOperators();
  onnx::proto::Node& node = any(*graph.mutable_node());
  const onnx::proto::Node& other = any(*graph.mutable_node());
  const int64_t edit = dice.Between(0, 9);
  if (edit == 0) node.set_op_type(types[dice.Between(0, std::ssize(types) - 1)]);
  if (edit == 1) node.add_input(other.output_size() > 0 ? other.output(0) : "");
  if (edit == 2 && node.input_size() > 0) node.mutable_input()->RemoveLast();
  if (edit == 3 && node.input_size() > 0)
    any(*node.mutable_input()) = other.input_size() > 0 ? other.input(0) : "";
  if (edit == 4 && node.attribute_size() > 0) node.mutable_attribute()->RemoveLast();
  if (edit == 5 && graph.input_size() > 0) {
    auto& axes = *any(*graph.mutable_input())
                      .mutable_type()
                      ->mutable_tensor_type()
                      ->mutable_shape()
                      ->mutable_dim();
    (axes.empty() || dice.Between(0, 3) == 0 ? *axes.Add() : any(axes)).set_value(number());
  }
  if (edit < 6 || node.attribute_size() == 0) return;
  onnx::proto::Attribute& attribute = any(*node.mutable_attribute());
  if (attribute.has_g()) return EditGraph(*attribute.mutable_g(), dice);
  if (attribute.ints_size() > 0 && edit > 6) {
    any(*attribute.mutable_ints()) = number();
  } else {
    attribute.add_ints(number());
    attribute.set_i(number());
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::optional<onnx::Imported> imported =
      Attempt([&] { return onnx::ImportBytes(std::string(input)); });
  if (!imported) return;
  const ProgramDesc saved = ParseProgram(SerializeProgram(imported->program));
  const auto run = [&](const ProgramDesc& program, bool optimize) {
    return Attempt([&] {
      Model model(program, {.threads = 1, .optimize = optimize});
      model.SetParameters(imported->parameters);
      return model.Predict()(FeedsFor(program, 3));
    });
  };
  const std::optional<Batch> fast = run(imported->program, true), plain = run(saved, false);
  if (!fast || !plain) return;
  for (const auto& [name, tensor] : *fast) {
    CheckWhole(tensor);
    const LoDTensor& expected = plain->at(name);
    LODFLOW_CHECK(tensor.dtype() == expected.dtype() && tensor.dims() == expected.dims(),
                  "'{}' is {}, but on the plain path {}", name, Describe(tensor),
                  Describe(expected));
  }
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (const auto& file : std::filesystem::directory_iterator("tests/onnx")) {
    if (file.path().extension() == ".onnx") seeds.push_back(ReadFile(file));
  }
  return seeds;
}

}  // namespace lodflow::test

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  lodflow::test::Dice dice(seed);
  lodflow::onnx::proto::Model model;
  if (dice.Between(0, 2) == 0 || !model.ParseFromArray(data, static_cast<int>(size)))
    return LLVMFuzzerMutate(data, size, max_size);
  lodflow::test::EditGraph(*model.mutable_graph(), dice);
  return lodflow::test::Deliver(model.SerializeAsString(), {data, max_size});
}
