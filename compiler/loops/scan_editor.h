#pragma once

#include <functional>

#include "compiler/loops/loop_context.h"
#include "compiler/loops/scan.h"

namespace lodflow {

/// A scan that a pass is changing. `before`, the scan and `after` then take its place. If nothing
/// is left for the scan to give, it goes.
class ScanEditor : public LoopContext {
 public:
  ScanEditor(Loops& loops, int block, size_t index);

  LoopReport& report() const { return loops.ReportOf(scan.origin); }

  /// Adds a built-in operator with one result to `ops`, and returns a new outer variable for it.
  std::string Emit(Ops& ops, const std::string& type, std::vector<Slot> inputs,
                   OpDesc::Attributes attrs = {}, const std::string& slot = "Out") const;
  /// Cuts an outer tensor, before the scan.
  Names Split(const std::string& tensor, int axis, const std::vector<int64_t>& sizes);
  /// A static input, repeated for each row of its sequence.
  std::string AtEveryStep(const std::string& tensor);
  /// `to` is a view of `from` with the LoD of `like`.
  OpDesc AsSteps(const std::string& from, const std::string& like, const std::string& to) const;
  /// An outer tensor itself if it is known to have the LoD of `like`, and else such a view of it.
  std::string WithLoDOf(const std::string& tensor, const std::string& like);

  /// Whether a value of the step has one row for each running sequence.
  bool IsFlat(const std::string& name) const;
  /// Whether an operator only sets variables of the step that no other sets, and always alike.
  bool IsPure(const OpDesc& op) const;

  /// Returns how many operators took the scan's place.
  size_t Commit();

  Scan scan;
  Ops before;
  Ops after;
  /// Set by a pass that puts something else in its place.
  bool replaced = false;

 private:
  // What the step makes from no port. Its rows, even if unknown, are not the sequences'.
  NameSet detached_;
};

/// Inner scans come first.
void EditScans(Loops& loops, const std::function<void(ScanEditor&)>& edit, int block = 0);

/// `hoist` and `sink` for one scan. An operator that gives one of `fusible` stays if it can.
void HoistAllBut(ScanEditor& editor, const NameSet& fusible);
void SinkAllBut(ScanEditor& editor, const NameSet& fusible);

}  // namespace lodflow
