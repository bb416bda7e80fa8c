#include "framework/io/checkpoint_io.h"

#include "framework/io/bytes.h"
#include "framework/io/file_kinds.h"
#include "framework/io/tensor_io.h"
#include "platform/support/home.h"

namespace lodflow {
namespace {

constexpr uint32_t kVersion = 1;

std::string TakeText(ByteSource& source) { return source.Take(source.Take<uint64_t>()); }

void PutText(const std::string& text, std::string& stream) {
  Put(uint64_t{text.size()}, stream);
  stream += text;
}

void TakeHeader(ByteSource& source) {
  CheckKind(source.head(), FileKind::kCheckpoint);
  LODFLOW_CHECK(source.head().starts_with(kCheckpointSignature), "it is not a checkpoint");
  source.Take(kCheckpointSignature.size());
  const auto version = source.Take<uint32_t>();
  LODFLOW_CHECK(version == kVersion, "it is a checkpoint of version {}, and this lodflow reads {}",
                version, kVersion);
}

}  // namespace

Checkpoint ReadCheckpoint(const Path& path) {
  const Path file = ExpandHome(path);
  ByteSource source(OpenIfPresent(file), file);
  return Within(file.string(), [&] {
    TakeHeader(source);
    Checkpoint checkpoint;
    checkpoint.state.seed = source.Take<uint64_t>();
    checkpoint.state.random_runs = source.Take<uint64_t>();
    checkpoint.position = TakeText(source);
    for (auto count = source.Take<uint64_t>(); count > 0; --count) {
      const std::string name = TakeText(source);
      Within(Format("tensor '{}'", name), [&] {
        const bool fresh = checkpoint.state.tensors.emplace(name, ReadLoDTensor(source)).second;
        LODFLOW_CHECK(fresh, "it is stored twice");
      });
    }
    LODFLOW_CHECK(source.left() == 0, "{} bytes are left after the last tensor", source.left());
    return checkpoint;
  });
}

void WriteCheckpoint(const Checkpoint& checkpoint, const Path& file) {
  const Path path = ExpandHome(file);
  const FileKind old = KindOfFile(path);
  LODFLOW_CHECK(old == FileKind::kNothing || old == FileKind::kCheckpoint,
                "cannot write {}: that would overwrite a file that is not a checkpoint", path);
  ReplaceFile(path, [&](const ByteSink& write) {
    std::string header(kCheckpointSignature);
    Put(kVersion, header);
    Put(checkpoint.state.seed, header);
    Put(checkpoint.state.random_runs, header);
    PutText(checkpoint.position, header);
    Put(uint64_t{checkpoint.state.tensors.size()}, header);
    write(header);
    for (const auto& [name, tensor] : checkpoint.state.tensors) {
      std::string text;
      PutText(name, text);
      write(text);
      WriteLoDTensor(tensor, write);
    }
  });
}

}  // namespace lodflow
