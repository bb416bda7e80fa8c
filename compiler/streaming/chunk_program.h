// Turns a program over whole sequences into one over the chunks of live streams:
//
//                                   h0 = @first_state(kept)
//   y = gru(x, w)          =>       y = gru(x, w, H0=h0)
//                                   next = @next_state(kept, sequence_pool(y, LAST), x)
//
// Each piece of state becomes a feed and a fetch, with a sequence of rows for each stream. An
// operator that looks ahead gives its rows late, and the rest when the stream ends.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

struct ChunkProgram {
  struct State {
    std::string owner;  ///< The user's variable that it serves.
    std::string role;   ///< What it is. A saved stream is checked against this.
    std::string kept;   ///< The feed. A new stream has no rows in it.
    std::string next;   ///< The fetch.
    bool on_host;
  };

  ProgramDesc program;
  /// The inputs of the original that the fetches need.
  Names inputs;
  /// The positions of those that must be cut alike.
  std::set<std::pair<int, int>> paired_inputs;
  /// A bool, which is fed too: whether the streams end with these chunks.
  std::string ended;
  /// The variables that hold the original's fetches.
  Names fetches;
  std::vector<State> states;
};

/// `program` is verified, and has only what leads to `fetches`. A `window` above 0 limits the keys
/// of all attention. Throws, and names the operator, if a result depends on later rows or on other
/// sequences.
ChunkProgram ToChunks(ProgramDesc program, const Names& fetches, int window);

/// The axis of a dense input along which it has an item for each sequence, or -1 if all share it.
int SequenceAxisOf(const Dims& declared);

}  // namespace lodflow
