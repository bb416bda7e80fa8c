#include <algorithm>

#include "framework/analysis/suggestion.h"
#include "framework/io/elements.h"
#include "framework/io/file_kinds.h"
#include "framework/io/files.h"
#include "framework/io/json.h"
#include "framework/io/json_document.h"
#include "framework/io/reading.h"

namespace lodflow {
namespace {

std::string_view TextOf(const Json& string) {
  return {string.GetString(), string.GetStringLength()};
}

std::string Describe(const Json& value) {
  if (value.IsInt64()) return Format("{}", value.GetInt64());
  if (value.IsNumber()) return Format("{}", value.GetDouble());
  if (value.IsBool()) return Format("{}", value.GetBool());
  if (value.IsString()) return Format("the text \"{}\"", TextOf(value));
  return value.IsNull() ? "null" : (value.IsArray() ? "a list" : "an object");
}

// Nested lists, taken apart into their values and the length of every list at each depth.
struct Lists {
  LoD::Lists lengths;
  // At each depth, the first list that is not as long as those before it, if any.
  std::vector<const Json*> odd;
  std::vector<const Json*> values;
};

class BatchReader {
 public:
  // After an error, the value that it is about.
  const Json& current() const { return *current_; }

  Batch Read(const Json& json, const BlockDesc& block) {
    LODFLOW_CHECK(At(json).IsObject(), "a batch must be an object from names to tensors, not {}",
                  Describe(json));
    Batch batch;
    for (const auto& member : json.GetObject()) {
      AddFeed(member, block, batch, [&](const VarDesc& var) { return FromAny(member.value, var); });
    }
    return batch;
  }

  void ReadStreamLine(const Json& json, const BlockDesc& block, bool dense, StreamLine& line) {
    LODFLOW_CHECK(At(json).IsObject() && json.HasMember("key"),
                  "a line must be an object with the \"key\" of its stream");
    const Json& key = At(json["key"]);
    LODFLOW_CHECK(key.IsString() || key.IsInt64(), "a key is a string or an integer, not {}",
                  key.IsNumber() ? "a real number" : Describe(key));
    line.key = key.IsString() ? std::string(TextOf(key)) : Describe(key);
    line.key_as_json = key.IsString() ? ToJson(line.key) : line.key;
    for (const auto& member : json.GetObject()) {
      const Json& value = member.value;
      if (TextOf(member.name) == "key") {
        LODFLOW_CHECK(&value == &key, "\"key\" is given twice");
      } else if (TextOf(member.name) == "close") {
        LODFLOW_CHECK(At(value).IsBool(), "\"close\" is true or false, not {}", Describe(value));
        line.close = value.GetBool();
      } else {
        AddFeed(member, block, line.chunks,
                [&](const VarDesc& var) { return ChunkFrom(value, var, dense); });
      }
    }
  }

 private:
  const Json& At(const Json& value) { return *(current_ = &value); }

  template <class Read>
  void AddFeed(const Json::Member& member, const BlockDesc& block, Batch& batch, const Read& read) {
    const std::string name(TextOf(At(member.name)));
    Within(Format("feed '{}'", name), [&] {
      const VarDesc* var = block.FindVar(name);
      LODFLOW_CHECK(var != nullptr, "the program has no such variable{}", Suggestion(name, block));
      LODFLOW_CHECK(!batch.contains(name), "it is given twice");
      batch[name] = read(*var);
    });
  }

  LoDTensor FromAny(const Json& json, const VarDesc& var) {
    return json.IsObject() ? FromFields(json, var) : FromLists(json, var);
  }

  LoDTensor ChunkFrom(const Json& json, VarDesc var, bool dense) {
    const bool is_sequence = std::exchange(var.lod_level, 0) > 0;
    if (dense && json.IsArray()) {
      var.dims = {};
      for (size_t depth = TakeApart(json).lengths.size(); depth > 0; --depth)
        var.dims.push_back(kUnknown);
    }
    LoDTensor chunk = FromAny(json, var);
    if ((is_sequence || (dense && !json.IsNumber())) && chunk.NumLevels() == 0)
      chunk.set_lod({{0, chunk.dims()[0]}});
    return chunk;
  }

  template <class T>
  T ElementOf(const Json& value) {
    At(value);
    if (std::is_same_v<T, bool> && value.IsBool()) return Convert<T>(value.GetBool());
    LODFLOW_CHECK(value.IsNumber(), "expected a value of type {}, not {}", kTypeOf<T>,
                  Describe(value));
    return value.IsInt64() ? ElementFrom<T>(value.GetInt64()) : ElementFrom<T>(value.GetDouble());
  }

  std::vector<int64_t> Integers(const Json& list, std::string_view what) {
    LODFLOW_CHECK(At(list).IsArray(), "{} must be a list of integers, not {}", what,
                  Describe(list));
    std::vector<int64_t> integers;
    for (const Json& item : list.GetArray()) integers.push_back(ElementOf<int64_t>(item));
    At(list);
    return integers;
  }

