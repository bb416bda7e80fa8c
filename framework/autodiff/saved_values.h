#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// Keeps the forward values that are overwritten readable by gradient operators, by assigning each
/// to a variable that is written only once. Such a saved value is a view, so it costs no copy:
/// nothing ever writes over memory that is in use.
class SavedValues {
 public:
  /// The program's names must be unique.
  /// The variables of `used` count as read before the first operator.
  SavedValues(ProgramDesc& program, NameSet used);

  /// Adds saved values to a block. Returns its original operators, with each argument replaced by
  /// the name under which that value lasts.
  Ops Insert(int block);
  /// The name under which the value that a variable starts the run with lasts.
  std::string InitialValue(const std::string& name);
  /// Takes out the saved values that nothing has come to read.
  void RemoveUnread();

 private:
  std::string NewName(const std::string& name);

  ProgramDesc& program_;
  NameSet overwritten_;
  NameSet saved_;
};

}  // namespace lodflow
