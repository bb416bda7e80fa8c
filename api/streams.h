//   const Streams streams(Model::Load("tagger"));
//   Batch results = streams({"ann", "bo"}, {{"x", chunks}});  // A sequence for each key.
//   Batch rest = streams.Close({"ann"});                      // What look-ahead still held back.
//
// docs/streams.md says what can be streamed, and in what form.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/model.h"

namespace lodflow {

struct StreamOptions {
  /// None means the program's own, without those that are state.
  Names fetches;
  /// For a model with no sequences, such as ONNX's: the input that each of these outputs is fed to
  /// in the next call.
  std::map<std::string, std::string> state;
  /// The first values of those inputs, in the shapes of a single call. The default is zeros.
  Batch initial;
  /// If above 0, causal attention sees only so many keys, which bounds a stream's memory.
  int window = 0;
  int64_t max_streams = 100'000;
};

/// A model in eval mode, and the states of the live streams that it serves, by key. A call that
/// throws changes no stream. Copies share the streams.
///
/// Any thread may call it. Calls with no key in common run side by side, and others take turns.
class Streams {
 public:
  using Keys = std::span<const std::string_view>;

  /// Throws, and names the operator, if the model needs the future.
  explicit Streams(const Model& model, const StreamOptions& options = {});

  /// What a call takes and gives. State is in neither.
  const std::vector<VarDesc>& inputs() const;
  const Names& fetches() const;
  /// The position of an input. It is -1 for one of the model's that the fetches do not need, and
  /// any other name throws.
  int FindInput(std::string_view name) const;

  /// Gives each stream its next chunk. A new key opens a stream. `inputs` follows inputs(), with a
  /// default-constructed tensor for one that is left out. With one thread on the CPU, a warm call
  /// calls no system allocator, and takes no lock but this object's own.
  void Run(Keys keys, std::span<const LoDTensor> inputs, std::vector<LoDTensor>& results) const;
  /// The same for the last chunks, which may be left out. It ends the streams.
  void Close(Keys keys, std::span<const LoDTensor> inputs, std::vector<LoDTensor>& results) const;

  Batch operator()(const Names& keys, const Batch& feeds) const;
  Batch Close(const Names& keys, const Batch& feeds = {}) const;

  /// Takes open streams back to their start, and drops the rows that they held back.
  void Reset(Keys keys) const;
  /// A stream's state, which Restore takes in any process that streams the same model.
  std::string Save(std::string_view key) const;
  /// Opens the stream, or replaces its state.
  void Restore(std::string_view key, std::string_view saved) const;

  /// Those of the open streams, sorted.
  Names keys() const;
  int64_t size() const;
  bool contains(std::string_view key) const;

  /// For people: what a stream keeps, and how the calls so far were batched.
  std::string Explain() const;

 private:
  struct Shared;

  void Call(Keys keys, std::span<const LoDTensor> inputs, std::vector<LoDTensor>& results,
            bool closing) const;
  Batch Call(const Names& keys, const Batch& feeds, bool closing) const;

  std::shared_ptr<Shared> shared_;
};

}  // namespace lodflow
