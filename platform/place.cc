#include "platform/place.h"

#include <charconv>

#include "platform/error.h"

namespace lodflow {

Place Place::Parse(std::string_view text) {
  if (text == "cpu") return Cpu();
  if (text == "cuda") return Cuda();
  if (constexpr std::string_view kPrefix = "cuda:"; text.starts_with(kPrefix)) {
    int device = -1;
    const char* end = text.data() + text.size();
    const char* stop = std::from_chars(text.data() + kPrefix.size(), end, device).ptr;
    if (stop == end && device >= 0) return Cuda(device);
  }
  Fail("unknown place '{}'; use cpu, cuda or cuda:N", text);
}

std::string ToString(Place place) {
  if (!place.is_host()) return Format("cuda:{}", place.device);
  return place.kind == Place::Kind::kCpu ? "cpu" : "pinned";
}

}  // namespace lodflow
