// A program as plain data: blocks of operators over named variables. Block 0 is the entry, and an
// operator with a `sub_block` attribute runs another.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "framework/attribute.h"
#include "framework/dims.h"

namespace lodflow {

namespace proto {
class ProgramDesc;
class VarDesc;
}  // namespace proto

using Names = std::vector<std::string>;
using NameSet = std::set<std::string, std::less<>>;

/// Keeps a position in a slot's list, and names no variable.
inline constexpr std::string_view kEmptyName = "@EMPTY@";

/// "x" gives "x@GRAD".
std::string GradientName(std::string_view name);
/// "x@GRAD" and "x@GRAD@RENAME@0" give "x"; a name that is no gradient's gives nothing.
std::optional<std::string> ForwardName(std::string_view name);

struct Slot {
  std::string name;
  Names arguments;
  bool operator==(const Slot&) const = default;
};

struct OpDesc {
  using Attributes = std::vector<std::pair<std::string, Attribute>>;

  /// A slot's arguments; none if there is no such slot.
  const Names& Input(std::string_view slot) const;
  const Names& Output(std::string_view slot) const;
  void SetInput(std::string_view slot, Names arguments);
  void SetOutput(std::string_view slot, Names arguments);

  /// The arguments of all input or all output slots, without kEmptyName.
  Names Reads() const;
  Names Writes() const;
  void RenameInputs(const std::string& from, const std::string& to);
  void RenameOutputs(const std::string& from, const std::string& to);

  const Attribute* FindAttr(std::string_view name) const;
  void SetAttr(std::string_view name, Attribute value);
  std::optional<int> SubBlock() const;

  /// `feed` and `fetch` only list a program's inputs and outputs. They are never run.
  bool IsFeedOrFetch() const { return type == "feed" || type == "fetch"; }
  /// Whether Fluid wrote it, which gives each of its operators a role.
  bool IsFluids() const { return FindAttr("op_role") != nullptr; }
  /// "block 1, operator 4 (mul)"
  std::string Where() const;

  std::string type;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  Attributes attrs;

  /// Where the user's program has this operator, or the one that it was made from.
  struct Origin {
    int block = -1;
    int index = -1;
  } origin;
  std::optional<bool> is_target;
};

using Ops = std::vector<OpDesc>;

struct VarDesc {
  /// The values are the file format's.
  enum class Kind : int8_t {
    kUnspecified = -2,  ///< Inferred from the operator that writes the variable.
    kUnsupported = -1,
    kTensor = 7,
    kFeedList = 9,
    kFetchList = 10,
    kStepScopes = 11,
    kRankTable = 12,
    kArray = 13,
  };

  /// A persistable tensor: it keeps its value between runs, and is saved with the model.
  bool IsParameter() const {
    return persistable && (kind == Kind::kTensor || kind == Kind::kUnspecified);
  }

  std::string name;
  Kind kind = Kind::kUnspecified;
  DataType dtype = DataType::kFloat32;
  Dims dims;
  int lod_level = 0;
  bool persistable = false;
  bool stop_gradient = false;

  /// The declaration in the file, whose other fields are written back as they were.
  std::shared_ptr<const proto::VarDesc> stored;
};

class BlockDesc {
 public:
  const std::deque<VarDesc>& vars() const { return vars_; }
  const VarDesc* FindVar(const std::string& name) const;
  VarDesc* FindVar(const std::string& name);
  /// Throws if the block has one of that name.
  VarDesc& AddVar(VarDesc var);
  /// Empties the declarations, and returns them.
  std::deque<VarDesc> TakeVars();

  Ops ops;
  int parent = -1;
  /// For a gradient block: the block that it differentiates, whose variables it also sees.
  int forward = -1;

 private:
  std::deque<VarDesc> vars_;
  std::unordered_map<std::string, size_t> positions_;
};

struct ProgramDesc {
  /// The variables of the `feed` or `fetch` operators, ordered by `col`.
  Names Feeds() const;
  Names Fetches() const;
  /// The declarations of the parameters, sorted by name.
  std::vector<VarDesc> Parameters() const;
  Names ParameterNames() const;
  /// The first declaration of a name in any block, or null.
  const VarDesc* FindVar(const std::string& name) const;
  /// Whether Fluid built the program. Fluid never compares a feed's LoD with the declaration, so in
  /// such a program `lod_level` is only a hint.
  bool IsFluids() const;

  std::deque<BlockDesc> blocks = std::deque<BlockDesc>(1);

  /// The program in the file, whose other fields are written back as they were.
  std::shared_ptr<const proto::ProgramDesc> stored;
  /// That file, for messages.
  std::string file;
  /// Keeps IsFluids() true in a working copy, whose passes may remove the operators that show it.
  bool was_fluids = false;
};

}  // namespace lodflow
