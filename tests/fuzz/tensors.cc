// Reads each input as stored tensors. Its first byte chooses a stream of them, a model's parameter
// file of either kind, or that model's checkpoint, from which it then trains.
#include "tests/support/tensors.h"
#include "framework/io/checkpoint_io.h"
#include "framework/io/tensor_io.h"
#include "tests/fuzz/samples.h"
#include "tests/fuzz/target.h"
#include "tests/support/script.h"

namespace lodflow::test {
namespace {

enum Kind : char { kStreams, kSeparate, kCombined, kCheckpoint, kKinds };

// The sizes are left open, so that many files fit it.
Model NewModel() {
  static const ProgramDesc program = [] {
    ProgramDesc desc = Script("rows = lookup_table(table, ids); y = mul(rows, w)",
                              {{"ids", Seqs("[[0]]", kInt64)}});
    desc.blocks[0].AddVar(
        {"table", VarDesc::Kind::kTensor, kFloat32, {kUnknown, kUnknown}, 0, true});
    desc.blocks[0].AddVar({"w", VarDesc::Kind::kTensor, kFloat32, {kUnknown, kUnknown}, 0, true});
    return desc;
  }();
  return Model(program, {.threads = 1});
}

Batch Weights() {
  return {{"table", Dense("[[1, 2], [3, 4]]", kFloat32)}, {"w", Column("[5, 6]", kFloat32)}};
}

constexpr const char* kOptimizers[] = {"sgd", "momentum", "adagrad", "adam", "lazy_adam"};

Batch Train(const Model& model, const char* optimizer) {
  static const Batch feeds = {{"ids", Seqs("[[0, 1], [1]]", kInt64)}};
  return model.Minimize("y", {optimizer}, {"y"})(feeds);
}

void FuzzStreams(std::string_view bytes) {
  while (const std::optional<LoDTensor> tensor = Attempt([&] { return ReadLoDTensor(bytes); })) {
    CheckWhole(*tensor);
    const std::string written = BytesOf(*tensor);
    std::string_view rest = written;
    LODFLOW_CHECK(BytesOf(ReadLoDTensor(rest)) == written && rest.empty(), "a tensor changes");
  }
}

void FuzzParameters(const Path& path) {
  const std::optional<Model> model = Attempt([&] {
    Model loaded = NewModel();
    loaded.SetParameters(Weights());
    loaded.LoadParameters(path);
    return loaded;
  });
  if (!model) return;
  for (const auto& [name, tensor] : model->Parameters()) CheckWhole(tensor);
  Attempt([&] { return Train(*model, "sgd"); });
}

void FuzzCheckpoint(const Path& file, const char* optimizer) {
  const std::optional<Checkpoint> first = Attempt([&] { return ReadCheckpoint(file); });
  if (!first) return;
  WriteCheckpoint(*first, file);
  const std::string written = ReadFile(file);
  WriteCheckpoint(ReadCheckpoint(file), file);
  LODFLOW_CHECK(ReadFile(file) == written, "a checkpoint changes");
  Attempt([&] {
    Model model = NewModel();
    model.LoadCheckpoint(file);
    return Train(model, optimizer);
  });
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const auto choice = static_cast<uint8_t>(input[0]);
  input.remove_prefix(1);
  switch (choice % kKinds) {
    case kStreams:
      return FuzzStreams(input);
    case kSeparate:
      return FuzzParameters(WriteScratch("table", input).parent_path());
    case kCombined:
      return FuzzParameters(WriteScratch("combined", input));
    default:
      return FuzzCheckpoint(WriteScratch("checkpoint", input),
                            kOptimizers[choice / kKinds % std::size(kOptimizers)]);
  }
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](int choice, const std::string& bytes) {
    seeds.push_back(static_cast<char>(choice) + bytes);
  };
  for (const Trial& trial : CaseTrials()) {
    for (const auto& [name, tensor] : trial.feeds) add(kStreams, BytesOf(tensor));
  }
  Batch weights = Weights();
  add(kSeparate, BytesOf(weights["table"]));
  add(kCombined, BytesOf(weights["table"]) + BytesOf(weights["w"]));
  add(kCheckpoint, ReadFile("tests/compatibility/checkpoint"));
  for (int i = 0; i < std::ssize(kOptimizers); ++i) {
    Model model = NewModel();
    model.SetParameters(weights);
    Train(model, kOptimizers[i]);
    model.SaveCheckpoint(ScratchPath("checkpoint"), "epoch 1");
    add(kCheckpoint + kKinds * i, ReadFile(ScratchPath("checkpoint")));
  }
  return seeds;
}

}  // namespace lodflow::test
