// What the rules of the streaming pass (chunk_program.h) are written in.
#pragma once

#include <map>
#include <set>

#include "compiler/streaming/block_writer.h"
#include "compiler/streaming/chunk_program.h"
#include "framework/analysis/use_def.h"

namespace lodflow {

/// Says which rows of its sequences a variable holds in each call. Two variables with the same
/// `sources` always hold the same ones.
struct Timeline {
  /// A number for each input, and each operator that delays or resamples, that it waits for.
  std::set<int> sources;
  /// Whether it may hold other rows than the inputs of the same call.
  bool delayed = false;
  /// The strides and crops since the inputs, which decide a sequence's length.
  std::vector<int64_t> resampling;
  /// A variable with its LoD.
  std::string like;
  /// The position of the input that has been resampled so.
  int input = 0;
};

/// What a variable of the original program has become.
struct Streamed {
  enum class Kind : uint8_t {
    kShared,       ///< The same for all streams, as a weight is.
    kRows,         ///< The next rows of each sequence.
    kPerSequence,  ///< An item for each sequence, which is known from its start.
    kRunning,      ///< Such an item, for the rows so far.
  };

  std::string name;
  Kind kind = Kind::kShared;
  Timeline timeline;
  /// For a running value, the operator that has pooled the rows.
  std::string pooled_by;
};

class ChunkRewriter : public BlockWriter {
 public:
  /// `original` is the analysis of a copy of the program.
  ChunkRewriter(ChunkProgram& result, const UseDef& original, const Names& fetches, int window);

  void Rewrite(const OpDesc& op);
  void Finish(const Names& fetches);

  const UseDef& original() const { return original_; }
  int window() const { return window_; }
  bool IsUsed(const std::string& name) const { return used_.contains(name); }
  /// "it needs ...", said of the present operator.
  [[noreturn]] void Refuse(std::string_view why) const;

  // Operands. Each refuses a variable of another kind.

  Streamed Find(const std::string& name) const;
  /// Rows, with their LoD.
  Streamed Rows(const std::string& name);
  /// Several of those, on one timeline.
  std::vector<Streamed> Aligned(const Names& names);
  std::string PerSequence(const std::string& name) const;
  /// The present operator with these inputs replaced. All its others must be shared.
  OpDesc Reading(std::vector<Slot> inputs) const;

  // Results.

  /// Gives `op` variables of its own for the outputs that are used or `needed`, and adds it.
  /// Each stands for the original's as a value of the kind of `like`. Returns the operator.
  OpDesc AddAs(OpDesc op, const Streamed& like, const Names& needed = {});
  void Bind(const std::string& name, Streamed value) { values_[name] = std::move(value); }
  Streamed Running(std::string name) const;
  /// For rows that come at a pace of their own.
  Timeline Delayed(const Timeline& before, std::string like);

  // State.

  /// The feed of a new state, whose rows are like `row`'s.
  std::string NewState(std::string_view role, const Tensor& row, bool on_host = false);
  void Keep(const std::string& state, const std::string& next);
  /// Keeps `last`, which has a row for each stream, for those that have rows in `chunks`.
  void KeepRow(const std::string& state, const std::string& last, const std::string& chunks);
  /// [N, 1] on the host: how many rows each stream has had before these, and with them.
  Names Counts(const Streamed& rows);
  const std::string& ended() const { return result_.ended; }

 private:
  void DeclareInputs();
  void ApplyToRows(const Names& operands);
  void ApplyToSequences(const Names& operands);
  bool KeepsSequencesApart(const OpDesc& op, const Names& operands);
  Properties PropertiesOf(const OpDesc& op);

  ChunkProgram& result_;
  const UseDef& original_;
  const int window_;
  const NameSet used_;
  const OpDesc* op_ = nullptr;
  std::map<std::string, Streamed> values_;
  std::map<std::set<int>, Names> counts_;
  int sources_ = 0;
};

/// Rewrites an operator that works along sequences.
using ChunkRule = void (*)(ChunkRewriter&, const OpDesc&);
/// Null if the operator has none.
ChunkRule FindChunkRule(std::string_view type);

void StreamScan(ChunkRewriter& w, const OpDesc& op);

}  // namespace lodflow
