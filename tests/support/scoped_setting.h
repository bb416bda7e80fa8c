#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace lodflow::test {

/// Sets a variable of the environment until the end of the scope.
class ScopedSetting {
 public:
  ScopedSetting(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedSetting(const ScopedSetting&) = delete;
  ~ScopedSetting() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace lodflow::test
