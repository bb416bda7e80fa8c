// The workloads of peers.py, as lodflow programs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow::bench {

/// So many batches take turns.
inline constexpr int kBatches = 8;

/// Labels are from 1 to one less than this.
inline constexpr int kClasses = 64;

/// Its values are uniform in mean ± limit.
struct Weight {
  Dims dims;
  double limit;
  double mean = 0;
};

struct Workload {
  ProgramDesc program;
  /// Empty for inference.
  std::string loss;
  Names fetches;
  /// In training these are fed, so that nothing derived from them lasts from call to call.
  std::map<std::string, Weight> weights;
  /// For each input, the lengths of its sequences in each batch.
  std::map<std::string, std::vector<std::vector<int64_t>>> lengths;
};

/// Those that run when none is named.
Names UsualWorkloads(bool gpu);

/// Besides the names of peers.py, this takes CELL-MODE-WIDTH-BATCH[-STRETCH], as in
/// `gru-train-100-16`: both directions of a layer over sentences, each STRETCH times as long.
/// The cells `primitive_lstm` and `primitive_gru` compute the same as `lstm` and `gru`, in a loop.
Workload MakeWorkload(const std::string& name, bool gpu, DataType real);

}  // namespace lodflow::bench
