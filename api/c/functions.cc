// The functions of lodflow.h. Programs reach them through loader.cc.
#include <algorithm>
#include <cstring>

#include "api/c/error.h"
#include "api/c/tensors.h"
#include "api/streams.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/registry.h"
#include "platform/memory/local_allocator.h"

// NOLINTBEGIN(readability-identifier-naming)

struct lodflow_model {
  lodflow::Model model;
  lodflow::Function outputs_of = model.Evaluate();
  lodflow::Names input_names = InputsOf(model.program());
  std::vector<lodflow_tensor> inputs;
  std::vector<lodflow_tensor> outputs;
};

struct lodflow_streams {
  lodflow::Streams streams;
};

struct lodflow_results {
  lodflow::DeviceContextPool::Lease memory = lodflow::DeviceContextPool::AcquireUnused();
  std::vector<std::string_view> keys;
  std::vector<lodflow::LoDTensor> inputs;
  std::vector<lodflow::LoDTensor> outputs;
  lodflow::c::Views views;
};

// NOLINTEND(readability-identifier-naming)

namespace lodflow::c {
namespace {

struct OwnedError : lodflow_error {
  explicit OwnedError(std::string what) : text(std::move(what)) {
    message = text.c_str();
    destroy = [](lodflow_error* error) { delete static_cast<OwnedError*>(error); };
  }
  std::string text;
};

template <class Work>
lodflow_error* Catching(const Work& work) noexcept {
  static lodflow_error out_of_memory = {"out of memory", nullptr};
  try {
    try {
      work();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return &out_of_memory;
    } catch (const std::exception& error) {
      return new OwnedError(error.what());
    }
  } catch (...) {
    return &out_of_memory;
  }
}

template <class T>
T* Given(T* pointer, const char* what) {
  LODFLOW_CHECK(pointer != nullptr, "{} is NULL", what);
  return pointer;
}

template <class T>
std::span<const T> List(const T* items, size_t count, const char* what) {
  return {count > 0 ? Given(items, what) : nullptr, count};
}

// Each field of this version must be there. Those of a later one must have their defaults.
template <class Fields>
Fields OptionsOf(const Fields* given) {
  if (given == nullptr) return {};
  LODFLOW_CHECK(given->size >= sizeof(Fields) && given->size <= 64 * sizeof(Fields),
                "the options' size is {}; set it to the sizeof of their struct", given->size);
  const std::span later(reinterpret_cast<const char*>(given + 1), given->size - sizeof(Fields));
  LODFLOW_CHECK(std::ranges::count(later, 0) == std::ssize(later),
                "the options have a field that this version of lodflow does not know");
  return *given;
}

Batch BatchOf(std::span<const lodflow_tensor> tensors) {
  Batch batch;
  for (const lodflow_tensor& tensor : tensors) {
    const char* name = Given(tensor.name, "an input's name");
    LODFLOW_CHECK(batch.emplace(name, CopyOf(tensor)).second, "input '{}' is given twice", name);
  }
  return batch;
}

void Declare(lodflow_model& loaded) {
  const ProgramDesc& program = loaded.model.program();
  for (const std::string& name : loaded.input_names) {
    const VarDesc& var = *program.blocks[0].FindVar(name);
    const Dims dims = var.lod_level > 0 ? var.dims.AtLeast1D().With(0, kUnknown) : var.dims;
    loaded.inputs.push_back(Declaration(name, var.dtype, dims, var.lod_level));
  }
  ShapeInference inference(program);
  inference.InferBlock(0);
  for (const std::string& name : loaded.outputs_of.fetches()) {
    const auto& value = inference.Overall(0, name).Get<LoDTensor>();
    loaded.outputs.push_back(Declaration(name, value.dtype(), value.dims(), value.NumLevels()));
  }
}

const lodflow_tensor* Listed(std::span<const lodflow_tensor> tensors, size_t* count) {
  if (count != nullptr) *count = tensors.size();
  return tensors.data();
}

// `run` gets the results object, and returns the names of the outputs that it has set.
template <class Run>
lodflow_error* Filling(lodflow_results* results, const Run& run) {
  lodflow_error* error = Catching([&] {
    const Names& names = run(*Given(results, "results"));
    results->views.Show(names, results->outputs);
  });
  if (results == nullptr) return error;
  if (error != nullptr) results->views.Clear();
  results->inputs.clear();
  return error;
}

lodflow_error* CallStreams(lodflow_streams* streams, const char* const* keys, size_t num_keys,
                           const lodflow_tensor* inputs, size_t num_inputs,
                           lodflow_results* results, bool closing) {
  return Filling(results, [&](lodflow_results& own) -> const Names& {
    const Streams& all = Given(streams, "streams")->streams;
    own.keys.clear();
    for (const char* key : List(keys, num_keys, "keys")) own.keys.emplace_back(Given(key, "a key"));
    own.inputs.resize(all.inputs().size());
    for (const lodflow_tensor& input : List(inputs, num_inputs, "inputs")) {
      const LocalHostAllocator memory(&own.memory->allocator());
      const int k = all.FindInput(Given(input.name, "an input's name"));
      if (k < 0) continue;
      LODFLOW_CHECK(!own.inputs[k].has_memory(), "input '{}' is given twice", input.name);
      own.inputs[k] = CopyOf(input);
    }
    closing ? all.Close(own.keys, own.inputs, own.outputs)
            : all.Run(own.keys, own.inputs, own.outputs);
    return all.fetches();
  });
}

}  // namespace
}  // namespace lodflow::c

