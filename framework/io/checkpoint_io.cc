#include "framework/io/checkpoint_io.h"

#include "framework/io/bytes.h"
#include "framework/io/tensor_io.h"

namespace lodflow {
namespace {

constexpr std::string_view kSignature = "lodflow checkpoint\n";
constexpr uint32_t kVersion = 1;

std::string TakeText(std::string_view& stream) {
  return std::string(Take(stream, Take<uint64_t>(stream)));
}

void PutText(const std::string& text, std::string& stream) {
  Put(uint64_t{text.size()}, stream);
  stream += text;
}

Checkpoint Parse(std::string_view stream) {
  LODFLOW_CHECK(stream.starts_with(kSignature), "it is not a checkpoint");
  Take(stream, kSignature.size());
  const auto version = Take<uint32_t>(stream);
  LODFLOW_CHECK(version == kVersion, "it is a checkpoint of version {}, and this lodflow reads {}",
                version, kVersion);
  Checkpoint checkpoint;
  checkpoint.state.seed = Take<uint64_t>(stream);
  checkpoint.state.random_runs = Take<uint64_t>(stream);
  checkpoint.position = TakeText(stream);
  for (auto count = Take<uint64_t>(stream); count > 0; --count) {
    const std::string name = TakeText(stream);
    Within(Format("tensor '{}'", name), [&] {
      const bool fresh = checkpoint.state.tensors.emplace(name, ReadLoDTensor(stream)).second;
      LODFLOW_CHECK(fresh, "it is stored twice");
    });
  }
  LODFLOW_CHECK(stream.empty(), "{} bytes are left after the last tensor", stream.size());
  return checkpoint;
}

}  // namespace

Checkpoint ReadCheckpoint(const Path& file) {
  const std::string contents = ReadFile(file);
  return Within(file.string(), [&] { return Parse(contents); });
}

void WriteCheckpoint(const Checkpoint& checkpoint, const Path& file) {
  std::string stream(kSignature);
  Put(kVersion, stream);
  Put(checkpoint.state.seed, stream);
  Put(checkpoint.state.random_runs, stream);
  PutText(checkpoint.position, stream);
  Put(uint64_t{checkpoint.state.tensors.size()}, stream);
  for (const auto& [name, tensor] : checkpoint.state.tensors) {
    PutText(name, stream);
    WriteLoDTensor(tensor, stream);
  }
  FileSet files;
  files.Add(file, stream);
  files.Commit();
}

}  // namespace lodflow
