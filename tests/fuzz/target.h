// What each libFuzzer target defines, and what they share. docs/development.md says how they run.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "framework/io/files.h"
#include "framework/lod_tensor.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's own byte-wise changes.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace lodflow::test {

/// Tries one input. An exception that leaves it is a finding, even an Error.
void Fuzz(std::string_view input);
/// Inputs to start from.
std::vector<std::string> Seeds();

/// The result of `work`, or none if it refuses with an Error.
template <class Work>
auto Attempt(const Work& work) -> std::optional<decltype(work())> {
  try {
    return work();
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Throws unless the tensor has all its memory, and a LoD that fits its rows.
void CheckWhole(const LoDTensor& tensor);
/// Type, shape, LoD and elements, for exact comparison.
std::string BytesOf(const LoDTensor& tensor);

/// A path in a folder that lasts as long as the process.
Path ScratchPath(const Path& name);
Path WriteScratch(const Path& name, std::string_view contents);

/// Puts `input` in a mutator's buffer and returns its size, or 0 if it does not fit.
size_t Deliver(std::string_view input, std::span<uint8_t> buffer);

}  // namespace lodflow::test
