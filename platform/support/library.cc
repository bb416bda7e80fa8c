#include "platform/support/library.h"

#include <dlfcn.h>

#include "platform/error.h"

namespace lodflow {

void LoadLibrary(const std::string& name) {
  const void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  LODFLOW_CHECK(handle != nullptr, "cannot load {}", dlerror());
}

}  // namespace lodflow
