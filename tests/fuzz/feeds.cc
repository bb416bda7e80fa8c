// Reads each input as run_program reads a feed. Its first byte chooses the format. What is accepted
// must come back the same from lodflow's own writers.
#include "framework/io/json.h"
#include "tests/fuzz/samples.h"
#include "tests/fuzz/target.h"
#include "tests/support/gradients.h"
#include "tests/support/tensors.h"
#include "tools/run_program/feed_reader.h"
#include "tools/run_program/npy.h"
#include "tools/run_program/npz.h"

namespace lodflow::test {
namespace {

enum Kind : char { kJson, kJsonLines, kNpy, kNpz, kJsonThenNpz, kKinds };

// "c1" has the third type and one LoD level, and "c1w" also has wide rows.
std::string NameFor(DataType dtype, int levels, bool wide) {
  return Format("{}{}{}", std::string(1, static_cast<char>('a' + static_cast<int>(dtype))), levels,
                wide ? "w" : "");
}

const BlockDesc& Declarations() {
  static BlockDesc block;
  if (!block.vars().empty()) return block;
  constexpr auto kTensor = VarDesc::Kind::kTensor;
  for (int type = 0; type < kNumDataTypes; ++type) {
    const auto dtype = static_cast<DataType>(type);
    for (const int levels : {0, 1, 2}) {
      block.AddVar({NameFor(dtype, levels, false), kTensor, dtype, {kUnknown, 1}, levels});
      block.AddVar({NameFor(dtype, levels, true), kTensor, dtype, {kUnknown, kUnknown, 2}, levels});
    }
  }
  block.AddVar({"s", kTensor});
  block.AddVar({"u"});
  // No change to the bytes of an archive passes its checksums. Through these, JSON makes archives
  // whose offsets are wrong.
  for (const char* name : {"x", "x.lod0", "x.lod1"})
    block.AddVar({name, kTensor, kInt64, {kUnknown}});
  return block;
}

std::vector<LoDTensor> TensorsOf(const Batch& batch) {
  std::vector<LoDTensor> tensors;
  for (const auto& [name, tensor] : batch) tensors.push_back(tensor);
  return tensors;
}

std::string JsonOf(const Batch& batch) { return ToJson(NamesOf(batch), TensorsOf(batch)); }

std::string NpzOf(const Batch& batch) {
  NpzWriter writer(NamesOf(batch));
  writer.Add(TensorsOf(batch));
  writer.Write(ScratchPath("batch.npz"));
  return ReadFile(ScratchPath("batch.npz"));
}

void CheckSame(const LoDTensor& again, const LoDTensor& first) {
  const std::string difference = Difference(again, first, 0);
  LODFLOW_CHECK(difference.empty(), "a tensor changes on its way back: {}", difference);
}

void CheckBatch(const std::optional<Batch>& batch) {
  if (!batch) return;
  const Batch again = ParseBatch(JsonOf(*batch), Declarations());
  for (const auto& [name, tensor] : *batch) {
    CheckWhole(tensor);
    CheckSame(again.at(name), tensor);
  }
}

void FuzzLines(std::string_view bytes) {
  FeedReader reader(WriteScratch("batches.jsonl", bytes), false);
  while (const auto text = Attempt([&] { return reader.Next(); }).value_or(std::nullopt))
    CheckBatch(Attempt([&] { return text->Parse(Declarations()); }));
}

void FuzzNpy(std::string_view bytes, DataType dtype) {
  const std::optional<LoDTensor> tensor =
      Attempt([&] { return LoDTensor(ParseNpy(bytes, dtype)); });
  if (!tensor) return;
  CheckWhole(*tensor);
  CheckSame(LoDTensor(ParseNpy(ToNpy(*tensor), dtype)), *tensor);
}

// An archive converts to the declared type and rank, so only a tensor that has those is compared.
void FuzzThroughNpz(std::string_view json) {
  const std::optional<Batch> batch = Attempt([&] { return ParseBatch(json, Declarations()); });
  if (!batch) return;
  const std::optional<Batch> again =
      Attempt([&] { return ParseNpz(NpzOf(*batch), Declarations()); });
  CheckBatch(again);
  for (const auto& [name, tensor] : *batch) {
    const VarDesc& var = *Declarations().FindVar(name);
    if (name[0] == 'x' || var.dtype != tensor.dtype() || var.dims.rank() != tensor.dims().rank())
      continue;
    LODFLOW_CHECK(again || batch->size() > 1, "an archive that lodflow wrote is refused");
    if (again) CheckSame(again->at(name), tensor);
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const auto choice = static_cast<uint8_t>(input[0]);
  input.remove_prefix(1);
  switch (choice % kKinds) {
    case kJson:
      return CheckBatch(Attempt([&] { return ParseBatch(input, Declarations()); }));
    case kJsonLines:
      return FuzzLines(input);
    case kNpy:
      return FuzzNpy(input, static_cast<DataType>(choice / kKinds % kNumDataTypes));
    case kNpz:
      return CheckBatch(Attempt([&] { return ParseNpz(input, Declarations()); }));
    default:
      return FuzzThroughNpz(input);
  }
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](int choice, const std::string& bytes) {
    seeds.push_back(static_cast<char>(choice) + bytes);
  };
  add(kJsonThenNpz, R"({"x": [7, 8, 9], "x.lod0": [0, 2], "x.lod1": [0, 1, 3]})");
  add(kJson,
      "\xEF\xBB\xBF"
      R"({"s": 1e3, "h0": [NaN, -Infinity, 0.5], "a0": [true, false], "e0": [3.0]})");
  for (int type = 0; type < kNumDataTypes; ++type) {
    const auto dtype = static_cast<DataType>(type);
    for (const LoDTensor& tensor : {Column("[1, 0]", dtype), Seqs("[[1], [], [0, 1]]", dtype),
                                    Nested("[[[[[0, 1]]], []]]", dtype)}) {
      const std::string name = NameFor(dtype, tensor.NumLevels(), tensor.dims().rank() > 2);
      const std::string json = JsonOf({{name, tensor}});
      const std::string lists = Format("{{\"{}\": {}}}", name, tensor);
      add(kJson, lists);
      add(kJsonLines, Format("{}\r\n\n{}\n", json, lists));
      add(kJsonThenNpz, json);
      add(kNpz, NpzOf({{name, tensor}}));
      std::string npy = ToNpy(tensor);
      add(kNpy + kKinds * type, npy);
      add(kNpy + kKinds * type,
          npy.replace(npy.find("False"), 5, "True ").replace(npy.find('<'), 1, ">"));
    }
  }
  return seeds;
}

}  // namespace lodflow::test
