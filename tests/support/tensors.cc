#include "tests/support/tensors.h"

#include <algorithm>
#include <cmath>

#include "framework/io/json.h"
#include "platform/random.h"

namespace lodflow::test {
namespace {

LoDTensor Parse(std::string_view lists, DataType dtype, int levels, int least_rank) {
  int depth = 0;
  int deepest = 0;
  for (const char c : lists) deepest = std::max(deepest, depth += (c == '[') - (c == ']'));
  Dims dims;
  while (dims.rank() < deepest - levels) dims.push_back(kUnknown);
  while (dims.rank() < least_rank) dims.push_back(dims.rank() == 0 ? kUnknown : 1);
  BlockDesc block;
  block.AddVar({"x", VarDesc::Kind::kTensor, dtype, dims, levels});
  return ParseBatch(Format("{{\"x\": {}}}", lists), block)["x"];
}

}  // namespace

LoDTensor Dense(std::string_view lists, DataType dtype) { return Parse(lists, dtype, 0, 1); }
LoDTensor Column(std::string_view list, DataType dtype) { return Parse(list, dtype, 0, 2); }
LoDTensor Seqs(std::string_view lists, DataType dtype) { return Parse(lists, dtype, 1, 2); }
LoDTensor Nested(std::string_view lists, DataType dtype) { return Parse(lists, dtype, 2, 2); }

LoDTensor FromDoubles(const std::vector<double>& values, DataType dtype, const Dims& dims,
                      const LoD& lod) {
  LoDTensor tensor(lod, Tensor(dtype, dims));
  LODFLOW_CHECK(tensor.numel() == std::ssize(values), "{} values for {}", values.size(), dims);
  VisitType(dtype, [&]<class T>(T) {
    std::ranges::transform(values, tensor.mutable_data<T>(Place::Cpu()), Convert<T, double>);
  });
  return tensor;
}

std::vector<double> ToDoubles(const LoDTensor& tensor) {
  std::vector<double> values;
  VisitType(tensor.dtype(), [&]<class T>(T) {
    for (const T value : tensor.ToVector<T>()) values.push_back(Convert<double>(value));
  });
  return values;
}

LoDTensor As(DataType dtype, const LoDTensor& tensor) {
  return FromDoubles(ToDoubles(tensor), dtype, tensor.dims(), tensor.lod());
}

LoDTensor Noise(const Dims& dims, uint64_t seed, const LoD& lod) {
  const RandomStream random = RandomStream{0}.Fork(seed);
  std::vector<double> values(dims.Product());
  for (size_t i = 0; i < values.size(); ++i) values[i] = 2 * random.Uniform(i) - 1;
  return FromDoubles(values, kFloat64, dims, lod);
}

std::string Difference(const LoDTensor& actual, const LoDTensor& expected, double tolerance) {
  if (actual.dtype() != expected.dtype() || actual.dims() != expected.dims() ||
      actual.lod() != expected.lod()) {
    return Format("got {} with LoD {}, expected {} with LoD {}", Describe(actual), actual.lod(),
                  Describe(expected), expected.lod());
  }
  if (actual.dtype() == kInt64 && actual.ToVector<int64_t>() != expected.ToVector<int64_t>()) {
    return Format("got {}, expected {}", actual, expected);
  }
  const std::vector<double> a = ToDoubles(actual);
  const std::vector<double> b = ToDoubles(expected);
  const double allowed = IsFloat(actual.dtype()) ? tolerance : 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    if (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= allowed * (1 + std::abs(b[i]))) continue;
    if (a.size() > 64) return Format("element {} is {}, expected {}", i, a[i], b[i]);
    return Format("got {}, expected {}", actual, expected);
  }
  return "";
}

}  // namespace lodflow::test
