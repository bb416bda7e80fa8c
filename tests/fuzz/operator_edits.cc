#include <sstream>

#include "framework/registry.h"
#include "tests/fuzz/edits.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

OpDesc& AnyOp(Trial& trial, Dice& dice) { return Pick(Pick(trial.program.blocks, dice).ops, dice); }

std::string AnyName(Trial& trial, Dice& dice) {
  if (dice.OneIn(5)) return Pick(trial.feeds, dice).first;
  const OpDesc& op = AnyOp(trial, dice);
  const Names names = dice.OneIn(3) ? op.Reads() : op.Writes();
  return Pick(names, dice);
}

// The documentation of an attribute lists its choices.
std::string AnyWordOf(const std::string& doc, Dice& dice) {
  const size_t choices = doc.find("One of ");
  std::istringstream text(choices == std::string::npos ? doc : doc.substr(choices + 7));
  const Names words(std::istream_iterator<std::string>(text), {});
  const std::string& word = Pick(words, dice);
  return word.substr(0, word.find_first_of(",."));
}

Attribute Changed(const Attribute& usual, const Schema::AttrSpec& spec, Dice& dice) {
  using enum Attribute::Type;
  const Attribute::Type type = spec.fallback.value_or(usual).type;
  if (type == kBoolean) return !usual.As<bool>();
  if (type == kString) return AnyWordOf(spec.doc, dice);
  if (type == kFloat || type == kFloat64) return AnyReal(dice);
  if (spec.name.ends_with("dtype"))
    return static_cast<DataType>(dice.Between(0, kNumDataTypes - 1));
  if (!usual.IsList()) return AnyInteger(dice);
  if (!usual.strings.empty()) return Names(dice.Between(0, 2), Pick(usual.strings, dice));
  std::vector<int64_t> list = usual.As<std::vector<int64_t>>();
  if (list.empty() || dice.OneIn(4)) list.resize(dice.Among({0, 1, 1, 2, 2, 3, 4, 9}), 1);
  if (dice.OneIn(6)) std::ranges::fill(list, AnyInteger(dice));
  while (!list.empty()) {
    Pick(list, dice) = AnyInteger(dice);
    if (!dice.OneIn(3)) break;
  }
  return list;
}

bool Accepts(const Schema& schema, const OpDesc& op) {
  const auto known = [&](const std::vector<Slot>& slots, bool output) {
    return std::ranges::all_of(slots,
                               [&](const Slot& s) { return schema.FindSlot(s.name, output); });
  };
  const auto given = [&](const Schema::SlotSpec& slot) {
    return slot.Is(kOptional) ||
           !(slot.is_output ? op.Output(slot.name) : op.Input(slot.name)).empty();
  };
  return known(op.inputs, false) && known(op.outputs, true) &&
         std::ranges::all_of(schema.slots, given);
}

const std::map<std::string, Schema>& Schemas() {
  static std::map<std::string, Schema> schemas;
  if (!schemas.empty()) return schemas;
  for (const std::string& type : OperatorTypes()) {
    if (!IsInternal(type)) schemas[type] = OperatorInfo(type).schema();
  }
  return schemas;
}

// Most optional inputs are a few integers that override an attribute, or have a feed's shape.
LoDTensor AnyInput(const Trial& trial, Dice& dice) {
  if (dice.OneIn(4)) return LoDTensor::FromValues(std::vector{float(AnyReal(dice))}, {1});
  if (dice.OneIn(3)) {
    const LoDTensor& like = Pick(trial.feeds, dice).second;
    const Dims& dims = like.dims();
    return dice.OneIn(2)
               ? like
               : Reshaped(like, dice.Among<Dims>({{dims.back()}, {dims[0], 1}}), {}, dice);
  }
  std::vector<int64_t> values(dice.Among({0, 1, 1, 1, 2, 2, 3, 4}));
  for (int64_t& value : values) value = AnyInteger(dice);
  if (dice.OneIn(2)) return LoDTensor::FromValues(values, {std::ssize(values)});
  return LoDTensor::FromValues(std::vector<int32_t>(values.begin(), values.end()),
                               {std::ssize(values)});
}

}  // namespace

void ChangeAnAttribute(Trial& trial, Dice& dice) {
  OpDesc& op = AnyOp(trial, dice);
  const Schema schema = OperatorInfo(op.type).schema();
  do {
    const Schema::AttrSpec& spec = Pick(schema.attrs, dice);
    const Attribute* given = op.FindAttr(spec.name);
    op.SetAttr(spec.name, Changed(given ? *given : spec.fallback.value_or(0), spec, dice));
  } while (dice.OneIn(4));
}

void ChangeAnOperator(Trial& trial, Dice& dice) {
  OpDesc& op = AnyOp(trial, dice);
  Names types;
  for (const auto& [type, schema] : Schemas()) {
    if (type != op.type && Accepts(schema, op)) types.push_back(type);
  }
  op.type = Pick(types, dice);
  for (const Schema::AttrSpec& spec : Schemas().at(op.type).attrs) {
    if (!spec.fallback && !op.FindAttr(spec.name)) op.SetAttr(spec.name, dice.Among({0, 1, 1, 2}));
  }
}

