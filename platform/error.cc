#include "platform/error.h"

#include <fmt/args.h>
#include <fmt/format.h>
#include <glog/logging.h>

namespace lodflow {

std::string detail::FormatList(std::string_view format,
                               std::initializer_list<FormatArgument> arguments) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const FormatArgument& argument : arguments) {
    std::visit([&](const auto& value) { store.push_back(value); }, argument);
  }
  return fmt::vformat(format, store);
}

void Warn(const std::string& message) { LOG(WARNING) << message; }

}  // namespace lodflow
