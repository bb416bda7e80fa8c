#include "platform/library.h"

#include <dlfcn.h>

#include "platform/error.h"

namespace lodflow {

void LoadLibrary(const std::filesystem::path& path) {
  // dlopen would look for a bare name on the library path, not in the working folder.
  const void* handle = dlopen(absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  LODFLOW_CHECK(handle != nullptr, "cannot load {}: {}", path, dlerror());
}

std::filesystem::path BesideCoreLibrary(std::string_view name) {
  static const char kInCoreLibrary = 0;
  Dl_info core = {};
  dladdr(&kInCoreLibrary, &core);
  return std::filesystem::path(core.dli_fname).replace_filename(name);
}

}  // namespace lodflow
