#include "compiler/analysis/properties.h"

#include <algorithm>

namespace lodflow {

Properties::Properties(const OpDesc& op, const ShapeOf& shape_of, const Predicate& is_wanted)
    : built_in_(IsBuiltIn(op.type)),
      op_(Instantiate(op)),
      positions_(op_->arguments().size(), -1),
      values_(positions_.size()),
      ctx_(*op_, positions_.data(), values_.data()) {
  for (int i = 0; i < std::ssize(positions_); ++i) {
    const std::string& name = op_->arguments()[i].name;
    const bool is_output = op_->SlotOf(i).is_output;
    if (name.empty() || (is_output && is_wanted && !is_wanted(name))) continue;
    positions_[i] = i;
    if (is_output) continue;
    LoDTensor shape = shape_of(name);
    if (shape.dims().is_scalar() && !op_->SlotOf(i).Is(kMayBeScalar)) shape.Resize({1});
    values_[i].Set(std::move(shape));
  }
}

Independence Properties::Independent() {
  try {
    return op_->Independent(ctx_);
  } catch (const Error&) {
    // A variable that takes several shapes has one abstract value, which may be that of another
    // use.
    return {};
  }
}

Independence Properties::Independent(const Predicate& is_batch) {
  const Independence stated = Independent();
  bool has_batch = false;
  for (int i = 0; i < std::ssize(positions_); ++i) {
    if (positions_[i] < 0 || op_->SlotOf(i).is_output) continue;
    const bool listed = std::ranges::any_of(stated.batch, [i](InputSlot slot) {
      return i >= slot.first && i < slot.first + slot.size;
    });
    if (listed != is_batch(op_->arguments()[i].name)) return {};
    has_batch |= listed;
  }
  return stated.If(has_batch);
}

bool Properties::MayHaveSideEffects() {
  if (const std::optional<bool> stated = op_->HasSideEffects()) return *stated;
  return !built_in_ && Independent().of == Independence::Of::kNothing;
}

Decomposition Properties::Decompose() {
  Decomposer decomposer(*op_, ctx_);
  op_->Decompose(ctx_, decomposer);
  return decomposer.result();
}

std::vector<std::pair<std::string, LoDTensor>> Properties::InferOutputs() {
  op_->InferShape(ctx_);
  std::vector<std::pair<std::string, LoDTensor>> outputs;
  for (const int i : positions_) {
    if (i < 0 || !op_->SlotOf(i).is_output) continue;
    outputs.emplace_back(op_->arguments()[i].name, values_[i].Get<LoDTensor>());
  }
  return outputs;
}

std::optional<std::string> SparseInputOf(const OpDesc& op) {
  const std::unique_ptr<Operator> instance = Instantiate(op);
  const InputSlot slot = instance->SparseInput();
  if (slot.size == 0) return std::nullopt;
  return instance->arguments()[slot.first].name;
}

}  // namespace lodflow
