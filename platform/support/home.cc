#include "platform/support/home.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

namespace lodflow {
namespace {

// No name means the user of this process. Empty if there is no such user.
std::string HomeOf(const std::string& user) {
  const char* own = std::getenv("HOME");
  if (user.empty() && own != nullptr && *own != '\0') return own;
  std::string texts(size_t{1} << 16, '\0');
  passwd entry = {};
  passwd* found = nullptr;
  user.empty() ? getpwuid_r(getuid(), &entry, texts.data(), texts.size(), &found)
               : getpwnam_r(user.c_str(), &entry, texts.data(), texts.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

}  // namespace

std::filesystem::path ExpandHome(const std::filesystem::path& path) {
  const std::string& text = path.native();
  if (!text.starts_with('~')) return path;
  const std::string first = text.substr(0, text.find('/'));
  const std::string home = HomeOf(first.substr(1));
  return home.empty() ? text : home + text.substr(first.size());
}

}  // namespace lodflow
