#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "framework/io/json.h"

namespace lodflow {
namespace {

// Floats get the fewest digits that read back as the same value.
template <class T>
void AppendValue(T value, std::string& json) {
  if constexpr (std::is_same_v<T, bool>) {
    json += value ? "true" : "false";
  } else if constexpr (std::is_class_v<T>) {
    AppendValue(static_cast<float>(value), json);
  } else if (std::isnan(value)) {
    json += "NaN";
  } else if (std::isinf(value)) {
    json += value < 0 ? "-Infinity" : "Infinity";
  } else {
    std::array<char, 32> buffer;
    const std::string_view digits(buffer.data(),
                                  std::to_chars(buffer.begin(), buffer.end(), value).ptr);
    if constexpr (std::is_same_v<T, float>) {
      // Readers go through a double, and that second rounding can land on the next float.
      double read = 0;
      std::from_chars(digits.begin(), digits.end(), read);
      if (static_cast<float>(read) != value) return AppendValue(double{value}, json);
    }
    json += digits;
    if (std::is_floating_point_v<T> && digits.find_first_of(".e") == digits.npos) json += ".0";
  }
}

template <class T>
void AppendList(std::span<const T> values, std::string& json) {
  json += '[';
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) json += ", ";
    AppendValue(values[i], json);
  }
  json += ']';
}

void AppendTensor(const LoDTensor& tensor, std::string& json) {
  json += Format(R"({{"dtype": "{}", "shape": {}, "lod": [)", tensor.dtype(), tensor.dims());
  for (int level = 0; level < tensor.NumLevels(); ++level) {
    if (level > 0) json += ", ";
    AppendList(tensor.lod()[level], json);
  }
  json += R"(], "data": )";
  VisitType(tensor.dtype(),
            [&]<class T>(T) { AppendList(std::span(tensor.data<T>(), tensor.numel()), json); });
  json += '}';
}

}  // namespace

std::string ToJson(const Names& names, std::span<const LoDTensor> tensors) {
  std::string json = "{";
  for (size_t i = 0; i < names.size(); ++i) {
    json += Format("{}{}: ", i > 0 ? ", " : "", ToJson(names[i]));
    AppendTensor(tensors[i], json);
  }
  return json + '}';
}

std::string ToJson(std::string_view text) {
  using namespace rapidjson;
  // A name in a program file may be any bytes, and a cut-off character makes the validator read on.
  std::string padded = std::string(text) + std::string(4, '\0');
  StringBuffer buffer;
  Writer<StringBuffer, UTF8<>, UTF8<>, CrtAllocator, kWriteValidateEncodingFlag> writer(buffer);
  if (writer.String(padded.data(), static_cast<SizeType>(text.size()))) return buffer.GetString();
  std::ranges::replace_if(
      padded, [](unsigned char byte) { return byte > 0x7f; }, '?');
  return ToJson({padded.data(), text.size()});
}

}  // namespace lodflow
