// Finds the operators of a transformer's blocks that can work on 16-bit values, and fuse.
//
// The values have no scale. So float16, with its small range, is only for those that are at most
// two dense layers from a layer norm, which bounds them.
#pragma once

#include <map>
#include <set>
#include <variant>

#include "compiler/precision/dense_layers.h"

namespace lodflow {

/// Operators are known by their index in block 0.
struct TransformerPatterns {
  struct Attention {
    const OpDesc* op;
    /// Three layers or one, if a single GEMM can give Q, K and V side by side.
    std::vector<DenseLayer> projections;
    /// The rotary_embedding of the projected Q, if K has the same.
    const OpDesc* rotation = nullptr;
  };
  /// output = gelu(a) × b, where the input is a and then b.
  struct Gate {
    std::string input, output;
  };
  /// The layer norm of x + dropout(branch). There may be no branch, and nothing may need the sum.
  struct Norm {
    const OpDesc* op;
    std::string x;
    Names branch, sum;
    double dropout_prob = 0;
  };

  std::map<size_t, std::variant<DenseLayer, Attention, Gate, Norm>> replacements;
  /// Those that are part of another's replacement.
  std::set<size_t> absorbed;
  /// For each value, the operators that take it in 16 bits, once for each time that they do.
  std::map<std::string, std::multiset<size_t>> half_readers;
};

TransformerPatterns FindTransformerPatterns(const Values& values, DataType type,
                                            bool differentiated);

}  // namespace lodflow
