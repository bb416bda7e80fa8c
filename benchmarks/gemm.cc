// float32 products against OpenBLAS, for rows × 256 times 256 × 1024 and the two products of its
// gradient. The two take turns, so that both meet the same machine, and the figures are medians.
#include <benchmark/benchmark.h>
#include <cblas.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>
#include <vector>

#include "platform/device_context_pool.h"
#include "platform/random.h"

namespace lodflow {
namespace {

enum class Form { kForward, kInputGradient, kWeightGradient };

Buffer Matrix(int64_t count, uint64_t seed) {
  Buffer matrix = HostAllocator().Allocate(count * int64_t{sizeof(float)});
  for (int64_t i = 0; i < count; ++i)
    matrix.data<float>()[i] = static_cast<float>(RandomStream{seed}.Uniform(i) - 0.5);
  return matrix;
}

template <class Work>
double Gflops(double flops, int threads, const Work& work) {
  // Each library's idle threads spin for a while, and would take a core from the other's.
  if (threads > 1) std::this_thread::sleep_for(std::chrono::milliseconds(150));
  const int repeats = static_cast<int>(std::ceil(threads * threads * 1e9 / flops));
  work();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats; ++i) work();
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return flops * repeats / time.count();
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Products(benchmark::State& state, Form form) {
  const int rows = static_cast<int>(state.range(0));
  const int threads = static_cast<int>(state.range(1));
  const bool of_input = form == Form::kInputGradient;
  const bool of_weights = form == Form::kWeightGradient;
  const int m = of_weights ? 256 : rows;
  const int n = of_input ? 256 : 1024;
  const int k = of_weights ? rows : (of_input ? 1024 : 256);
  const int64_t size = int64_t{m} * n;
  const Buffer a = Matrix(int64_t{m} * k, 1);
  const Buffer b = Matrix(int64_t{k} * n, 2);
  const Buffer ours = Matrix(size, 3);
  const Buffer theirs = Matrix(size, 4);

  const DeviceContextPool::Lease cpu = DeviceContextPool::Acquire(Place::Cpu());
  cpu->threads = threads;
  openblas_set_num_threads(threads);
  // As in mul and mul_grad: weights stay packed, and Out@GRAD is packed on every call.
  const auto lodflow = [&] {
    cpu->Multiply({DataType::kFloat32, m, n, k, a.data(), of_weights, b.data(), of_input,
                   ours.data(), of_weights ? nullptr : &b});
  };
  const auto openblas = [&] {
    cblas_sgemm(CblasRowMajor, of_weights ? CblasTrans : CblasNoTrans,
                of_input ? CblasTrans : CblasNoTrans, m, n, k, 1, a.data<float>(),
                of_weights ? m : k, b.data<float>(), of_input ? k : n, 0, theirs.data<float>(), n);
  };
  lodflow();
  openblas();
  if (!std::equal(ours.data<float>(), ours.data<float>() + size, theirs.data<float>(),
                  [](float x, float y) { return std::abs(x - y) < 1e-3; })) {
    return state.SkipWithError("the results differ");
  }

  const double flops = 2.0 * m * n * k;
  std::vector<double> our_rates;
  std::vector<double> their_rates;
  std::vector<double> ratios;
  for ([[maybe_unused]] const auto iteration : state) {
    our_rates.push_back(Gflops(flops, threads, lodflow));
    their_rates.push_back(Gflops(flops, threads, openblas));
    ratios.push_back(our_rates.back() / their_rates.back());
  }
  state.counters["lodflow_gflops"] = Median(our_rates);
  state.counters["openblas_gflops"] = Median(their_rates);
  state.counters["ratio"] = Median(ratios);
  state.SetLabel(openblas_get_corename());
}

void Sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"rows", "threads"})
      ->ArgsProduct({{1, 2, 4, 8, 32, 128, 512, 1536}, {1, 2}})
      ->Iterations(15);
}
BENCHMARK_CAPTURE(Products, forward, Form::kForward)->Apply(Sizes);
BENCHMARK_CAPTURE(Products, input_gradient, Form::kInputGradient)->Apply(Sizes);
BENCHMARK_CAPTURE(Products, weight_gradient, Form::kWeightGradient)->Apply(Sizes);

}  // namespace
}  // namespace lodflow
