#include "tests/fuzz/target.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "framework/io/tensor_io.h"

namespace lodflow::test {
namespace {

struct ScratchFolder {
  ScratchFolder() { create_directories(path); }
  ~ScratchFolder() { remove_all(path); }

  Path path = std::filesystem::temp_directory_path() / Format("lodflow-fuzz-{}", getpid());
};

void WriteSeeds(const Path& folder) {
  int count = 0;
  for (const std::string& seed : Seeds())
    std::ofstream(folder / Format("seed-{}", count++), std::ios::binary) << seed;
}

}  // namespace

void CheckWhole(const LoDTensor& tensor) {
  tensor.raw_data();
  tensor.CheckFits(tensor.lod());
  LODFLOW_CHECK(
      tensor.dims().is_set() && tensor.numel() >= 0 && tensor.numel() == tensor.dims().Product(),
      "a tensor of {} elements has the shape {}", tensor.numel(), tensor.dims());
}

std::string BytesOf(const LoDTensor& tensor) {
  std::string bytes;
  WriteLoDTensor(tensor, bytes);
  return bytes;
}

Path ScratchPath(const Path& name) {
  static const ScratchFolder folder;
  return folder.path / name;
}

Path WriteScratch(const Path& name, std::string_view contents) {
  std::ofstream(ScratchPath(name), std::ios::binary) << contents;
  return ScratchPath(name);
}

size_t Deliver(std::string_view input, std::span<uint8_t> buffer) {
  if (input.size() > buffer.size()) return 0;
  std::ranges::copy(input, buffer.begin());
  return input.size();
}

}  // namespace lodflow::test

// The limits keep each input small and quick, and a finding is replayed under the same ones.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  setenv("LODFLOW_EXACT_ALLOCATION", "1", 1);
  setenv("LODFLOW_MAX_MEMORY_BYTES", "4000000", 1);
  setenv("LODFLOW_MAX_FILE_BYTES", "1000000", 1);
  setenv("LODFLOW_MAX_LOOP_STEPS", "100", 1);
  if (const char* folder = std::getenv("LODFLOW_FUZZ_SEEDS")) {
    lodflow::test::WriteSeeds(folder);
    std::exit(0);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lodflow::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
