#include "framework/io/stream_io.h"

#include <algorithm>

#include "framework/io/bytes.h"
#include "framework/io/tensor_io.h"
#include "platform/support/digest.h"

namespace lodflow {
namespace {

constexpr std::string_view kStreamSignature = "lodflow stream\n";
constexpr uint32_t kStreamVersion = 1;

void CheckLayout(std::string_view stored, std::string_view wanted) {
  if (stored == wanted) return;
  const size_t differs = std::ranges::mismatch(stored, wanted).in1 - stored.begin();
  const size_t start = stored.substr(0, differs).rfind('\n') + 1;
  const auto line_of = [&](std::string_view text) {
    text.remove_prefix(start);
    if (differs > start && text.substr(differs - start).starts_with('\n'))
      text.remove_prefix(differs - start + 1);
    return text.substr(0, text.find('\n'));
  };
  Fail(
      "it was saved by another model, or with other options: it has \"{}\" where these streams "
      "keep \"{}\"",
      line_of(stored), line_of(wanted));
}

}  // namespace

std::string SerializeStream(std::string_view layout, std::span<const Tensor> state) {
  std::string bytes(kStreamSignature);
  Put(kStreamVersion, bytes);
  Put(uint64_t{layout.size()}, bytes);
  bytes += layout;
  for (const Tensor& tensor : state) {
    Put(static_cast<uint8_t>(tensor.has_memory()), bytes);
    if (tensor.has_memory()) WriteLoDTensor(LoDTensor(tensor), bytes);
  }
  return bytes + Digest(bytes);
}

std::vector<Tensor> ParseStream(std::string_view bytes, std::string_view layout, size_t tensors) {
  LODFLOW_CHECK(bytes.starts_with(kStreamSignature), "it is not a saved stream");
  std::string_view rest = bytes.substr(kStreamSignature.size());
  const auto version = Take<uint32_t>(rest);
  LODFLOW_CHECK(version == kStreamVersion, "it has version {}, and this lodflow reads {}", version,
                kStreamVersion);
  const size_t digits = Digest("").size();
  LODFLOW_CHECK(
      rest.size() >= digits && rest.ends_with(Digest(bytes.substr(0, bytes.size() - digits))),
      "it is damaged or cut short");
  rest.remove_suffix(digits);
  CheckLayout(Take(rest, Take<uint64_t>(rest)), layout);
  std::vector<Tensor> state(tensors);
  for (Tensor& tensor : state) {
    if (Take<uint8_t>(rest) != 0) tensor = Tensor(ReadLoDTensor(rest));
  }
  LODFLOW_CHECK(rest.empty(), "{} bytes are left after the last tensor", rest.size());
  return state;
}

}  // namespace lodflow
