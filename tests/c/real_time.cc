// A warm stream call allocates nothing, and takes no lock that another thread takes. This program
// has its own malloc and pthread_mutex_lock, and looks at what one thread does while another uses
// the same model in every way.
#include <dlfcn.h>
#include <lodflow.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

namespace {

struct Record {
  void NoteLock(const void* lock) {
    if (std::ranges::count(locks, lock) == 0) locks.at(count++) = lock;
  }

  int64_t allocations = 0;
  std::array<const void*, 4096> locks = {};
  size_t count = 0;
};
thread_local Record* record = nullptr;

void* Counted(void* memory) {
  if (record != nullptr) ++record->allocations;
  return memory;
}

template <class Lock>
int Noted(int (*&next)(Lock*), const char* name, Lock* lock) {
  if (next == nullptr) next = reinterpret_cast<int (*)(Lock*)>(dlsym(RTLD_NEXT, name));
  if (record != nullptr) record->NoteLock(lock);
  return next(lock);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-*)
extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

void* malloc(size_t size) { return Counted(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) { return Counted(__libc_calloc(count, size)); }
void* realloc(void* old, size_t size) { return Counted(__libc_realloc(old, size)); }
void* aligned_alloc(size_t alignment, size_t size) {
  return Counted(__libc_memalign(alignment, size));
}
int posix_memalign(void** memory, size_t alignment, size_t size) {
  return (*memory = aligned_alloc(alignment, size)) != nullptr ? 0 : ENOMEM;
}

#define NOTED(name, Lock)                \
  int name(Lock* lock) {                 \
    static int (*next)(Lock*) = nullptr; \
    return Noted(next, #name, lock);     \
  }
NOTED(pthread_mutex_lock, pthread_mutex_t)
NOTED(pthread_rwlock_rdlock, pthread_rwlock_t)
NOTED(pthread_rwlock_wrlock, pthread_rwlock_t)
}
// NOLINTEND(bugprone-reserved-identifier, readability-*)

namespace {

void Check(lodflow_error* error) {
  if (error == nullptr) return;
  std::fprintf(stderr, "%s\n", lodflow_error_message(error));
  std::exit(1);
}

struct Case {
  std::string path;
  const char* input;
  std::vector<int64_t> row;
  std::vector<lodflow_state> states;
  bool has_rate = false;
};

// Streams that come and go, in calls of one to eight, with chunks of up to two rows.
class Server {
 public:
  Server(const Case& c, lodflow_model* model) : case_(c) {
    const lodflow_stream_options options = {sizeof options, c.states.data(), c.states.size()};
    Check(lodflow_streams_create(model, &options, &streams_));
    Check(lodflow_results_create(&results_));
  }
  Server(const Server&) = delete;
  ~Server() {
    lodflow_results_free(results_);
    lodflow_streams_free(streams_);
  }

  void Serve(int calls) {
    for (const int end = call_ + calls; call_ < end; ++call_) {
      const int count = 1 + call_ % 8;
      std::array<std::array<char, 64>, 8> texts;
      std::array<const char*, 8> keys;
      std::array<int64_t, 9> offsets = {};
      for (int i = 0; i < count; ++i) {
        std::snprintf(texts[i].data(), 64, "a key too long to lie in a string, %d", call_ / 8 + i);
        keys[i] = texts[i].data();
        offsets[i + 1] = offsets[i] + (call_ + i) % 3;
      }
      const int64_t rate = 16000;
      std::array<lodflow_tensor, 2> inputs = {{{case_.input,
                                                values_.data(),
                                                LODFLOW_FLOAT32,
                                                static_cast<int32_t>(1 + case_.row.size()),
                                                {offsets[count]},
                                                offsets.data(),
                                                count},
                                               {"sr", &rate, LODFLOW_INT64}}};
      std::ranges::copy(case_.row, inputs[0].shape + 1);
      Check(lodflow_streams_run(streams_, keys.data(), count, inputs.data(), case_.has_rate ? 2 : 1,
                                results_));
      if (count == 4) Check(lodflow_streams_reset(streams_, keys[3]));
      if (count == 8) Check(lodflow_streams_close(streams_, keys.data(), 1, nullptr, 0, results_));
    }
  }

 private:
  const Case& case_;
  lodflow_streams* streams_ = nullptr;
  lodflow_results* results_ = nullptr;
  std::vector<float> values_ = std::vector<float>(16 * 576, 0.25F);
  int call_ = 0;
};

bool IsRealTime(const Case& c) {
  const lodflow_model_options options = {.size = sizeof options, .threads = 1};
  lodflow_model* model = nullptr;
  Check(lodflow_model_load(c.path.c_str(), &options, &model));
  Server server(c, model);
  server.Serve(48);
  Record own, other;
  std::thread neighbour([&] {
    record = &other;
    lodflow_model* second = nullptr;
    Check(lodflow_model_load(c.path.c_str(), &options, &second));
    for (int turn = 0; turn < 3; ++turn) Server(c, model).Serve(16);
    lodflow_model_free(second);
    record = nullptr;
  });
  record = &own;
  server.Serve(480);
  record = nullptr;
  neighbour.join();
  lodflow_model_free(model);

  const auto shared =
      std::count_if(own.locks.begin(), own.locks.begin() + own.count,
                    [&](const void* lock) { return std::ranges::count(other.locks, lock) > 0; });
  std::printf("%s: %ld allocations and %zu locks, of which the other thread took %ld\n",
              c.path.c_str(), own.allocations, own.count, shared);
  return own.allocations == 0 && shared == 0 && other.allocations > 0 && other.count > 0;
}

}  // namespace

int main() {
  std::vector<Case> cases = {{"examples/sensors/model.pbtxt", "reading", {1}},
                             {"tests/compatibility/streamed", "x", {4}}};
  if (const char* shared = std::getenv("LODFLOW_SHARED")) {
    const auto file = [&](const char* name) {
      return std::string(shared) + "/onnx/" + name + "/model.onnx";
    };
    cases.push_back({file("silero-vad"), "input", {576}, {{"stateN", "state"}}, true});
    cases.push_back({file("dtln-1"), "input_2", {257}, {{"tf_op_layer_stack_2", "input_3"}}});
  } else {
    std::puts("LODFLOW_SHARED does not name the sample models, so ONNX is skipped");
  }
  return std::ranges::count_if(cases, IsRealTime) == std::ssize(cases) ? 0 : 1;
}
