#include <rapidjson/document.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "framework/io/elements.h"
#include "framework/io/files.h"
#include "framework/io/json.h"
#include "framework/io/reading.h"
#include "framework/suggestion.h"

namespace lodflow {
namespace {

using Json = rapidjson::Value;

std::string_view TextOf(const Json& string) {
  return {string.GetString(), string.GetStringLength()};
}

// RapidJSON's own conversion of numbers is not exact, so it hands over their text.
class Document : public rapidjson::Document {
 public:
  explicit Document(std::string_view text) {
    using namespace rapidjson;
    constexpr unsigned kFlags = kParseIterativeFlag | kParseNanAndInfFlag |
                                kParseNumbersAsStringsFlag | kParseValidateEncodingFlag;
    LODFLOW_CHECK(text.find('\0') == std::string_view::npos, "it is not UTF-8 text");
    MemoryStream stream(text.data(), text.size());
    ParseResult result;
    auto parse = [&](auto& /*document*/) {
      result = Reader().Parse<kFlags>(stream, *this);
      return !result.IsError();
    };
    Populate(parse);
    if (!result.IsError()) return;
    const std::string_view before = text.substr(0, result.Offset());
    const auto line = std::ranges::count(before, '\n') + 1;
    constexpr size_t kShown = 16;
    const std::string_view after = text.substr(before.size(), kShown);
    const std::string_view found = after.substr(0, after.find_first_of("\r\n"));
    Fail("invalid JSON at {}column {}, at {}: {}", line > 1 ? Format("line {}, ", line) : "",
         before.size() - before.rfind('\n'), found.empty() ? "its end" : ToJson(found),
         GetParseError_En(result.Code()));
  }

  bool RawNumber(const char* text, rapidjson::SizeType length, bool /*copy*/) {
    int64_t whole = 0;
    const auto [stop, error] = std::from_chars(text, text + length, whole);
    if (error == std::errc() && stop == text + length) return Int64(whole);
    double real = 0;
    const auto parsed = std::from_chars(text, text + length, real);
    return Double(parsed.ec == std::errc() ? real : std::strtod(text, nullptr));
  }
};

std::string Describe(const Json& value) {
  if (value.IsInt64()) return Format("{}", value.GetInt64());
  if (value.IsNumber()) return Format("{}", value.GetDouble());
  if (value.IsBool()) return Format("{}", value.GetBool());
  if (value.IsString()) return Format("the text \"{}\"", TextOf(value));
  return value.IsNull() ? "null" : (value.IsArray() ? "a list" : "an object");
}

template <class T>
T ElementOf(const Json& value) {
  if (std::is_same_v<T, bool> && value.IsBool()) return Convert<T>(value.GetBool());
  LODFLOW_CHECK(value.IsNumber(), "expected a value of type {}, not {}", kTypeOf<T>,
                Describe(value));
  return value.IsInt64() ? ElementFrom<T>(value.GetInt64()) : ElementFrom<T>(value.GetDouble());
}

std::vector<int64_t> Integers(const Json& list, std::string_view what) {
  LODFLOW_CHECK(list.IsArray(), "{} must be a list of integers, not {}", what, Describe(list));
  std::vector<int64_t> integers;
  for (const Json& item : list.GetArray()) integers.push_back(ElementOf<int64_t>(item));
  return integers;
}

// Nested lists, taken apart into their values and the length of every list at each depth.
struct Lists {
  explicit Lists(const Json& json) { Add(json, 0); }

  void Add(const Json& json, int depth) {
    const bool even = json.IsArray() ? values.empty() || depth < std::ssize(lengths)
                                     : depth == std::ssize(lengths);
    LODFLOW_CHECK(even, "the lists are not all nested equally deep");
    if (!json.IsArray()) return values.push_back(&json);
    LODFLOW_CHECK(depth < LoD::kMaxLevels + Dims::kMaxRank,
                  "the lists are nested too deep: the limit is {} LoD levels and {} axes",
                  int{LoD::kMaxLevels}, int{Dims::kMaxRank});
    if (depth == std::ssize(lengths)) lengths.emplace_back();
    lengths[depth].push_back(json.Size());
    for (const Json& item : json.GetArray()) Add(item, depth + 1);
  }

