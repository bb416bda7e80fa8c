// Times workloads by the method of docs/performance.md, and prints the lines that peers.py does.
#include <gflags/gflags.h>

#include <chrono>
#include <cmath>
#include <iostream>

#include "api/model.h"
#include "benchmarks/workloads.h"
#include "platform/device_context_pool.h"
#include "platform/random.h"
#include "tools/common/command_line.h"

DEFINE_string(device, "cpu", "cpu or cuda.");
DEFINE_int32(threads, 0, "For the CPU. 0 means one for each core.");
DEFINE_double(seconds, 1, "How long to time each workload.");
DEFINE_int32(turns, lodflow::bench::kBatches, "How many of the eight batches take turns.");
DEFINE_bool(check, true, "Compare with the plain path first. Turn it off only under a profiler.");
DEFINE_bool(memory, false, "For one workload, print the MB that its runs reserve, and no time.");
DEFINE_bool(first_run, false, "Time only the first call, which plans and compiles.");
DEFINE_string(precision, "float32", "float32, tf32, float16 or bfloat16.");

namespace lodflow::bench {
namespace {

constexpr std::string_view kUsage = R"(Times lodflow on the workloads of benchmarks/peers.py.

  bench_workloads --device=cuda
  bench_workloads tagger-train gru-infer-100-16
)";

using Clock = std::chrono::steady_clock;

// The same numbers in either type.
LoDTensor Noise(const Weight& like, const std::string& name, DataType real, Place place) {
  const RandomStream random = RandomStream{0}.Fork(std::hash<std::string>()(name));
  Tensor host(real, like.dims);
  VisitAmong<float, double, int32_t>(real, [&]<class T>(T) {
    T* values = host.mutable_data<T>(Place::Cpu());
    for (int64_t i = 0; i < host.numel(); ++i) {
      values[i] =
          static_cast<T>(static_cast<float>(like.mean + like.limit * (2 * random.Uniform(i) - 1)));
    }
  });
  LoDTensor result(host);
  if (!place.is_host()) result.CopyFrom(host, place);
  return result;
}

class Runner {
 public:
  Runner(const std::string& name, const Options& options, DataType real, int batches)
      : workload_(MakeWorkload(name, !options.place.is_host(), real)),
        model_(workload_.program, options),
        function_(workload_.loss.empty()
                      ? model_.Predict(workload_.fetches)
                      : model_.Differentiate(workload_.loss, workload_.fetches)) {
    Batch weights;
    for (const auto& [weight, like] : workload_.weights) {
      weights[weight] = Noise(like, weight, real, options.place);
    }
    if (workload_.loss.empty()) model_.SetParameters(std::exchange(weights, {}));
    feeds_.assign(batches, weights);
    for (const auto& [input, lengths] : workload_.lengths) {
      for (int batch = 0; batch < batches; ++batch) {
        const LoD lod = LoD::FromLengths({lengths[batch]});
        const VarDesc& var = *workload_.program.blocks[0].FindVar(input);
        const Dims dims = var.dims.With(0, lod.NumRows());
        const Weight like =
            var.dtype == real ? Weight{dims, 1} : Weight{dims, kClasses / 2.0 - 1, kClasses / 2.0};
        feeds_[batch][input] = {
            lod, Noise(like, Format("{}{}", input, batch), var.dtype, options.place)};
      }
    }
  }

  // Each call gets a new LoD, with a copy of the offsets, so no work that depends on the lengths is
  // reused.
  const std::vector<LoDTensor>& Run(int batch) {
    for (const auto& [input, lengths] : workload_.lengths) {
      LoDTensor& feed = feeds_[batch][input];
      feed.set_lod(feed.lod().Upper(1));
    }
    function_.Run(feeds_[batch], results_);
    return results_;
  }

