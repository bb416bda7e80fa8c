#pragma once

#include <rapidjson/document.h>

#include <cstdint>
#include <new>
#include <string_view>

namespace lodflow {

/// RapidJSON does not look at what its allocator returns, so this one throws.
struct JsonMemory : rapidjson::CrtAllocator {
  static void* Malloc(size_t size) { return Realloc(nullptr, 0, size); }
  static void* Realloc(void* old, size_t old_size, size_t size) {
    void* memory = CrtAllocator().Realloc(old, old_size, size);
    if (memory == nullptr && size > 0) throw std::bad_alloc();
    return memory;
  }
};

using JsonTree = rapidjson::GenericDocument<rapidjson::UTF8<>,
                                            rapidjson::MemoryPoolAllocator<JsonMemory>, JsonMemory>;
using Json = JsonTree::ValueType;

/// JSON as Python writes it, with exact numbers, and nested no deeper than MaxJsonDepth.
class JsonDocument {
 public:
  /// `text` must outlive the document.
  explicit JsonDocument(std::string_view text);

  const Json& root() const { return tree_; }
  /// The line on which one of its values or keys starts. This reads the text again.
  int64_t LineOf(const Json& value) const;

 private:
  std::string_view text_;
  JsonTree tree_;
};

}  // namespace lodflow
