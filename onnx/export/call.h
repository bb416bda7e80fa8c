// A translation is a function that emits the nodes for one operator:
//
//   void Square(Emitter& g, Call& op) { op.Set(g("Mul", {op.In(), op.In()})); }
//
// It refuses a case by throwing an Error that names the case, such as "with a negative step". An
// input or attribute that it never asks for, or a wanted output that it never sets, is refused too.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "compiler/analysis/properties.h"
#include "onnx/export/value.h"

namespace lodflow::onnx::exporting {

class Call;
class Translator;

struct Translation {
  std::string_view type;
  void (*translate)(Emitter& g, Call& op);
  /// For a function that serves several operators: the one of ONNX's to use.
  std::string_view counterpart = {};
};
using Translations = std::span<const Translation>;

/// An operator of the program, as its translation sees it.
class Call {
 public:
  /// Looks up the inputs, so it must be made before the outputs replace them.
  Call(Translator& translator, int block, const OpDesc& desc, std::string_view counterpart);

  const OpDesc& desc() const { return desc_; }
  std::string_view counterpart() const { return counterpart_; }
  Translator& translator() const { return translator_; }

  bool Has(std::string_view slot) const { return inputs_.contains(slot); }
  const Value& In(std::string_view slot = "X");
  std::vector<Value> All(std::string_view slot = "X");
  /// An input that must have a LoD.
  const Value& Ragged(std::string_view slot = "X");
  /// Whether Paddle 2 means a scalar with no axes by an input, which here has the shape [1].
  bool MeansScalar(std::string_view slot = "X");
  /// Empty if the input is absent.
  Wire IfAny(std::string_view slot);

  bool Flag(std::string_view name);
  int64_t Int(std::string_view name);
  double Real(std::string_view name);
  std::string Text(std::string_view name);
  Integers Ints(std::string_view name);
  Names Texts(std::string_view name);
  /// An attribute, or the input that overrides it, as a scalar or a vector of int64 in the graph.
  Wire Number(std::string_view name, DataType dtype);
  Wire List(std::string_view name);
  /// For inputs and attributes that change no result, or whose effect Result already shows.
  void Ignore(std::initializer_list<std::string_view> names);

  bool Wants(std::string_view slot) const;
  /// The type and shape of an output that the operator names.
  Value Result(std::string_view slot = "Out") const;
  /// An output with a LoD gets `sequences`, or else those of the first input that has any.
  void Set(std::string_view slot, WireView value, const Sequences& sequences = {});
  void Set(WireView value) { Set("Out", value); }
  void SetAll(std::string_view slot, const Names& values, const Sequences& sequences = {});
  /// For a value that may have lost all its axes, where the output has the shape [1].
  void SetAtLeast1D(std::string_view slot, WireView value);

  /// Throws if the translation has passed over anything.
  void CheckNothingIsLeft() const;

 private:
  const Schema::SlotSpec* OverrideOf(std::string_view name) const;
  Sequences FirstSequences() const;

  Translator& translator_;
  const int block_;
  const OpDesc& desc_;
  const std::string_view counterpart_;
  const std::unique_ptr<Operator> instance_;
  std::map<std::string, std::vector<Value>, std::less<>> inputs_;
  NameSet asked_;
  NameSet set_;
};

}  // namespace lodflow::onnx::exporting
