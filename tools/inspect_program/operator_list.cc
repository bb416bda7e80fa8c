#include "tools/inspect_program/operator_list.h"

#include "framework/registry.h"

namespace lodflow {
namespace {

constexpr std::string_view kIntroduction = R"(# Operators

`make docs` writes this page from the operators' schemas. A slot marked `[]` takes a list of
variables, and one marked `?` may be left out. An attribute is shown with its default, if it has one.
T is a number of rows, N of sequences, and D a width.

A gradient operator has the attributes of its forward operator. It is listed with the slots that it
needs; a Fluid program may give it more.

)";

std::string Marked(const Schema::SlotSpec& slot) {
  return Format("{}{}{}", slot.name, slot.Is(kList) ? "[]" : "", slot.Is(kOptional) ? "?" : "");
}

std::string WithDefault(const Schema::AttrSpec& attr) {
  return attr.fallback ? Format("{} = {}", attr.name, *attr.fallback) : attr.name;
}

std::string Escaped(std::string_view text) {
  std::string escaped;
  bool in_code = false;
  for (const char c : text) {
    in_code ^= c == '`';
    if (c == '|' || (!in_code && (c == '*' || c == '<'))) escaped += '\\';
    escaped += c;
  }
  return escaped;
}

std::string Signature(const OpInfo& info) {
  Names inputs;
  Names outputs;
  for (const Schema::SlotSpec& slot : info.schema().slots) {
    (slot.is_output ? outputs : inputs).push_back(Marked(slot));
  }
  return Format("`{}({}) → {}`", info.type, Join(inputs), Join(outputs));
}

// Gradient operators and pairs are described with the operator that they belong to.
bool HasSection(const std::string& type) {
  const size_t cut = type.rfind('_');
  const bool derived = type.ends_with("_grad") || type.ends_with("_pair");
  return !derived || FindOperator(type.substr(0, cut)) == nullptr;
}

std::string Section(const OpInfo& info) {
  const Schema schema = info.schema();
  std::string text = Format("\n## {}\n\n{}\n\n", info.type, Escaped(info.doc));
  for (const bool outputs : {false, true}) {
    for (const Schema::SlotSpec& slot : schema.slots) {
      if (slot.is_output != outputs) continue;
      text +=
          Format("- {} `{}`: {}\n", outputs ? "Output" : "Input", Marked(slot), Escaped(slot.doc));
    }
  }
  for (const Schema::AttrSpec& attr : schema.attrs) {
    text += Format("- `{}`: {}\n", WithDefault(attr), Escaped(attr.doc));
  }
  if (info.gradient == NoGradient)
    return text + "\nIts results count as constants in a gradient.\n";
  if (info.gradient == NotDifferentiable) return text + "\nIt cannot be differentiated.\n";
  const OpInfo* gradient = FindOperator(info.type + "_grad");
  return text +
         Format("\nGradient: {}.\n", gradient ? Signature(*gradient) : "made of other operators");
}

}  // namespace

std::string OperatorHelp(const std::string& type) {
  const OpInfo& info = OperatorInfo(type);
  const Schema schema = info.schema();
  std::string text = Format("{}: {}\n", type, info.doc);
  for (const Schema::SlotSpec& slot : schema.slots) {
    text += Format("  {:<9} {}: {}\n", slot.is_output ? "output" : "input", Marked(slot), slot.doc);
  }
  for (const Schema::AttrSpec& attr : schema.attrs) {
    text += Format("  attribute {}: {}\n", WithDefault(attr), attr.doc);
  }
  return text;
}

std::string OperatorList() {
  std::string text;
  for (const std::string& type : OperatorTypes()) text += OperatorHelp(type);
  return text;
}

std::string OperatorPage() {
  Names links;
  std::string sections;
  for (const std::string& type : OperatorTypes()) {
    if (!HasSection(type)) continue;
    links.push_back(Format("[{0}](#{0})", type));
    sections += Section(OperatorInfo(type));
  }
  return Format("{}{}\n{}", kIntroduction, Join(links, " ·\n"), sections);
}

}  // namespace lodflow