void FillAnOptionalSlot(Trial& trial, Dice& dice) {
  OpDesc& op = AnyOp(trial, dice);
  std::vector<Schema::SlotSpec> slots = OperatorInfo(op.type).schema().slots;
  std::erase_if(slots, [](const auto& slot) { return !slot.Is(kOptional | kList); });
  const Schema::SlotSpec& slot = Pick(slots, dice);
  Names names = slot.is_output ? op.Output(slot.name) : op.Input(slot.name);
  if (!names.empty() && (!slot.Is(kList) || dice.OneIn(3))) {
    names.pop_back();
  } else if (slot.is_output) {
    trial.fetches.push_back(names.emplace_back(trial.NewName()));
  } else {
    do {
      trial.Feed(names.emplace_back(trial.NewName()), AnyInput(trial, dice));
    } while (slot.Is(kList) && dice.OneIn(2));
  }
  slot.is_output ? op.SetOutput(slot.name, names) : op.SetInput(slot.name, names);
}

void Rewire(Trial& trial, Dice& dice) {
  std::vector<OpDesc>& ops = Pick(trial.program.blocks, dice).ops;
  OpDesc& op = Pick(ops, dice);
  const int64_t kind = dice.Between(0, 8);
  if (kind <= 2) {
    // It is dropped, moved or copied, perhaps to another block.
    const OpDesc moved = op;
    if (kind <= 1) ops.erase(ops.begin() + (&op - ops.data()));
    std::vector<OpDesc>& to = dice.OneIn(3) ? Pick(trial.program.blocks, dice).ops : ops;
    if (kind >= 1) to.insert(to.begin() + dice.Between(0, std::ssize(to)), moved);
  } else if (kind == 3) {
    // Two variables become one.
    const std::string from = Pick(Pick(op.outputs, dice).arguments, dice);
    const std::string to =
        dice.OneIn(2) ? Pick(Pick(op.inputs, dice).arguments, dice) : AnyName(trial, dice);
    for (BlockDesc& block : trial.program.blocks) {
      for (OpDesc& each : block.ops) {
        each.RenameInputs(from, to);
        each.RenameOutputs(from, to);
      }
    }
    std::ranges::replace(trial.fetches, from, to);
  } else {
    Names& names = Pick(kind <= 6 ? op.inputs : op.outputs, dice).arguments;
    Pick(names, dice) = dice.OneIn(8) ? std::string(kEmptyName) : AnyName(trial, dice);
  }
}

void ChangeADeclaration(Trial& trial, Dice& dice) {
  const std::string name = dice.OneIn(2) ? Pick(trial.feeds, dice).first : AnyName(trial, dice);
  BlockDesc& block = dice.OneIn(4) ? Pick(trial.program.blocks, dice) : trial.program.blocks[0];
  VarDesc& var = block.FindVar(name) ? *block.FindVar(name) : block.AddVar({name});
  const int64_t kind = dice.Between(0, 5);
  if (kind == 0) var.persistable = !var.persistable;
  if (kind == 1) var.stop_gradient = !var.stop_gradient;
  if (kind == 2 && var.dims.rank() > 0)
    var.dims[static_cast<int>(dice.Between(0, var.dims.rank() - 1))] = kUnknown;
  if (kind == 3 && trial.feeds.contains(name)) var.dims = trial.feeds[name].dims();
  if (kind == 4) {
    // What is declared of a result is ignored, so it may be wrong.
    const LoDTensor& other = Pick(trial.feeds, dice).second;
    var.kind = dice.OneIn(5) ? VarDesc::Kind::kArray : VarDesc::Kind::kTensor;
    var.dtype = other.dtype();
    var.dims = other.dims();
    var.lod_level = other.NumLevels();
  }
  if (kind == 5) {
    // In a program of Fluid's, a feed may have any LoD.
    Pick(trial.program.blocks[0].ops, dice).SetAttr("op_role", 0);
    var.lod_level = dice.Among({0, 1, 2});
  }
}

void ChangeTheGoal(Trial& trial, Dice& dice) {
  using enum Trial::Goal;
  trial.goal = dice.Among({kPredict, kEvaluate, kDifferentiate, kDifferentiate, kMinimize});
  if (dice.OneIn(3)) trial.fetches.push_back(AnyName(trial, dice));
  std::swap(trial.fetches[0], Pick(trial.fetches, dice));
  if (dice.OneIn(3)) trial.fetches.resize(1);
  if (trial.goal != kMinimize) return;
  trial.optimizer = dice.Among({"sgd", "momentum", "adagrad", "adam", "lazy_adam"});
  for (const auto& [name, tensor] : trial.feeds) {
    VarDesc* var = trial.program.blocks[0].FindVar(name);
    if (var != nullptr && IsFloat(tensor.dtype()) && !dice.OneIn(4)) var->persistable = true;
  }
}

}  // namespace lodflow::test
