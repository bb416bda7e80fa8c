#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <unordered_map>

#include "onnx/import/value.h"

namespace lodflow::onnx::importing {

/// Writes a program. An operator on constants is run instead (constant folding), and one that has
/// been written before is not written again (common subexpression elimination).
class Emitter {
 public:
  /// While it lives, it is this thread's Current. It gives no variable a `reserved` name.
  explicit Emitter(NameSet reserved);
  Emitter(const Emitter&) = delete;
  Emitter& operator=(const Emitter&) = delete;
  ~Emitter();
  static Emitter& Current();

  /// Messages will name further operators as `where`, and their variables' names start with `hint`.
  void SetOrigin(std::string where, const std::string& hint);
  /// Folding may take a few times the memory of the model's own constants.
  void AllowFolding(int64_t elements) { folding_budget_ += 8 * elements; }

  Value Input(const std::string& name, DataType dtype, const Dims& dims);
  /// Returns a value for each of the `outputs` slots.
  Values Emit(const std::string& type, Operands inputs, OpDesc::Attributes attrs,
              const std::vector<std::string_view>& outputs);

  // For control flow, whose variables are written more than once.

  Value NewVariable(DataType dtype, const Dims& dims);
  /// Adds an operator as it is, whatever it reads and writes.
  void Append(const std::string& type, const Operands& inputs, const Operands& outputs,
              OpDesc::Attributes attrs = {});
  /// A block of what `body` emits. Values that are made in it cannot be used outside it.
  Attribute Block(const std::function<void()>& body);
  /// Goes on with a block.
  void InBlock(const Attribute& block, const std::function<void()>& body);

  /// The program that computes these outputs, and its parameters.
  std::pair<ProgramDesc, Batch> Finish(const std::vector<std::pair<std::string, Value>>& outputs);

 private:
  std::string NewName(const std::string& hint);
  std::string NameOf(const Value& value);

  Emitter* outer_;
  ProgramDesc program_;
  Names inputs_;
  Ops constants_;
  Batch parameters_;
  NameSet taken_;
  std::map<std::string, int> name_counts_;
  std::deque<Operation> operations_;
  /// The variable of each constant, by its elements if it is small and else by their address.
  std::map<std::string, std::string> constant_names_;
  /// The results of each operator so far, for each open block.
  std::vector<std::unordered_map<std::string, Values>> emitted_{1};
  int block_ = 0;
  int64_t folding_budget_ = 1 << 24;
  std::string where_;
  std::string hint_ = "value";
};

/// An operator with one result, in the slot Out.
Value Emit(const std::string& type, Operands inputs, OpDesc::Attributes attrs = {});

}  // namespace lodflow::onnx::importing
