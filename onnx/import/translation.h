// A translation gives a node's outputs in terms of its inputs:
//
//   {"Softsign", 1, "", [](N n) { return n[0] / (Abs(n[0]) + 1); }}
//
// Each family of operators has a table of them, in a file of its own.
#pragma once

#include <functional>
#include <optional>

#include "onnx/import/array.h"

namespace lodflow::onnx::importing {

class GraphImporter;

/// Something that is valid ONNX, but that lodflow cannot do. The message is a noun phrase.
struct Unsupported {
  std::string what;
};

/// A node, with the values of its inputs.
class NodeView {
 public:
  NodeView(const Node& node, Values inputs, GraphImporter& importer)
      : node_(node), inputs_(std::move(inputs)), importer_(importer) {}

  const Node& node() const { return node_; }
  GraphImporter& importer() const { return importer_; }
  int64_t opset() const;

  const Values& inputs() const { return inputs_; }
  /// Null if that input is absent.
  Value operator[](size_t input) const { return input < inputs_.size() ? inputs_[input] : Value(); }
  /// Whether no other node reads that input.
  bool IsOnlyUse(size_t input) const;
  int outputs() const { return static_cast<int>(node_.outputs.size()); }
  bool Wants(int output) const { return output < outputs() && !node_.outputs[output].empty(); }

  bool Has(std::string_view attribute) const { return node_.attributes.contains(attribute); }
  /// T is one of AttributeValue's alternatives. With no `fallback`, the attribute is required.
  template <class T>
  T Get(std::string_view name, const std::optional<T>& fallback) const {
    return fallback && !Has(name) ? *fallback : Get<T>(name);
  }
  template <class T>
  T Get(std::string_view name) const {
    const auto found = node_.attributes.find(name);
    if (found == node_.attributes.end()) FailFor(name, "is missing");
    if (!std::holds_alternative<T>(found->second)) FailFor(name, "is of the wrong kind");
    return std::get<T>(found->second);
  }
  int64_t Int(std::string_view name, std::optional<int64_t> fallback = {}) const;
  bool Flag(std::string_view name, bool fallback = false) const { return Int(name, fallback) != 0; }
  double Float(std::string_view name, std::optional<float> fallback = {}) const;
  Integers Ints(std::string_view name, const std::optional<Integers>& fallback = {}) const;
  /// One of `choices`, of which the first is the default.
  std::string Choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  /// An attribute that names an element type.
  DataType Type(std::string_view name, std::optional<DataType> fallback = {}) const;
  /// What later opsets have as an input and earlier ones as an attribute. Null if it is neither.
  Value InputOr(size_t input, std::string_view attribute) const;

 private:
  [[noreturn]] static void FailFor(std::string_view attribute, std::string_view problem);

  const Node& node_;
  Values inputs_;
  GraphImporter& importer_;
};
using N = const NodeView&;

struct Translation {
  static constexpr int kAny = INT32_MAX;

  /// `attributes` names all that it honours, with spaces between them. `translate` returns a Value,
  /// or Values.
  template <class Translate>
  Translation(std::string_view type, int inputs, std::string_view attributes,
              const Translate& translate)
      : type(type),
        inputs(inputs),
        attributes(attributes),
        translate([translate](N n) { return Values{translate(n)}; }) {}

  std::string_view type;
  int inputs;  ///< At most.
  std::string_view attributes;
  std::function<Values(N)> translate;
};
using Translations = std::vector<Translation>;

Translations AttentionTranslations();
Translations ControlFlowTranslations();
Translations ElementwiseTranslations();
Translations FourierTranslations();
Translations IndexingTranslations();
Translations NormalizationTranslations();
Translations ProductTranslations();
Translations RecurrentTranslations();
Translations ReductionTranslations();
Translations ShapeTranslations();
Translations SourceTranslations();
Translations WindowTranslations();

/// Null if there is none.
const Translation* FindTranslation(std::string_view type);

}  // namespace lodflow::onnx::importing
