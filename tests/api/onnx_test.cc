// python/tests compares imported models with ONNX Runtime. This runs them under the sanitizers.
#include "api/model.h"
#include "onnx/import/import.h"
#include "tests/support/environment.h"
#include "tests/support/onnx_feeds.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

std::vector<Path> OnnxSamples() {
  const std::filesystem::directory_iterator files("tests/onnx");
  std::vector<Path> paths(begin(files), end(files));
  std::erase_if(paths, [](const Path& path) { return path.extension() != ".onnx"; });
  return paths;
}

TEST(Onnx, SamplesGiveThePlainPathsResults) {
  ASSERT_FALSE(OnnxSamples().empty());
  for (const Path& path : OnnxSamples()) {
    SCOPED_TRACE(path);
    const Model model = Model::Load(path);
    const Function fast = model.Predict(), plain = Model::Load(path, {.optimize = false}).Predict();
    for (const int64_t size : {3, 2}) {
      const Batch feeds = FeedsFor(model.program(), size);
      Batch results = fast(feeds);
      for (const auto& [name, expected] : plain(feeds))
        EXPECT_TENSOR(results[name], expected, 1e-5) << name;
    }
  }
}

TEST(Onnx, AFileThatIsCutAnywhereIsRefused) {
  const std::string bytes = ReadFile("tests/onnx/control_flow.onnx");
  for (size_t size = 0; size < bytes.size(); size += 7)
    EXPECT_THROW(onnx::ImportBytes(bytes.substr(0, size)), Error);
}

TEST(Onnx, AScalarIsFedWithNoAxesOrWithOne) {
  const Function run = Model::Load("tests/onnx/control_flow.onnx").Predict({"total"});
  const LoDTensor x = Dense("[[1, 2], [3, 4]]", kFloat32);
  for (const Dims& dims : {Dims::Scalar(), Dims{1}}) {
    const LoDTensor total =
        run({{"x", x}, {"n", LoDTensor::FromValues<int64_t>({2}, dims)}})["total"];
    EXPECT_TRUE(total.dims().is_scalar());
    EXPECT_EQ(total.ToVector<float>(), std::vector<float>{40});
  }
}

}  // namespace
}  // namespace lodflow::test
