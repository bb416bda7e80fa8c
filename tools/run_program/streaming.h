#pragma once

#include "api/streams.h"
#include "tools/run_program/feed_reader.h"
#include "tools/run_program/result_writer.h"

namespace lodflow {

/// "stateN:state,hn:h" as StreamOptions has it. Either name may have a colon too.
std::map<std::string, std::string> ParseStateFlag(const std::string& flag,
                                                  const ProgramDesc& program);

/// Gives each line of the feed to the stream that it names, and writes a line of results. Streams
/// that are still open at the end are closed. Returns whether every line was good.
bool ServeStreams(const Streams& streams, const BlockDesc& block, FeedReader& feed,
                  ResultWriter& output, bool keep_going);

}  // namespace lodflow
