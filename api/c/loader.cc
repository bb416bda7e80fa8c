// liblodflow_c.so, which has the functions of lodflow.h and no other symbol. It loads the engine,
// liblodflow.so, from its own folder at the first call.
//
// Linking to the engine would put its protobuf and glog among the host's own libraries, where each
// symbol goes to whichever version comes first. Loading it locally keeps them from the host, and
// RTLD_DEEPBIND keeps the host's from the engine.
#include <dlfcn.h>

#include <string>

#include "api/c/error.h"

namespace {

// RTLD_DEEPBIND would also bypass the host's malloc, and the sanitizers refuse it. So it is only
// for a host that needs it.
bool HostHasNamesakes() {
  return dlsym(RTLD_DEFAULT, "_ZN6google8protobuf23ShutdownProtobufLibraryEv") != nullptr ||
         dlsym(RTLD_DEFAULT, "_ZN6google17InitGoogleLoggingEPKc") != nullptr;
}

class Library {
 public:
  Library() {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(HostHasNamesakes), &self);
    const std::string own = self.dli_fname;
    const std::string path = own.substr(0, own.rfind('/') + 1) + "liblodflow.so";
    handle_ = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (handle_ == nullptr)
      handle_ =
          dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (HostHasNamesakes() ? RTLD_DEEPBIND : 0));
    if (handle_ == nullptr) NoteFailure();
  }

  /// Null if all was found.
  lodflow_error* failure() { return error_.message != nullptr ? &error_ : nullptr; }

  void* Find(const char* name) {
    void* function = failure() == nullptr ? dlsym(handle_, name) : nullptr;
    if (function == nullptr && failure() == nullptr) NoteFailure();
    return function;
  }

 private:
  void NoteFailure() {
    message_ = std::string("cannot load lodflow's engine: ") + dlerror();
    error_.message = message_.c_str();
  }

  void* handle_;
  std::string message_;
  lodflow_error error_ = {};
};

#define LODFLOW_FIND(name)         \
  decltype(&lodflow_##name) name = \
      reinterpret_cast<decltype(&lodflow_##name)>(Find("lodflow_" #name))

// All are found at once, since dlsym takes a lock.
struct Engine : Library {
  LODFLOW_FIND(results_create);
  LODFLOW_FIND(results_free);
  LODFLOW_FIND(results_tensors);
  LODFLOW_FIND(results_find);
  LODFLOW_FIND(load_plugin);
  LODFLOW_FIND(model_load);
  LODFLOW_FIND(model_free);
  LODFLOW_FIND(model_inputs);
  LODFLOW_FIND(model_outputs);
  LODFLOW_FIND(model_run);
  LODFLOW_FIND(streams_create);
  LODFLOW_FIND(streams_free);
  LODFLOW_FIND(streams_run);
  LODFLOW_FIND(streams_close);
  LODFLOW_FIND(streams_reset);
  LODFLOW_FIND(streams_count);
  LODFLOW_FIND(streams_save);
  LODFLOW_FIND(streams_restore);
};

Engine& TheEngine() {
  static auto* const engine = new Engine;
  return *engine;
}

// Without an engine there are no objects, so a function that cannot fail has nothing to give.
template <class Result, class... Parameters, class... Arguments>
Result Call(Result (*Engine::*function)(Parameters...), Arguments... arguments) {
  Engine& engine = TheEngine();
  if (engine.failure() == nullptr) return (engine.*function)(arguments...);
  if constexpr (std::is_same_v<Result, lodflow_error*>) return engine.failure();
  return Result();
}

}  // namespace

const char* lodflow_version() { return LODFLOW_VERSION; }

const char* lodflow_error_message(const lodflow_error* error) {
  return error != nullptr ? error->message : "";
}
void lodflow_error_free(lodflow_error* error) {
  if (error != nullptr && error->destroy != nullptr) error->destroy(error);
}

lodflow_error* lodflow_results_create(lodflow_results** results) {
  return Call(&Engine::results_create, results);
}
void lodflow_results_free(lodflow_results* results) { Call(&Engine::results_free, results); }
const lodflow_tensor* lodflow_results_tensors(const lodflow_results* results, size_t* count) {
  return Call(&Engine::results_tensors, results, count);
}
const lodflow_tensor* lodflow_results_find(const lodflow_results* results, const char* name) {
  return Call(&Engine::results_find, results, name);
}

lodflow_error* lodflow_load_plugin(const char* path) { return Call(&Engine::load_plugin, path); }
lodflow_error* lodflow_model_load(const char* path, const lodflow_model_options* options,
                                  lodflow_model** model) {
  return Call(&Engine::model_load, path, options, model);
}
void lodflow_model_free(lodflow_model* model) { Call(&Engine::model_free, model); }
const lodflow_tensor* lodflow_model_inputs(const lodflow_model* model, size_t* count) {
  return Call(&Engine::model_inputs, model, count);
}
const lodflow_tensor* lodflow_model_outputs(const lodflow_model* model, size_t* count) {
  return Call(&Engine::model_outputs, model, count);
}
lodflow_error* lodflow_model_run(const lodflow_model* model, const lodflow_tensor* inputs,
                                 size_t num_inputs, lodflow_results* results) {
  return Call(&Engine::model_run, model, inputs, num_inputs, results);
}

lodflow_error* lodflow_streams_create(const lodflow_model* model,
                                      const lodflow_stream_options* options,
                                      lodflow_streams** streams) {
  return Call(&Engine::streams_create, model, options, streams);
}
void lodflow_streams_free(lodflow_streams* streams) { Call(&Engine::streams_free, streams); }
lodflow_error* lodflow_streams_run(lodflow_streams* streams, const char* const* keys,
                                   size_t num_keys, const lodflow_tensor* inputs, size_t num_inputs,
                                   lodflow_results* results) {
  return Call(&Engine::streams_run, streams, keys, num_keys, inputs, num_inputs, results);
}
lodflow_error* lodflow_streams_close(lodflow_streams* streams, const char* const* keys,
                                     size_t num_keys, const lodflow_tensor* inputs,
                                     size_t num_inputs, lodflow_results* results) {
  return Call(&Engine::streams_close, streams, keys, num_keys, inputs, num_inputs, results);
}
lodflow_error* lodflow_streams_reset(lodflow_streams* streams, const char* key) {
  return Call(&Engine::streams_reset, streams, key);
}
size_t lodflow_streams_count(const lodflow_streams* streams) {
  return Call(&Engine::streams_count, streams);
}
lodflow_error* lodflow_streams_save(const lodflow_streams* streams, const char* key, void* buffer,
                                    size_t capacity, size_t* size) {
  return Call(&Engine::streams_save, streams, key, buffer, capacity, size);
}
lodflow_error* lodflow_streams_restore(lodflow_streams* streams, const char* key,
                                       const void* buffer, size_t size) {
  return Call(&Engine::streams_restore, streams, key, buffer, size);
}
