#include "tools/run_program/streaming.h"

#include <algorithm>
#include <iostream>

#include "framework/io/json.h"
#include "tools/common/command_line.h"

namespace lodflow {
namespace {

std::vector<LoDTensor> InOrder(const Streams& streams, const Batch& results) {
  std::vector<LoDTensor> tensors;
  for (const std::string& name : streams.fetches()) tensors.push_back(results.at(name));
  return tensors;
}

// `as_written` has the key of each open stream in JSON.
void CloseAll(const Streams& streams, const std::map<std::string, std::string>& as_written,
              ResultWriter& output) {
  for (const auto& [key, json] : as_written) {
    const std::vector<LoDTensor> rest = InOrder(
        streams,
        Within(Format("closing '{}'", key), [&, &key = key] { return streams.Close({key}); }));
    const auto has_rows = [](const LoDTensor& x) { return x.NumLevels() > 0 && x.dims()[0] > 0; };
    const bool pools = std::ranges::count(rest, 0, &LoDTensor::NumLevels) > 0;
    if (pools || std::ranges::any_of(rest, has_rows)) output.AddChunk(json, true, rest);
  }
}

}  // namespace

std::map<std::string, std::string> ParseStateFlag(const std::string& flag,
                                                  const ProgramDesc& program) {
  std::map<std::string, std::string> state;
  for (const std::string& pair : SplitList(flag)) {
    size_t colon = pair.find(':');
    LODFLOW_CHECK(colon != std::string::npos, "--state has '{}', which is not OUTPUT:INPUT", pair);
    for (size_t at = colon; at != std::string::npos; at = pair.find(':', at + 1)) {
      if (program.FindVar(pair.substr(0, at)) && program.FindVar(pair.substr(at + 1))) colon = at;
    }
    LODFLOW_CHECK(state.emplace(pair.substr(0, colon), pair.substr(colon + 1)).second,
                  "--state has '{}' twice", pair.substr(0, colon));
  }
  return state;
}

bool ServeStreams(const Streams& streams, const BlockDesc& block, FeedReader& feed,
                  ResultWriter& output, bool keep_going) {
  for (const char* field : {"key", "close"}) {
    LODFLOW_CHECK(std::ranges::count(streams.inputs(), field, &VarDesc::name) +
                          std::ranges::count(streams.fetches(), field) ==
                      0,
                  "--streams needs the field \"{}\" for itself, but the model has such a variable",
                  field);
  }
  const bool dense =
      std::ranges::count(streams.inputs(), 0, &VarDesc::lod_level) == std::ssize(streams.inputs());
  bool all_good = true;
  std::map<std::string, std::string> as_written;
  while (const std::optional<FeedReader::Text> text = feed.Next()) {
    StreamLine line;
    Batch results;
    try {
      WithinMemory(text->where, [&] {
        ParseStreamLine(text->bytes, block, dense, line);
        results =
            line.close ? streams.Close({line.key}, line.chunks) : streams({line.key}, line.chunks);
      });
    } catch (const Error& error) {
      if (!keep_going) {
        CloseAll(streams, as_written, output);
        throw;
      }
      std::cerr << "run_program: " << error.what() << '\n';
      output.AddError(error.what(), line.key_as_json);
      all_good = false;
      continue;
    }
    line.close ? void(as_written.erase(line.key)) : void(as_written[line.key] = line.key_as_json);
    output.AddChunk(line.key_as_json, line.close, InOrder(streams, results));
  }
  CloseAll(streams, as_written, output);
  return all_good;
}

}  // namespace lodflow
