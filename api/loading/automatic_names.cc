#include "api/loading/automatic_names.h"

#include <algorithm>
#include <optional>

#include "api/loading/lineage.h"
#include "platform/error.h"

namespace lodflow {
namespace {

// "linear_0.weight" is of the layer "linear_0", and the kind "linear".
struct Layer {
  std::string name;
  std::string kind;
};

std::optional<Layer> AutomaticLayerOf(const std::string& parameter) {
  static const NameSet kOurKinds = {"attention", "crf",  "embedding", "gru",
                                    "linear",    "lstm", "rnn"};
  const size_t dot = parameter.find('.');
  if (dot == std::string::npos) return std::nullopt;
  const std::string name = parameter.substr(0, dot);
  const size_t mark = name.find_last_not_of("0123456789");
  if (mark == std::string::npos || mark + 1 == dot || name[mark] != '_') return std::nullopt;
  const Layer layer = {name, name.substr(0, mark)};
  const std::string role = parameter.substr(dot + 1);
  const bool is_fluids = role.starts_with("w_") || role.starts_with("b_");
  return is_fluids || kOurKinds.contains(layer.kind) ? std::optional(layer) : std::nullopt;
}

// Where the layers of one program stand.
class Side {
 public:
  explicit Side(const ProgramDesc& program) : lineage_(program) {
    for (const VarDesc& var : program.Parameters()) parameters_.insert(var.name);
    for (const std::string& name : program.Fetches()) outputs_[name] = lineage_.Sources({name});
  }

  const NameSet& parameters() const { return parameters_; }
  /// Each output, with all that it is computed from.
  const std::map<std::string, NameSet>& outputs() const { return outputs_; }

  /// For each use of a parameter: the inputs and other layers before it, if `other` has them too.
  std::set<NameSet> Predecessors(const std::string& parameter, const Layer& layer,
                                 const Side& other) const {
    std::set<NameSet> uses;
    for (const OpDesc* op : lineage_.Readers(parameter)) {
      NameSet before = lineage_.Sources(op->Reads());
      std::erase_if(before, [&](const std::string& name) {
        return !IsGiven(name) || !other.IsGiven(name) || name.starts_with(layer.name + ".");
      });
      uses.insert(std::move(before));
    }
    return uses;
  }

  NameSet LayersAmong(const NameSet& variables, const std::string& kind) const {
    NameSet layers;
    for (const std::string& name : parameters_) {
      const std::optional<Layer> layer = AutomaticLayerOf(name);
      if (layer && layer->kind == kind && variables.contains(name)) layers.insert(layer->name);
    }
    return layers;
  }

 private:
  bool IsGiven(const std::string& name) const {
    return lineage_.Needs(name) && lineage_.Writers(name).empty();
  }

  Lineage lineage_;
  NameSet parameters_;
  std::map<std::string, NameSet> outputs_;
};

std::string Listed(const NameSet& names) { return names.empty() ? "none" : Join(names); }

// How the layer's place differs between the two, or nothing.
std::string Difference(const std::string& parameter, const Layer& layer, const Side& ours,
                       const Side& theirs) {
  const std::set<NameSet> here = ours.Predecessors(parameter, layer, theirs);
  const std::set<NameSet> there = theirs.Predecessors(parameter, layer, ours);
  const auto is_shared = [&](const NameSet& use) { return there.contains(use); };
  if (!here.empty() && !there.empty() && std::ranges::none_of(here, is_shared))
    return Format("it follows {} there, and {} here", Listed(*there.begin()),
                  Listed(*here.begin()));

  for (const auto& [output, sources] : ours.outputs()) {
    if (!theirs.outputs().contains(output)) continue;
    const NameSet own = ours.LayersAmong(sources, layer.kind);
    const NameSet stored = theirs.LayersAmong(theirs.outputs().at(output), layer.kind);
    if (own != stored && (own.contains(layer.name) || stored.contains(layer.name)))
      return Format("'{}' comes from {} there, and from {} here", output, Listed(stored),
                    Listed(own));
  }
  return "";
}

}  // namespace

void CheckAutomaticNames(const ProgramDesc& program, const ProgramDesc& stored,
                         const Names& parameters) {
  const Side ours(program);
  const Side theirs(stored);
  NameSet doubtful;
  for (const std::string& parameter : parameters) {
    const std::optional<Layer> layer = AutomaticLayerOf(parameter);
    if (!layer) continue;
    const std::string difference = Difference(parameter, *layer, ours, theirs);
    LODFLOW_CHECK(difference.empty(),
                  "its '{}' is another layer than this program's: {}. Give the layers names, or "
                  "copy the parameters one by one",
                  layer->name, difference);
    if (ours.LayersAmong(ours.parameters(), layer->kind) !=
        theirs.LayersAmong(theirs.parameters(), layer->kind))
      doubtful.insert(layer->name);
  }
  if (doubtful.empty()) return;
  Warn(Format("the two programs have different layers, and {} are matched only by their numbers",
              Join(doubtful)));
}

}  // namespace lodflow
