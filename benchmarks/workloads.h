// The workloads of peers.py, as lodflow programs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow::bench {

/// So many batches take turns.
inline constexpr int kBatches = 8;

struct Workload {
  ProgramDesc program;
  /// Empty for inference.
  std::string loss;
  Names fetches;
  /// In training these are fed, so that nothing derived from them lasts from call to call.
  std::map<std::string, Dims> weights;
  int64_t width = 0;
  /// For each input, the lengths of its sequences in each batch.
  std::map<std::string, std::vector<std::vector<int64_t>>> lengths;
};

/// Those that run when none is named.
Names UsualWorkloads(bool gpu);

/// Besides the names of peers.py, this takes CELL-MODE-WIDTH-BATCH[-STRETCH], as in
/// `gru-train-100-16`: both directions of a layer over sentences, each STRETCH times as long.
Workload MakeWorkload(const std::string& name, bool gpu, DataType real);

}  // namespace lodflow::bench
