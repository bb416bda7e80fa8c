#include "compiler/training/parameter_groups.h"

#include <fnmatch.h>

#include <algorithm>

#include "framework/analysis/suggestion.h"

namespace lodflow {

NameSet Matching(const ParameterPatterns& patterns, const Names& parameters) {
  NameSet matches;
  for (const std::string& pattern : patterns) {
    if (std::ranges::count(parameters, pattern) > 0) {
      matches.insert(pattern);
      continue;
    }
    const std::string prefix = pattern + (pattern.ends_with('.') ? "*" : ".*");
    for (const std::string& name : parameters) {
      if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
          fnmatch(prefix.c_str(), name.c_str(), 0) == 0) {
        matches.insert(name);
      }
    }
  }
  return matches;
}

void CheckPatterns(const ParameterPatterns& patterns, const Names& parameters,
                   std::string_view verb) {
  for (const std::string& pattern : patterns) {
    LODFLOW_CHECK(!Matching({pattern}, parameters).empty(),
                  "cannot {} '{}': the program has no such parameter{}", verb, pattern,
                  Suggestion(pattern, parameters));
  }
}

}  // namespace lodflow