  void Add(const Json& json, int depth, Lists& lists) {
    const int64_t known = std::ssize(lists.lengths);
    const bool even = At(json).IsArray() ? lists.values.empty() || depth < known : depth == known;
    LODFLOW_CHECK(even, "the lists are not all nested equally deep");
    if (!json.IsArray()) return lists.values.push_back(&json);
    if (depth == known) {
      lists.lengths.emplace_back();
      lists.odd.push_back(nullptr);
    }
    std::vector<int64_t>& lengths = lists.lengths[depth];
    lengths.push_back(json.Size());
    if (lengths.back() != lengths[0] && lists.odd[depth] == nullptr) lists.odd[depth] = &json;
    for (const Json& item : json.GetArray()) Add(item, depth + 1, lists);
  }

  Lists TakeApart(const Json& json) {
    Lists lists;
    Add(json, 0, lists);
    At(json);
    return lists;
  }

  Tensor ToTensor(const Lists& lists, DataType dtype, const Dims& dims) {
    Tensor tensor(dtype, dims);
    LODFLOW_CHECK(tensor.numel() == std::ssize(lists.values), "{} values do not fill the shape {}",
                  lists.values.size(), dims);
    VisitType(dtype, [&]<class T>(T) {
      T* to = reinterpret_cast<T*>(tensor.Allocate(HostAllocator()));
      for (const Json* value : lists.values) *to++ = ElementOf<T>(*value);
    });
    return tensor;
  }

  LoDTensor FromLists(const Json& json, const VarDesc& var) {
    LODFLOW_CHECK(var.kind == VarDesc::Kind::kTensor, "it is not declared as a tensor");
    const Dims declared = var.dims.AtLeast1D();
    // Verify has not looked at a declaration that no operator uses.
    const int levels = LoD::Empty(var.lod_level).NumLevels();
    const int depth = levels + declared.rank();
    Lists lists = TakeApart(json);
    const int shown = static_cast<int>(lists.lengths.size());
    if (shown == 0 && levels == 0) lists.lengths = {{1}};  // A bare number.
    // Empty lists do not show how deep they would go.
    if (lists.values.empty() && shown < depth) lists.lengths.resize(depth);
    const int found = static_cast<int>(lists.lengths.size());
    const bool short_form =
        found == depth - 1 && declared.rank() > 1 && MayEqual(declared.back(), 1);
    LODFLOW_CHECK(found == depth || short_form,
                  "the lists are nested {} deep, but the shape {} with lod_level {} needs {}",
                  found, declared, levels, depth);
    // ShapeOfLists will refuse the outermost axis whose lists differ.
    for (int inside = shown - 1; inside > levels; --inside) {
      if (lists.odd[inside] != nullptr) At(*lists.odd[inside]);
    }
    auto [lod, dims] = ShapeOfLists(lists.lengths, levels);
    if (short_form) dims.push_back(1);
    for (int axis = std::max(1, shown - levels); axis < found - levels; ++axis) {
      dims[axis] = std::max<int64_t>(declared[axis], 0);
    }
    return {lod, ToTensor(lists, var.dtype, dims)};
  }

  LoD LoDFrom(const Json& json) {
    LODFLOW_CHECK(At(json).IsArray(), "lod must be a list of levels, not {}", Describe(json));
    LoD::Lists offsets;
    for (const Json& level : json.GetArray()) offsets.push_back(Integers(level, "a LoD level"));
    At(json);
    return LoD::FromOffsets(offsets);
  }

  LoDTensor FromFields(const Json& json, const VarDesc& var) {
    std::map<std::string_view, const Json*> fields;
    for (const auto& member : json.GetObject()) {
      const std::string_view key = TextOf(At(member.name));
      LODFLOW_CHECK(key == "dtype" || key == "shape" || key == "lod" || key == "data",
                    "unknown field \"{}\"; a tensor has dtype, shape, lod and data", key);
      LODFLOW_CHECK(fields.emplace(key, &member.value).second, "\"{}\" is given twice", key);
    }
    At(json);
    LODFLOW_CHECK(fields["shape"] && fields["data"], "a tensor needs \"shape\" and \"data\"");
    DataType dtype = var.dtype;
    if (const Json* name = fields["dtype"]) {
      LODFLOW_CHECK(At(*name).IsString(), "dtype must be a name, not {}", Describe(*name));
      dtype = ParseDataType(TextOf(*name));
    }
    const Dims dims = Dims(Integers(*fields["shape"], "shape")).AtLeast1D();
    const Tensor rows = ToTensor(TakeApart(*fields["data"]), dtype, dims);
    return {fields["lod"] ? LoDFrom(*fields["lod"]) : LoD(), rows};
  }

  const Json* current_ = nullptr;
};

template <class Read>
auto ReadJson(std::string_view json, const Read& read) {
  CheckIsNoLfsPointer(json);
  CheckKind(json, FileKind::kJson);
  const JsonDocument document(WithoutByteOrderMark(json));
  BatchReader reader;
  try {
    return read(reader, document.root());
  } catch (const Error& error) {
    if (json.find('\n') == std::string_view::npos) throw;
    Fail("line {}: {}", document.LineOf(reader.current()), error.what());
  }
}

}  // namespace

Batch ParseBatch(std::string_view json, const BlockDesc& block) {
  return ReadJson(json,
                  [&](BatchReader& reader, const Json& root) { return reader.Read(root, block); });
}

void ParseStreamLine(std::string_view json, const BlockDesc& block, bool dense, StreamLine& line) {
  ReadJson(json, [&](BatchReader& reader, const Json& root) {
    reader.ReadStreamLine(root, block, dense, line);
  });
}

}  // namespace lodflow
