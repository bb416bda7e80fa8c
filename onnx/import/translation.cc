#include "onnx/import/translation.h"

#include "onnx/import/graph_importer.h"
#include "onnx/import/import.h"

namespace lodflow::onnx {
namespace importing {
namespace {

const std::map<std::string_view, Translation>& AllTranslations() {
  static const auto all = [] {
    std::map<std::string_view, Translation> table;
    for (const auto family :
         {AttentionTranslations, ControlFlowTranslations, ElementwiseTranslations,
          FourierTranslations, IndexingTranslations, NormalizationTranslations, ProductTranslations,
          RecurrentTranslations, ReductionTranslations, ShapeTranslations, SourceTranslations,
          WindowTranslations}) {
      for (const Translation& translation : family()) table.emplace(translation.type, translation);
    }
    return table;
  }();
  return all;
}

}  // namespace

const Translation* FindTranslation(std::string_view type) {
  const auto found = AllTranslations().find(type);
  return found != AllTranslations().end() ? &found->second : nullptr;
}

int64_t NodeView::opset() const { return importer_.opset(); }

bool NodeView::IsOnlyUse(size_t input) const {
  return importer_.UsesOf(node_.inputs.at(input)) == 1;
}

void NodeView::FailFor(std::string_view attribute, std::string_view problem) {
  Fail("the attribute {} {}", attribute, problem);
}

int64_t NodeView::Int(std::string_view name, std::optional<int64_t> fallback) const {
  return Get(name, fallback);
}

double NodeView::Float(std::string_view name, std::optional<float> fallback) const {
  return Get(name, fallback);
}

Integers NodeView::Ints(std::string_view name, const std::optional<Integers>& fallback) const {
  return Get(name, fallback);
}

std::string NodeView::Choice(std::string_view name,
                             std::initializer_list<std::string_view> choices) const {
  std::string value = Get<std::string>(name, std::string(*choices.begin()));
  if (std::ranges::count(choices, value) == 0)
    throw Unsupported{Format("the {} '{}'", name, value)};
  return value;
}

DataType NodeView::Type(std::string_view name, std::optional<DataType> fallback) const {
  if (fallback && !Has(name)) return *fallback;
  const std::optional<DataType> type = FromOnnxCode(Int(name));
  if (!type) throw Unsupported{"the type " + OnnxTypeName(Int(name))};
  return *type;
}

Value NodeView::InputOr(size_t input, std::string_view attribute) const {
  if (!Has(attribute)) return (*this)[input];
  LODFLOW_CHECK(!(*this)[input], "it has {} both as an attribute and as an input", attribute);
  const AttributeValue& value = node_.attributes.find(attribute)->second;
  if (const auto* real = std::get_if<float>(&value)) return Constant(DataType::kFloat32, *real);
  if (const auto* whole = std::get_if<int64_t>(&value)) return Constant(Integers{*whole});
  if (const auto* reals = std::get_if<std::vector<float>>(&value))
    return Constant(LoDTensor::FromValues(*reals, {std::ssize(*reals)}));
  return Constant(Ints(attribute));
}

}  // namespace importing

Names ImportedOperators() {
  Names types;
  for (const auto& [type, translation] : importing::AllTranslations()) types.emplace_back(type);
  return types;
}

}  // namespace lodflow::onnx
