#include "onnx/export/translator.h"

#include "compiler/fluid/canonicalize.h"
#include "compiler/loops/loop_context.h"
#include "framework/analysis/dead_code.h"
#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

// Stands for what a refused operator would have given.
constexpr const char* kNoWire = "?";

// A plug-in's namesake of a built-in operator has none.
const Translation* TranslationOf(const std::string& type) {
  if (!IsBuiltIn(type)) return nullptr;
  for (const Translations family : {Activations(), Arithmetic(), Constants(), Crfs(), DenseLayers(),
                                    FluidLayers(), Reductions(), Scans(), SequenceLayers(),
                                    SequenceMoves(), TensorMoves(), TorchLayers(), Windows()}) {
    for (const Translation& translation : family) {
      if (translation.type == Unqualified(type)) return &translation;
    }
  }
  return nullptr;
}

}  // namespace

Translator::Translator(Emitter& g, const ProgramDesc& program, const Batch& parameters)
    : g_(g), program_(Canonicalize(program, OwnBackward::kRemove)), shapes_(program_) {
  RaiseScans(program);
  for (const std::string& name : program.Fetches()) read_.insert(name);
  ForEachOp(program_, 0, [&](int /*block*/, const OpDesc& op) {
    for (const std::string& name : op.Reads()) read_.insert(name);
  });
  for (const auto& [name, tensor] : parameters) {
    if (tensor.NumLevels() > 0) Refuse(Format("the parameter '{}', which has a LoD", name));
    const Tensor rows = tensor.Reshape(tensor.dims().AtLeast1D());
    shapes_.Assume(0, name, LoDTensor(Tensor(rows.dtype(), rows.dims())));
    Define(0, name, g.Constant(rows, name));
  }
}

void Translator::RaiseScans(const ProgramDesc& written) {
  const Names feeds = written.Feeds(), fetches = written.Fetches();
  Loops loops = {program_, {fetches.begin(), fetches.end()}, {feeds.begin(), feeds.end()}};
  RaiseLoops(loops);
  RemoveDeadOperators(program_, loops.kept);
  loops_ = std::move(loops.reports);
}

void Translator::TranslateBlock(int block) {
  for (const OpDesc& op : program_.blocks[block].ops) Translate(block, op);
}

void Translator::Translate(int block, const OpDesc& op) {
  const Translation* translation = TranslationOf(op.type);
  if (translation == nullptr) {
    if (TranslateDecomposition(block, op)) return;
    shapes_.InferOp(block, op);
    return PassOver(block, op, ObstacleOf(op));
  }
  Call call(*this, block, op, translation->counterpart);
  shapes_.InferOp(block, op);
  if (!op.Writes().empty()) g_.NameAfter(op.Writes()[0]);
  try {
    translation->translate(g_, call);
    call.CheckNothingIsLeft();
  } catch (const Error& error) {
    PassOver(block, op, error.what());
  }
}

bool Translator::TranslateDecomposition(int block, const OpDesc& op) {
  for (const std::string& name : op.Reads()) {
    if (ShapeOf(block, name) == nullptr) return false;
  }
  Decomposition parts = Properties(
                            op, [&](const std::string& name) { return *ShapeOf(block, name); },
                            [&](const std::string& name) { return IsRead(name); })
                            .Decompose();
  for (const VarDesc& temporary : parts.temporaries.vars()) {
    const std::string& name = NewVariable(program_, block, temporary.name).name;
    read_.insert(name);
    for (OpDesc& part : parts.ops) {
      part.RenameInputs(temporary.name, name);
      part.RenameOutputs(temporary.name, name);
    }
  }
  for (const OpDesc& part : parts.ops) Translate(block, part);
  return !parts.ops.empty();
}

void Translator::PassOver(int block, const OpDesc& op, const std::string& reason) {
  const std::string_view type = op.type == "@scan" ? "while" : Unqualified(op.type);
  Refuse(reason.empty() ? std::string(type) : Format("{} ({})", type, reason));
  if (const std::optional<int> body = op.SubBlock()) {
    for (const VarDesc& var : program_.blocks[*body].vars())
      Define(*body, var.name, kNoWire, {kNoWire});
    for (const std::string& name : AccessOfBlock(program_, *body).writes)
      Define(block, name, kNoWire, {kNoWire});
    TranslateBlock(*body);
  }
  for (const std::string& name : op.Writes()) Define(block, name, kNoWire, {kNoWire});
}

std::string Translator::ObstacleOf(const OpDesc& op) const {
  for (const LoopReport& loop : loops_) {
    if (op.type == "while" && loop.origin.block == op.origin.block &&
        loop.origin.index == op.origin.index) {
      return "it is no scan, since " + loop.obstacle;
    }
  }
  return "";
}

const LoDTensor* Translator::ShapeOf(int block, const std::string& name) {
  const Variable& variable = shapes_.Current(block, name);
  return variable.Holds<LoDTensor>() ? &variable.Get<LoDTensor>() : nullptr;
}

Value Translator::Describe(int block, const std::string& name) {
  const LoDTensor* shape = ShapeOf(block, name);
  if (shape == nullptr) return {"", DataType::kInt64, {kUnknown}};
  return {"", shape->dtype(), shape->dims().AtLeast1D()};
}

int Translator::LevelsOf(int block, const std::string& name) {
  const LoDTensor* shape = ShapeOf(block, name);
  return shape != nullptr ? shape->NumLevels() : 0;
}

bool Translator::IsScalar(int block, const std::string& name) {
  return lodflow::IsScalar(shapes_.Current(block, name));
}

void Translator::Define(int block, const std::string& name, WireView wire,
                        const Sequences& sequences) {
  Value value = Describe(block, name);
  value.name = wire;
  if (LevelsOf(block, name) > 1) Refuse("sequences of sequences");
  // A rank table is no tensor, but it has sequences.
  if (LevelsOf(block, name) > 0 || ShapeOf(block, name) == nullptr) value.sequences = sequences;

  const VarDesc* var = FindVar(program_, block, name);
  const auto old = values_.find(name);
  if (var != nullptr && var->persistable && old != values_.end() && old->second.name != wire)
    Refuse(Format("the update of the parameter '{}'", name));
  values_[name] = std::move(value);
}

const Value& Translator::Find(const std::string& name) const {
  const auto found = values_.find(name);
  if (found != values_.end()) return found->second;
  static const Value unknown = {kNoWire, DataType::kInt64, {kUnknown}, {kNoWire}};
  LODFLOW_CHECK(!refused_.empty(), "'{}' is read, but is not set", name);
  return unknown;
}

void Translator::Refuse(std::string what) { refused_.insert(std::move(what)); }

void Translator::CheckNothingIsRefused() const {
  LODFLOW_CHECK(refused_.empty(), "lodflow has no ONNX form for {}", Join(refused_, "; "));
}

}  // namespace lodflow::onnx::exporting