 private:
  Workload workload_;
  Model model_;
  Function function_;
  std::vector<Batch> feeds_;
  std::vector<LoDTensor> results_;
};

// ‖actual - expected‖ / ‖expected‖
double RelativeError(const LoDTensor& actual, const LoDTensor& expected) {
  LODFLOW_CHECK(actual.dims() == expected.dims() && actual.lod() == expected.lod(),
                "the result's shape or LoD differs from the plain path's");
  double difference = 0;
  double size = 0;
  const std::vector<float> values = actual.ToVector<float>();
  VisitAmong<float, double>(expected.dtype(), [&]<class T>(T) {
    auto value = values.begin();
    for (const double right : expected.ToVector<T>()) {
      difference += std::pow(*value++ - right, 2);
      size += right * right;
    }
  });
  return std::sqrt(difference / size);
}

// On a GPU, float64 also keeps the plain path off the cluster kernels.
void Check(const std::string& name, Runner& runner, Place place) {
  Runner plain(name, {.place = place, .threads = FLAGS_threads, .optimize = false},
               place.is_host() ? DataType::kFloat32 : DataType::kFloat64, 1);
  const double rounded = FLAGS_precision == "bfloat16" ? 2e-2 : 3e-3;
  const double tolerance = FLAGS_precision == "float32" ? 2e-5 : rounded;
  const std::vector<LoDTensor>& expected = plain.Run(0);
  const std::vector<LoDTensor>& actual = runner.Run(0);
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = RelativeError(actual[i], expected[i]);
    LODFLOW_CHECK(error < tolerance, "{}: result {} is {} off the plain path's", name, i, error);
  }
}

double MicrosecondsOf(Runner& runner, int batches) {
  const Clock::time_point start = Clock::now();
  for (int batch = 0; batch < batches; ++batch) runner.Run(batch);
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double MicrosecondsPerBatch(Runner& runner) {
  const auto one_pass = [&] { return MicrosecondsOf(runner, FLAGS_turns) / FLAGS_turns; };
  constexpr double kSlowMicroseconds = 500'000;
  if (one_pass() > kSlowMicroseconds) return one_pass();
  one_pass();
  const auto deadline = Clock::now() + std::chrono::duration<double>(FLAGS_seconds);
  std::vector<double> passes;
  while (passes.size() < 3 || Clock::now() < deadline) passes.push_back(one_pass());
  std::ranges::sort(passes);
  return (passes[(passes.size() - 1) / 2] + passes[passes.size() / 2]) / 2;
}

int Main(const Names& names) {
  LODFLOW_CHECK(FLAGS_turns >= 1 && FLAGS_turns <= kBatches, "--turns must be from 1 to {}",
                kBatches);
  const Options options = {.place = Place::Parse(FLAGS_device),
                           .threads = FLAGS_threads,
                           .results_on_device = true,
                           .precision = ParsePrecision(FLAGS_precision)};
  // A built-in layer first, so that the start-up of CUDA and cuBLAS is not counted.
  if (FLAGS_first_run) Runner("tagger-train", options, DataType::kFloat32, 1).Run(0);
  for (const std::string& name : names.empty() ? UsualWorkloads(!options.place.is_host()) : names) {
    Runner runner(name, options, DataType::kFloat32, FLAGS_turns);
    if (FLAGS_memory) {
      const int64_t before = DeviceContextPool::MemoryOf(options.place).reserved_bytes;
      for (int batch = 0; batch < FLAGS_turns; ++batch) runner.Run(batch);
      std::cout << (DeviceContextPool::MemoryOf(options.place).reserved_bytes - before) / 1e6
                << '\n';
      return 0;
    }
    const double first = MicrosecondsOf(runner, 1);
    if (FLAGS_check) Check(name, runner, options.place);
    std::cout << Format(R"({{"workload": "{}", "device": "{}", "peer": "lodflow", "us": {:.1f}}})",
                        name, options.place.is_host() ? "cpu" : "cuda",
                        FLAGS_first_run ? first : MicrosecondsPerBatch(runner))
              << '\n'
              << std::flush;
  }
  return 0;
}

}  // namespace
}  // namespace lodflow::bench

int main(int argc, char** argv) {
  return lodflow::RunCommand(argc, argv, lodflow::bench::kUsage, __FILE__, lodflow::bench::Main);
}
