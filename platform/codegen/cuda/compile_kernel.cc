#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>

#include "embedded_headers.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/codegen/disk_cache.h"
#include "platform/error.h"

namespace lodflow {
namespace {

using Options = std::array<const char*, 4>;

void CheckNvrtc(nvrtcResult status, const char* what) {
  LODFLOW_CHECK(status == NVRTC_SUCCESS, "NVRTC failed to {}: {}", what,
                nvrtcGetErrorString(status));
}

// All that the machine code depends on.
std::string KeyOf(const KernelSource& source, const Options& options) {
  int major = 0;
  int minor = 0;
  CheckNvrtc(nvrtcVersion(&major, &minor), "tell its version");
  return Format("NVRTC {}.{} {}\n{}\n{}\n{}", major, minor, Join(options), Join(kHeaderNames),
                Join(kHeaderTexts, "\n"), source.text);
}

std::string LogOf(nvrtcProgram program) {
  size_t size = 0;
  CheckNvrtc(nvrtcGetProgramLogSize(program, &size), "give its log");
  std::string log(size, '\0');
  CheckNvrtc(nvrtcGetProgramLog(program, log.data()), "give its log");
  return log.substr(0, log.find('\0'));
}

// The latest architecture that NVRTC knows, up to this one.
int NearestKnown(int architecture) {
  int count = 0;
  CheckNvrtc(nvrtcGetNumSupportedArchs(&count), "list its architectures");
  std::vector<int> known(count);
  CheckNvrtc(nvrtcGetSupportedArchs(known.data()), "list its architectures");
  std::erase_if(known, [&](int other) { return other > architecture; });
  LODFLOW_CHECK(!known.empty(), "NVRTC no longer compiles for a GPU as old as sm_{}", architecture);
  return std::ranges::max(known);
}

std::string Compile(const KernelSource& source, const Options& options, bool to_ptx) {
  nvrtcProgram program = nullptr;
  CheckNvrtc(nvrtcCreateProgram(&program, source.text.c_str(), "generated.cu",
                                std::size(kHeaderNames), kHeaderTexts, kHeaderNames),
             "start");
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program,
                                                                            nvrtcDestroyProgram);
  const nvrtcResult status = nvrtcCompileProgram(program, options.size(), options.data());
  LODFLOW_CHECK(status == NVRTC_SUCCESS, "NVRTC failed to compile a generated kernel: {}\n{}",
                nvrtcGetErrorString(status), LogOf(program));
  size_t size = 0;
  CheckNvrtc((to_ptx ? nvrtcGetPTXSize : nvrtcGetCUBINSize)(program, &size), "give its code");
  std::string code(size, '\0');
  CheckNvrtc((to_ptx ? nvrtcGetPTX : nvrtcGetCUBIN)(program, code.data()), "give its code");
  return code;
}

}  // namespace

std::string CompileKernel(const KernelSource& source, int architecture, bool as_ptx) {
  // Machine code runs on later GPUs of the same major version, and PTX on any later one.
  const int known = NearestKnown(architecture);
  const bool to_ptx = as_ptx || known / 10 != architecture / 10;
  const std::string target = Format("-arch={}_{}", to_ptx ? "compute" : "sm", known);
  const Options options = {"-std=c++20", "-default-device", target.c_str(),
                           source.contract ? "-fmad=true" : "-fmad=false"};
  const std::string key = KeyOf(source, options);
  const DiskCache cache;
  if (std::optional<std::string> stored = cache.Find(key)) return std::move(*stored);
  std::string code = Compile(source, options, to_ptx);
  cache.Store(key, code);
  return code;
}

}  // namespace lodflow
