#include "framework/io/file_kinds.h"

#include <algorithm>
#include <optional>

#include "framework/io/byte_source.h"
#include "framework/io/bytes.h"

namespace lodflow {
namespace {

using namespace std::string_view_literals;

constexpr size_t kHeadSize = 512;

struct KnownFormat {
  std::string_view name;
  // What to do about a file of it that was given for something else.
  std::string_view advice;
  FileKind kind = FileKind::kOther;
};

constexpr std::string_view kUnpack = "unpack it first";
constexpr std::string_view kSetFromPython =
    "read its tensors in Python, and give them to `model.scope` or to `numpy.savez`";

struct Signature {
  size_t offset;
  std::string_view bytes;
  KnownFormat format;
};

constexpr Signature kSignatures[] = {
    {0,
     kCheckpointSignature,
     {"a checkpoint", "open it with --checkpoint=FOLDER, `load_checkpoint` or `LoadCheckpoint`",
      FileKind::kCheckpoint}},
    {0, "\x93NUMPY", {"one NumPy array (.npy)", "a batch needs names, so use `numpy.savez`"}},
    {0,
     "PK\3\4",
     {"a zip archive", "unpack it, or if it is a batch from NumPy, end its name in .npz",
      FileKind::kZip}},
    {0, "\x1f\x8b", {"compressed with gzip", kUnpack}},
    {0, "BZh", {"compressed with bzip2", kUnpack}},
    {0, "\xfd\x37zXZ", {"compressed with xz", kUnpack}},
    {0, "\x28\xb5\x2f\xfd", {"compressed with zstd", kUnpack}},
    {257, "ustar\0"sv, {"a tar archive", kUnpack}},
    {257, "ustar  \0"sv, {"a tar archive", kUnpack}},
    {4, "\0\0\0\0{\""sv, {"a safetensors file", kSetFromPython}},
    {0, "\x89HDF", {"an HDF5 file", kSetFromPython}},
    {0, "GGUF", {"a GGUF model"}},
    {4, "TFL3", {"a TensorFlow Lite model"}},
    {0, "PAR1", {"a Parquet table"}},
    {0, "ARROW1", {"an Arrow table"}},
    {0, "\xff\xfe", {"UTF-16 text", "save it as UTF-8"}},
    {0, "\xfe\xff", {"UTF-16 text", "save it as UTF-8"}},
    {0, "<!DOCTYPE", {"a web page", "download the file itself"}},
    {0, "<!doctype", {"a web page", "download the file itself"}},
};

// Version 0 and the number of LoD levels. Then comes the first level, which starts at 0, or else
// version 0 again and a description that starts with the type.
bool StartsWithTensor(std::string_view head) {
  if (head.size() < 24 || Take<uint32_t>(head) != 0) return false;
  const auto levels = Take<uint64_t>(head);
  const auto next = Take<uint64_t>(head);
  if (levels == 0) return static_cast<uint32_t>(next) == 0 && head[0] == '\x08';
  return levels <= UINT16_MAX && next > 0 && next % 8 == 0 && head.starts_with("\0\0\0\0"sv);
}

std::optional<KnownFormat> FormatOf(std::string_view file) {
  const std::string_view head = file.substr(0, kHeadSize);
  const auto has = [&](std::string_view part, size_t within = kHeadSize) {
    return head.substr(0, within).find(part) != std::string_view::npos;
  };
  if (StartsWithTensor(head)) return KnownFormat{"a file of parameters", "", FileKind::kParameters};
  // Block 0, whose parent is -1.
  if (head.starts_with('\n') && has("\x08\0\x10\xff"sv, 10)) {
    return KnownFormat{"a program", "", FileKind::kProgram};
  }
  if (head.starts_with("PK") && has("data.pkl")) {
    return KnownFormat{"a file of PyTorch's", kSetFromPython};
  }
  for (const auto& [offset, bytes, format] : kSignatures) {
    if (head.substr(std::min(offset, head.size())).starts_with(bytes)) return format;
  }
  if (head.size() > 2 && head[0] == '\x80' && head[1] >= 2 && head[1] <= 5) {
    return KnownFormat{"a Python pickle, as .pdparams and old .pt files are", kSetFromPython};
  }
  // The version of the IR, and then the producer, the domain, the model's version or the graph.
  if (head.size() > 2 && head[0] == '\x08' && "\x12\x1a\x22\x28\x3a"sv.find(head[2]) != head.npos) {
    return KnownFormat{"an ONNX model", "", FileKind::kOnnx};
  }
  if (!WithoutByteOrderMark(head).starts_with('{')) return std::nullopt;
  if (!has("\"base_code\":{") && !has("\"base_code\": {")) {
    return KnownFormat{"JSON", "", FileKind::kJson};
  }
  return KnownFormat{"in the JSON form of Paddle 3 (PIR)",
                     "lodflow reads the protobuf form of earlier versions"};
}

std::string_view NameOf(FileKind kind) {
  switch (kind) {
    case FileKind::kProgram:
      return "a program";
    case FileKind::kParameters:
      return "a file of parameters";
    case FileKind::kCheckpoint:
      return "a checkpoint";
    case FileKind::kZip:
      return "an .npz archive";
    case FileKind::kOnnx:
      return "an ONNX model";
    default:
      return "a batch in JSON";
  }
}

constexpr const char* kExtensions[] = {
    // Models and weights.
    ".engine", ".gguf", ".h5", ".hdf5", ".joblib", ".keras", ".mlmodel", ".mlpackage", ".onnx",
    ".ort", ".pb", ".pbtxt", ".pdiparams", ".pdmodel", ".pdparams", ".pickle", ".pkl", ".pt",
    ".pt2", ".pth", ".safetensors", ".tflite", ".torchscript",
    // Data.
    ".arrow", ".csv", ".feather", ".json", ".jsonl", ".mat", ".npy", ".npz", ".parquet", ".tsv",
    ".xlsx",
    // Archives.
    ".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst",
    // Pictures and pages.
    ".html", ".jpg", ".pdf", ".png", ".svg"};

}  // namespace

FileKind KindOfFile(const Path& path) {
  std::error_code missing;
  const File file = is_regular_file(path, missing) ? OpenIfPresent(path) : nullptr;
  if (file == nullptr) return FileKind::kNothing;
  std::string head(kHeadSize, '\0');
  head.resize(std::fread(head.data(), 1, head.size(), file.get()));
  if (head.empty() && std::ferror(file.get()) == 0) return FileKind::kNothing;
  return FormatOf(head).value_or(KnownFormat()).kind;
}

void CheckKind(std::string_view head, FileKind wanted) {
  const std::optional<KnownFormat> format = FormatOf(head);
  LODFLOW_CHECK(!format || format->kind == wanted, "expected {}, but it is {}{}{}", NameOf(wanted),
                format->name, format->advice.empty() ? "" : "; ", format->advice);
}

void CheckExtension(const Path& path, std::string_view what,
                    std::initializer_list<std::string_view> own) {
  for (const char* extension : kExtensions) {
    LODFLOW_CHECK(!HasExtension(path, extension) || std::ranges::count(own, extension) > 0,
                  "cannot write {}: lodflow does not write {} in the format that {} stands for",
                  path, what, extension);
  }
}

void CheckHoldsNoWeights(const Path& path) {
  const FileKind kind = KindOfFile(path);
  LODFLOW_CHECK(kind != FileKind::kParameters && kind != FileKind::kCheckpoint,
                "cannot write {}: that would overwrite {}", path, NameOf(kind));
}

}  // namespace lodflow
