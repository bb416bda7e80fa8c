#include "platform/support/library.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "platform/error.h"

namespace lodflow {

void LoadLibrary(const std::string& name) {
  const void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  LODFLOW_CHECK(handle != nullptr, "cannot load {}", dlerror());
}

// dladdr would also search the library's symbols, which is too slow for start-up.
std::string LibraryOf(const void* code) {
  dl_find_object found;
  if (_dl_find_object(const_cast<void*>(code), &found) != 0) return "";
  return std::filesystem::path(found.dlfo_link_map->l_name).filename();
}

}  // namespace lodflow
