#include "onnx/import/graph_importer.h"

#include "onnx/import/branch.h"

namespace lodflow::onnx::importing {
namespace {

// What a node needs that no translation has, whatever its inputs are.
Names LacksOf(const Node& node) {
  const Translation* translation = FindTranslation(node.type);
  if (translation == nullptr) return {"the operator " + node.type};
  Names lacks;
  const std::string honoured = Format(" {} ", translation->attributes);
  for (const auto& [name, value] : node.attributes) {
    if (name.find(' ') != name.npos || honoured.find(" " + name + " ") == honoured.npos)
      lacks.push_back(Format("the attribute {} of {}", name, node.type));
  }
  return lacks;
}

// Ends the translation of a node, which is then translated once for each answer.
struct Fork {
  Question question;
  Value condition;
};

std::string WhereIs(const Node& node) {
  if (!node.name.empty()) return Format("node '{}' ({})", node.name, node.type);
  return Format("the {} that computes '{}'", node.type,
                node.outputs.empty() ? "" : node.outputs[0]);
}

}  // namespace

Value Decision::Guard(const Value& x) const {
  return Checked(
      x, is_right,
      "the rank of its result depends on the run, and lodflow can run only the other one");
}

bool Assumptions::IsUnlikely(const Question& question) {
  const auto found = std::ranges::find(choices_, question, &std::pair<Question, bool>::first);
  return found != choices_.end() ? found->second : choices_.emplace_back(question, false).second;
}

bool Assumptions::Backtrack() {
  while (!choices_.empty() && choices_.back().second) choices_.pop_back();
  if (choices_.empty()) return false;
  return choices_.back().second = true;
}

GraphImporter::GraphImporter(const ModelFile& model, Assumptions& assumptions, NameSet& lacks)
    : model_(model), assumptions_(assumptions), lacks_(lacks) {
  Survey(model.graph);
}

void GraphImporter::Survey(const Graph& graph) {
  for (const auto& [name, tensor] : graph.initializers)
    Emitter::Current().AllowFolding(tensor.numel());
  for (const ValueInfo& output : graph.outputs) ++uses_[output.name];
  for (const Node& node : graph.nodes) {
    translations_left_ += 32;
    for (const std::string& name : node.inputs) ++uses_[name];
    for (std::string& lack : LacksOf(node)) lacks_.insert(std::move(lack));
    for (const Graph* inner : SubgraphsOf(node)) Survey(*inner);
    for (const auto& [name, value] : node.attributes) {
      if (const auto* tensor = std::get_if<Tensor>(&value))
        Emitter::Current().AllowFolding(tensor->numel());
    }
  }
}

int GraphImporter::UsesOf(const std::string& name) const {
  const auto found = uses_.find(name);
  return found != uses_.end() ? found->second : 0;
}

Decision GraphImporter::Decide(const Question& question, const Value& condition, bool likely) {
  const Value always = Constant(DataType::kBool, 1);
  if (condition.is_constant()) return {!condition.IsAll(0), always};
  if (answers_.contains(question)) return {answers_[question], always};
  if (scopes_.size() == 1 && forks_left_-- > 0) throw Fork{question, condition};
  const bool holds = likely != assumptions_.IsUnlikely(question);
  return {holds, holds ? condition : Not(condition)};
}

Value GraphImporter::Find(const std::string& name) const {
  const auto scope = std::find_if(scopes_.rbegin(), scopes_.rend(),
                                  [&](const auto& values) { return values.contains(name); });
  LODFLOW_CHECK(scope != scopes_.rend(), "'{}' is no input or initializer, and no node computes it",
                name);
  return scope->at(name);
}

Values GraphImporter::Translate(const Graph& graph, const Values& inputs) {
  LODFLOW_CHECK(inputs.size() == graph.inputs.size(), "its graph has {} inputs, but must have {}",
                graph.inputs.size(), inputs.size());
  struct Leave {
    ~Leave() { scopes.pop_back(); }
    std::vector<Scope>& scopes;
  };
  Scope& scope = scopes_.emplace_back();
  const Leave leave = {scopes_};
  for (const auto& [name, tensor] : graph.initializers)
    scope[name] = tensor.has_memory() ? Value({name, tensor}) : Value();
  for (size_t i = 0; i < inputs.size(); ++i) scope[graph.inputs[i].name] = inputs[i];
  return TranslateFrom(graph, 0);
}

Values GraphImporter::TranslateFrom(const Graph& graph, size_t first) {
  for (size_t i = first; i < graph.nodes.size(); ++i) {
    try {
      Translate(graph.nodes[i]);
    } catch (const Fork& fork) {
      const auto state = std::pair(scopes_[0], answers_);
      const auto rest_if = [&](bool holds) {
        std::tie(scopes_[0], answers_) = state;
        answers_[fork.question] = holds;
        return TranslateFrom(graph, i);
      };
      const Branch yes(fork.condition, [&] { return rest_if(true); });
      const Branch no(Not(fork.condition), [&] { return rest_if(false); });
      return Branch::Either(yes, no);
    }
  }
  Values outputs;
  for (const ValueInfo& output : graph.outputs) {
    if (!outputs.emplace_back(Find(output.name))) throw Unsupported();
  }
  return outputs;
}

// An unsupported node leaves its results null. The rest goes on, to find all that the model lacks.
void GraphImporter::Translate(const Node& node) {
  const std::string where = WhereIs(node);
  Values results(node.outputs.size());
  try {
    results = Within(where, [&] { return ResultsOf(node, where); });
  } catch (const Unsupported& unsupported) {
    if (!unsupported.what.empty()) lacks_.insert(Format("{} in {}", unsupported.what, node.type));
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const std::string& name = node.outputs[i];
    if (name.empty()) continue;
    if (i >= results.size() && UsesOf(name) > 0)
      lacks_.insert(Format("output {} of {}", i, node.type));
    LODFLOW_CHECK(scopes_.back().emplace(name, i < results.size() ? results[i] : Value()).second,
                  "{}: '{}' is also an input or an initializer", where, name);
  }
}

Values GraphImporter::ResultsOf(const Node& node, const std::string& where) {
  LODFLOW_CHECK(--translations_left_ > 0, "loops and branches nest too deeply to be translated");
  if (!LacksOf(node).empty()) throw Unsupported();
  const Translation& translation = *FindTranslation(node.type);
  Values inputs;
  for (const std::string& name : node.inputs) {
    inputs.push_back(name.empty() ? Value() : Find(name));
    if (!name.empty() && !inputs.back()) throw Unsupported();
  }
  LODFLOW_CHECK(std::ssize(inputs) <= translation.inputs, "it has {} inputs, but takes at most {}",
                inputs.size(), translation.inputs);
  Emitter::Current().SetOrigin(where, node.outputs.empty() ? node.type : node.outputs[0]);
  return translation.translate(NodeView(node, std::move(inputs), *this));
}

}  // namespace lodflow::onnx::importing