  Tensor ToTensor(DataType dtype, const Dims& dims) const {
    Tensor tensor(dtype, dims);
    LODFLOW_CHECK(tensor.numel() == std::ssize(values), "{} values do not fill the shape {}",
                  values.size(), dims);
    VisitType(dtype, [&]<class T>(T) {
      T* to = reinterpret_cast<T*>(tensor.Allocate(HostAllocator()));
      for (const Json* value : values) *to++ = ElementOf<T>(*value);
    });
    return tensor;
  }

  LoD::Lists lengths;
  std::vector<const Json*> values;
};

LoDTensor FromLists(const Json& json, const VarDesc& var) {
  LODFLOW_CHECK(var.kind == VarDesc::Kind::kTensor, "it is not declared as a tensor");
  const Dims declared = var.dims.rank() > 0 ? var.dims : Dims{1};
  const int depth = var.lod_level + declared.rank();
  Lists lists(json);
  if (lists.lengths.empty() && var.lod_level == 0) lists.lengths = {{1}};  // A bare number.
  // Empty lists do not show how deep they would go.
  const int shown = static_cast<int>(lists.lengths.size());
  if (lists.values.empty() && shown < depth) lists.lengths.resize(depth);
  const int found = static_cast<int>(lists.lengths.size());
  const bool short_form = found == depth - 1 && declared.rank() > 1 && MayEqual(declared.back(), 1);
  LODFLOW_CHECK(found == depth || short_form,
                "the lists are nested {} deep, but the shape {} with lod_level {} needs {}", found,
                declared, var.lod_level, depth);
  auto [lod, dims] = ShapeOfLists(lists.lengths, var.lod_level);
  if (short_form) dims.push_back(1);
  for (int axis = std::max(1, shown - var.lod_level); axis < found - var.lod_level; ++axis) {
    dims[axis] = std::max<int64_t>(declared[axis], 0);
  }
  return {lod, lists.ToTensor(var.dtype, dims)};
}

LoDTensor FromFields(const Json& json, const VarDesc& var) {
  std::map<std::string_view, const Json*> fields;
  for (const auto& member : json.GetObject()) {
    const std::string_view key = TextOf(member.name);
    LODFLOW_CHECK(key == "dtype" || key == "shape" || key == "lod" || key == "data",
                  "unknown field \"{}\"; a tensor has dtype, shape, lod and data", key);
    LODFLOW_CHECK(fields.emplace(key, &member.value).second, "\"{}\" is given twice", key);
  }
  LODFLOW_CHECK(fields["shape"] && fields["data"], "a tensor needs \"shape\" and \"data\"");
  DataType dtype = var.dtype;
  if (const Json* name = fields["dtype"]) {
    LODFLOW_CHECK(name->IsString(), "dtype must be a name, not {}", Describe(*name));
    dtype = ParseDataType(TextOf(*name));
  }
  LoD::Lists offsets;
  if (const Json* lod = fields["lod"]) {
    LODFLOW_CHECK(lod->IsArray(), "lod must be a list of levels, not {}", Describe(*lod));
    for (const Json& level : lod->GetArray()) offsets.push_back(Integers(level, "a LoD level"));
  }
  const std::vector<int64_t> shape = Integers(*fields["shape"], "shape");
  return {LoD::FromOffsets(offsets),
          Lists(*fields["data"]).ToTensor(dtype, shape.empty() ? Dims{1} : Dims(shape))};
}

}  // namespace

Batch ParseBatch(std::string_view json, const BlockDesc& block) {
  CheckIsNoLfsPointer(json);
  const Document document(WithoutByteOrderMark(json));
  LODFLOW_CHECK(document.IsObject(), "a batch must be an object from names to tensors, not {}",
                Describe(document));
  Batch batch;
  for (const auto& member : document.GetObject()) {
    const std::string name(TextOf(member.name));
    Within(Format("feed '{}'", name), [&] {
      const VarDesc* var = block.FindVar(name);
      LODFLOW_CHECK(var != nullptr, "the program has no such variable{}", Suggestion(name, block));
      LODFLOW_CHECK(!batch.contains(name), "it is given twice");
      const Json& value = member.value;
      batch[name] = value.IsObject() ? FromFields(value, *var) : FromLists(value, *var);
    });
  }
  return batch;
}

}  // namespace lodflow