using namespace lodflow;     // NOLINT(google-build-using-namespace)
using namespace lodflow::c;  // NOLINT(google-build-using-namespace)

lodflow_error* lodflow_results_create(lodflow_results** results) {
  return Catching([&] {
    *Given(results, "results") = nullptr;
    *results = new lodflow_results;
  });
}

void lodflow_results_free(lodflow_results* results) { delete results; }

const lodflow_tensor* lodflow_results_tensors(const lodflow_results* results, size_t* count) {
  return Listed(results != nullptr ? results->views.all() : std::span<const lodflow_tensor>(),
                count);
}

const lodflow_tensor* lodflow_results_find(const lodflow_results* results, const char* name) {
  if (results == nullptr || name == nullptr) return nullptr;
  for (const lodflow_tensor& tensor : results->views.all()) {
    if (std::strcmp(tensor.name, name) == 0) return &tensor;
  }
  return nullptr;
}

lodflow_error* lodflow_load_plugin(const char* path) {
  return Catching([&] { LoadPlugin(Given(path, "path")); });
}

lodflow_error* lodflow_model_load(const char* path, const lodflow_model_options* options,
                                  lodflow_model** model) {
  return Catching([&] {
    *Given(model, "model") = nullptr;
    const lodflow_model_options given = OptionsOf(options);
    Options chosen = {.threads = given.threads};
    if (given.place != nullptr) chosen.place = Place::Parse(given.place);
    if (given.precision != nullptr) chosen.SetPrecision(given.precision);
    const Model opened = Model::Load(Given(path, "path"), chosen);
    LODFLOW_CHECK(!opened.program().Fetches().empty(), "{} has no outputs; export it with some",
                  path);
    auto loaded = std::make_unique<lodflow_model>(lodflow_model{opened});
    Declare(*loaded);
    *model = loaded.release();
  });
}

void lodflow_model_free(lodflow_model* model) { delete model; }

const lodflow_tensor* lodflow_model_inputs(const lodflow_model* model, size_t* count) {
  return Listed(model != nullptr ? model->inputs : std::span<const lodflow_tensor>(), count);
}

const lodflow_tensor* lodflow_model_outputs(const lodflow_model* model, size_t* count) {
  return Listed(model != nullptr ? model->outputs : std::span<const lodflow_tensor>(), count);
}

lodflow_error* lodflow_model_run(const lodflow_model* model, const lodflow_tensor* inputs,
                                 size_t num_inputs, lodflow_results* results) {
  return Filling(results, [&](lodflow_results& own) -> const Names& {
    const Function& function = Given(model, "model")->outputs_of;
    function.Run(BatchOf(List(inputs, num_inputs, "inputs")), own.outputs);
    return function.fetches();
  });
}

lodflow_error* lodflow_streams_create(const lodflow_model* model,
                                      const lodflow_stream_options* options,
                                      lodflow_streams** streams) {
  return Catching([&] {
    *Given(streams, "streams") = nullptr;
    const lodflow_stream_options given = OptionsOf(options);
    StreamOptions chosen = {.initial = BatchOf(List(given.initial, given.num_initial, "initial")),
                            .window = given.window};
    if (given.max_streams != 0) chosen.max_streams = given.max_streams;
    for (const char* name : List(given.outputs, given.num_outputs, "outputs"))
      chosen.fetches.emplace_back(Given(name, "an output's name"));
    for (const auto [output, input] : List(given.states, given.num_states, "states")) {
      LODFLOW_CHECK(
          chosen.state.emplace(Given(output, "a state's output"), Given(input, "a state's input"))
              .second,
          "the states have '{}' twice", output);
    }
    *streams = new lodflow_streams{Streams(Given(model, "model")->model, chosen)};
  });
}

void lodflow_streams_free(lodflow_streams* streams) { delete streams; }

lodflow_error* lodflow_streams_run(lodflow_streams* streams, const char* const* keys,
                                   size_t num_keys, const lodflow_tensor* inputs, size_t num_inputs,
                                   lodflow_results* results) {
  return CallStreams(streams, keys, num_keys, inputs, num_inputs, results, false);
}

lodflow_error* lodflow_streams_close(lodflow_streams* streams, const char* const* keys,
                                     size_t num_keys, const lodflow_tensor* inputs,
                                     size_t num_inputs, lodflow_results* results) {
  return CallStreams(streams, keys, num_keys, inputs, num_inputs, results, true);
}

lodflow_error* lodflow_streams_reset(lodflow_streams* streams, const char* key) {
  return Catching([&] {
    const std::string_view only = Given(key, "key");
    Given(streams, "streams")->streams.Reset({&only, 1});
  });
}

size_t lodflow_streams_count(const lodflow_streams* streams) {
  return streams != nullptr ? streams->streams.size() : 0;
}

lodflow_error* lodflow_streams_save(const lodflow_streams* streams, const char* key, void* buffer,
                                    size_t capacity, size_t* size) {
  return Catching([&] {
    const std::string saved = Given(streams, "streams")->streams.Save(Given(key, "key"));
    *Given(size, "size") = saved.size();
    if (buffer == nullptr) return;
    LODFLOW_CHECK(saved.size() <= capacity, "the state has {} bytes, and the buffer {}",
                  saved.size(), capacity);
    std::memcpy(buffer, saved.data(), saved.size());
  });
}

lodflow_error* lodflow_streams_restore(lodflow_streams* streams, const char* key,
                                       const void* buffer, size_t size) {
  return Catching([&] {
    const std::string_view saved(static_cast<const char*>(Given(buffer, "buffer")), size);
    Given(streams, "streams")->streams.Restore(Given(key, "key"), saved);
  });
}
