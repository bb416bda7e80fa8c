#pragma once

#include <map>
#include <unordered_map>

#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {

// A variable has one rank, but ONNX lets a rank depend on a run: in an If whose branches differ,
// and in a Squeeze with no axes. Where it can, the importer then translates the rest of the model
// once for each answer (tail duplication). Otherwise it assumes an answer, which each run checks.

/// A node, and which of its questions is meant.
using Question = std::pair<const Node*, int>;

struct Decision {
  /// x, after a check that the answer is right for the run.
  Value Guard(const Value& x) const;

  bool holds;
  Value is_right;
};

/// The answers assumed so far. If the model then makes no sense, the import starts again with
/// others.
class Assumptions {
 public:
  bool IsUnlikely(const Question& question);
  /// Moves on to the next set of answers, as a depth-first search does. False if there is none.
  bool Backtrack();

 private:
  std::vector<std::pair<Question, bool>> choices_;
};

/// Translates the nodes of a model's graph, and of the graphs inside it.
class GraphImporter {
 public:
  /// What translations cannot do is added to `lacks`.
  GraphImporter(const ModelFile& model, Assumptions& assumptions, NameSet& lacks);

  int64_t opset() const { return model_.opset; }
  int UsesOf(const std::string& name) const;
  /// Whether `condition` holds, for a rank that depends on it.
  Decision Decide(const Question& question, const Value& condition, bool likely);

  /// The graph's outputs, given its inputs. Throws Unsupported if something that they need is.
  Values Translate(const Graph& graph, const Values& inputs);

 private:
  using Scope = std::unordered_map<std::string, Value>;

  void Survey(const Graph& graph);
  Values TranslateFrom(const Graph& graph, size_t first);
  void Translate(const Node& node);
  Values ResultsOf(const Node& node, const std::string& where);
  /// Null if something unsupported leads to it.
  Value Find(const std::string& name) const;

  const ModelFile& model_;
  Assumptions& assumptions_;
  NameSet& lacks_;
  std::vector<Scope> scopes_;
  std::unordered_map<std::string, int> uses_;
  std::map<Question, bool> answers_;  // In the copy of the rest that is being translated.
  int forks_left_ = 7;
  /// The body of a loop may be translated several times, and that multiplies where loops nest.
  int64_t translations_left_ = 1024;
};

}  // namespace lodflow::onnx::importing
