#include "framework/paddle2.h"

#include <algorithm>
#include <limits>

#include "framework/registry.h"
#include "proto/program.pb.h"

namespace lodflow {
namespace {

// The blocks of a program that was just read are not yet known to form a tree.
const VarDesc* Declaration(const ProgramDesc& program, int block, const std::string& name) {
  const VarDesc* var = program.blocks[block].FindVar(name);
  const int parent = program.blocks[block].parent;
  return var == nullptr && parent >= 0 && parent < block ? Declaration(program, parent, name) : var;
}

bool IsPaddle2s(const ProgramDesc& program, const OpDesc& op) {
  return PaddleVersionOf(program) >= kPaddle20 && op.IsFluids();
}

}  // namespace

int PaddleVersionOf(const ProgramDesc& program) {
  if (!program.stored) return 0;
  const int64_t version = program.stored->version().version();
  if (version == 0 && program.stored->has_op_version_map()) return kPaddle25;
  return static_cast<int>(std::clamp<int64_t>(version, 0, std::numeric_limits<int>::max()));
}

Names ScalarInputsOf(const ProgramDesc& program, int block, const OpDesc& op) {
  if (!IsPaddle2s(program, op) || PaddleVersionOf(program) < kPaddle25) return {};
  const auto has_no_axes = [&](const std::string& name) {
    const VarDesc* var = Declaration(program, block, name);
    return var != nullptr && var->dims.rank() == 0 &&
           (var->kind == VarDesc::Kind::kTensor || var->kind == VarDesc::Kind::kArray);
  };
  Names slots;
  for (const Slot& slot : op.inputs) {
    if (!slot.arguments.empty() && has_no_axes(slot.arguments[0])) slots.push_back(slot.name);
  }
  return slots;
}

OpDesc::Attributes ImpliedAttributes(const ProgramDesc& program, int block, const OpDesc& op) {
  const OpInfo* info = FindOperator(op.type);
  if (info == nullptr || !IsPaddle2s(program, op)) return {};
  const Names scalars = ScalarInputsOf(program, block, op);
  OpDesc::Attributes implied;
  for (const Schema::AttrSpec& attr : info->schema().attrs) {
    if (attr.name == kPaddleVersion) implied.emplace_back(attr.name, PaddleVersionOf(program));
    if (attr.name == kScalarInputs && !scalars.empty()) implied.emplace_back(attr.name, scalars);
  }
  return implied;
}

}  // namespace lodflow
