#include "framework/io/json_document.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>

#include <algorithm>

#include "framework/io/json.h"
#include "platform/support/limits.h"
#include "platform/support/number_text.h"

namespace lodflow {
namespace {

using rapidjson::SizeType;

template <class Handler>
rapidjson::ParseResult Parse(std::string_view text, Handler& handler) {
  using namespace rapidjson;
  constexpr unsigned kFlags = kParseIterativeFlag | kParseNanAndInfFlag |
                              kParseNumbersAsStringsFlag | kParseValidateEncodingFlag;
  MemoryStream stream(text.data(), text.size());
  return GenericReader<UTF8<>, UTF8<>, JsonMemory>().Parse<kFlags>(stream, handler);
}

// It stops the parser only at the limit on depth.
struct TreeBuilder : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TreeBuilder> {
  explicit TreeBuilder(JsonTree& tree) : tree(tree) {}

  bool Null() { return tree.Null(); }
  bool Bool(bool value) { return tree.Bool(value); }
  bool String(const char* text, SizeType size, bool copy) { return tree.String(text, size, copy); }
  // RapidJSON's own conversion of numbers is not exact.
  bool RawNumber(const char* text, SizeType size, bool copy) {
    const std::optional<WrittenNumber> number = ParseNumber({text, size});
    if (!number) return String(text, size, copy);
    return number->whole ? tree.Int64(*number->whole) : tree.Double(number->real);
  }

  bool StartArray() { return levels_left-- > 0 && tree.StartArray(); }
  bool StartObject() { return levels_left-- > 0 && tree.StartObject(); }
  bool EndArray(SizeType size) {
    ++levels_left;
    return tree.EndArray(size);
  }
  bool EndObject(SizeType size) {
    ++levels_left;
    return tree.EndObject(size);
  }

  JsonTree& tree;
  int64_t levels_left = MaxJsonDepth().value;
};

// It stops the parser after so many events: values, keys and closing brackets.
struct Countdown : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Countdown> {
  bool Default() { return events-- > 0; }

  int64_t events = 0;
};

// Counts the events of `json` that come before `wanted`, and returns whether it got there.
bool CountUpTo(const Json& wanted, const Json& json, int64_t& events) {
  if (&json == &wanted) return true;
  ++events;
  if (json.IsArray()) {
    for (const Json& item : json.GetArray()) {
      if (CountUpTo(wanted, item, events)) return true;
    }
  } else if (json.IsObject()) {
    for (const auto& [key, value] : json.GetObject()) {
      if (CountUpTo(wanted, key, events) || CountUpTo(wanted, value, events)) return true;
    }
  }
  if (json.IsArray() || json.IsObject()) ++events;
  return false;
}

int64_t LineAt(std::string_view text, size_t offset) {
  return std::ranges::count(text.substr(0, offset), '\n') + 1;
}

// "line 2, column 9". The caller may know better what to call a first line.
std::string PositionAt(std::string_view text, size_t offset) {
  const int64_t line = LineAt(text, offset);
  return Format("{}column {}", line > 1 ? Format("line {}, ", line) : "",
                offset - text.substr(0, offset).rfind('\n'));
}

}  // namespace

JsonDocument::JsonDocument(std::string_view text) : text_(text) {
  LODFLOW_CHECK(text.find('\0') == std::string_view::npos, "it is not UTF-8 text");
  rapidjson::ParseResult result;
  auto build = [&](JsonTree& tree) {
    TreeBuilder builder(tree);
    result = Parse(text, builder);
    return !result.IsError();
  };
  tree_.Populate(build);
  if (!result.IsError()) return;
  const std::string position = PositionAt(text, result.Offset());
  LODFLOW_CHECK(result.Code() != rapidjson::kParseErrorTermination,
                "at {}, the JSON is nested too deep for {}", position, MaxJsonDepth());
  constexpr size_t kShown = 16;
  const std::string_view after = text.substr(std::min(result.Offset(), text.size()), kShown);
  const std::string_view found = after.substr(0, after.find_first_of("\r\n"));
  if (result.Code() == rapidjson::kParseErrorDocumentRootNotSingular && found.starts_with('{')) {
    const std::string_view before = text.substr(0, result.Offset());
    const std::string_view gap = before.substr(before.find_last_not_of(" \t\r\n") + 1);
    LODFLOW_CHECK(gap.find('\n') == std::string_view::npos,
                  "a second batch starts at {}; JSON Lines need a name that ends in .jsonl",
                  position);
    LODFLOW_CHECK(gap.find('\r') == std::string_view::npos,
                  "its lines end in a carriage return alone; save it with line feeds");
  }
  Fail("invalid JSON at {}, at {}: {}", position, found.empty() ? "its end" : ToJson(found),
       GetParseError_En(result.Code()));
}

int64_t JsonDocument::LineOf(const Json& value) const {
  Countdown countdown;
  CountUpTo(value, tree_, countdown.events);
  return LineAt(text_, Parse(text_, countdown).Offset());
}

}  // namespace lodflow
