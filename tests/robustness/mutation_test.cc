// Programs, feeds and files that work, made wrong in one way at a time. Each must give a result or
// an Error: any other exception, a crash or a hang fails the test.
#include <fstream>
#include <iostream>
#include <limits>
#include <random>

#include "framework/analysis/blocks.h"
#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "framework/registry.h"
#include "platform/memory/memory_refusal.h"
#include "tests/cases/case.h"
#include "tests/support/allocations.h"
#include "tests/support/gradients.h"
#include "tests/support/process.h"
#include "tests/support/sanitizers.h"

namespace lodflow::test {
namespace {

constexpr int64_t kMost32 = std::numeric_limits<int32_t>::max();
constexpr int64_t kMost64 = std::numeric_limits<int64_t>::max();
constexpr std::array<int64_t, 9> kIntegers = {0,       -1,           -2,      3,           100,
                                              kMost32, -kMost32 - 1, kMost64, -kMost64 - 1};

std::vector<Attribute> Extremes(const Attribute& usual) {
  if (!usual.strings.empty()) return {};
  if (usual.type == Attribute::Type::kBoolean) return {!usual.As<bool>()};
  if (!usual.IsList() && !usual.reals.empty()) return {0.0, -1.0, 1e30, std::nan("")};
  if (!usual.IsList()) return std::vector<Attribute>(kIntegers.begin(), kIntegers.end());
  std::vector<Attribute> extremes = {std::vector<int64_t>(), std::vector<int64_t>(10, 1)};
  for (const int64_t extreme : kIntegers) {
    std::vector<int64_t> list = usual.integers;
    list.resize(std::max<size_t>(list.size(), 1));
    list.back() = extreme;
    extremes.emplace_back(list);
    extremes.emplace_back(std::vector(list.size(), extreme));
  }
  return extremes;
}

std::vector<LoDTensor> Extremes(const LoDTensor& usual) {
  const Dims& dims = usual.dims();
  std::vector<LoDTensor> extremes;
  const auto add = [&](const Dims& other, const LoD& lod) {
    std::vector<double> values = ToDoubles(usual);
    values.resize(other.Product());
    extremes.push_back(FromDoubles(values, usual.dtype(), other, lod));
  };
  for (int axis = 0; axis < dims.rank(); ++axis) {
    for (const int64_t size : {int64_t{0}, dims[axis] + 1}) {
      const int64_t rows = dims.With(axis, size)[0];
      add(dims.With(axis, size), axis > 0 || usual.lod().empty() ? usual.lod() : LoD{{0, rows}});
    }
  }
  add({usual.numel()}, {});
  add(dims, {});
  add(dims, {{0, 0, dims[0]}});
  add(dims, {{0, 0, 2}, {0, dims[0], dims[0]}});
  Dims deeper = dims;
  deeper.push_back(2);
  add(deeper, usual.lod());
  if (usual.dtype() == kFloat64) {
    extremes.push_back(
        FromDoubles(std::vector(usual.numel(), std::nan("")), kFloat64, dims, usual.lod()));
  }
  for (const int64_t extreme : kIntegers) {
    if (usual.dtype() != kInt64) break;
    extremes.push_back(
        LoDTensor::FromValues(std::vector(usual.numel(), extreme), dims, usual.lod()));
  }
  return extremes;
}

class Mutation : public testing::Test {
 protected:
  static bool InOwnProcess() {
    return InProcessWith(
        {{"LODFLOW_MAX_MEMORY_BYTES", "100000000"}, {"LODFLOW_MAX_LOOP_STEPS", "1000"}});
  }

  // Returns the error, if there is one.
  std::string Try(const std::string& what, const std::function<void()>& work) {
    if (trials_++ % TrialStride() != 0) return "";
    std::cerr << what << '\n';  // After a crash, the last line is the cause.
    try {
      work();
      ++results_;
    } catch (const Error& error) {
      ++errors_;
      return error.what();
    } catch (const std::exception& error) {
      ADD_FAILURE() << what << ": " << error.what();
    }
    return "";
  }

  // Mistakes that are all harmless, or all refused at the door, would show little.
  void ExpectBothOutcomes() const {
    std::cout << Format("{} results and {} errors\n", results_, errors_);
    EXPECT_GT(std::min(results_, errors_), (results_ + errors_) / 20);
  }

  template <class List>
  auto& AnyOf(List& list) {
    return list[random_() % list.size()];
  }

  std::string Rewire(ProgramDesc& program) {
    BlockDesc& block = AnyOf(program.blocks);
    if (block.ops.empty()) return "nothing";
    OpDesc& op = AnyOf(block.ops);
    OpDesc& other = AnyOf(block.ops);
    const std::string which = Format("operator {} ({})", &op - block.ops.data(), op.type);
    std::vector<Slot>& slots = random_() % 2 == 0 ? op.inputs : op.outputs;
    const Names names = random_() % 2 == 0 ? other.Reads() : other.Writes();
    const auto kind = slots.empty() || names.empty() ? random_() % 4 : random_() % 8;
    if (kind == 0) {
      block.ops.erase(block.ops.begin() + (&op - block.ops.data()));
    } else if (kind == 1) {
      std::swap(op, other);
    } else if (kind == 2) {
      other = op;
    } else if (kind == 3) {
      op.SetAttr("sub_block", Attribute::Block(static_cast<int>(random_() % 4)));
    } else if (kind == 4) {
      AnyOf(slots).arguments = random_() % 2 == 0 ? Names() : Names{std::string(kEmptyName)};
    } else if (kind == 5) {
      AnyOf(slots).arguments.push_back(AnyOf(names));
    } else {
      AnyOf(slots).arguments = {AnyOf(names)};
    }
    return Format("change {} to {}", kind, which);
  }

  std::string Damaged(std::string bytes) {
    if (random_() % 10 == 0) return bytes.substr(0, random_() % bytes.size());
    const std::array<char, 5> values = {0, 1, 127, '\xff', static_cast<char>(random_())};
    AnyOf(bytes) = AnyOf(values);
    return bytes;
  }

 private:
  // GTEST_RANDOM_SEED in the environment explores other mistakes.
  std::mt19937 random_{static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
  int64_t trials_ = 0;
  int64_t results_ = 0;
  int64_t errors_ = 0;
};

void ForEachCase(const std::function<void(const Case&)>& visit) {
  for (const Family family : Families()) std::ranges::for_each(family(), visit);
}

void RunWithGradients(const Case& c, const ProgramDesc& program, const Batch& feeds,
                      const Options& options = {.threads = 1}) {
  const Model model(program, options);
  model.Run(NamesOf(c.expected))(feeds);
  Names gradients = RealFeeds(feeds);
  std::ranges::transform(gradients, gradients.begin(), GradientName);
  const Names outputs = RealFeeds(c.expected);
  if (c.gradients && !outputs.empty() && !gradients.empty())
    model.Differentiate(outputs[0], gradients)(feeds);
}

class MutationOn : public Mutation, public testing::WithParamInterface<Place> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(GetParam());
    refuses_memory = [](Place /*place*/, int64_t bytes) { return bytes > 100'000'000; };
  }
  void TearDown() override { refuses_memory = nullptr; }

  // A GPU must refuse what the CPU does, and never hear of it from CUDA.
  void TryHere(const std::string& what, const std::function<void(const Options&)>& work) {
    const std::string on_cpu = Try(what, [&] { work({.threads = 1}); });
    if (GetParam().is_host()) return;
    const std::string on_gpu = Try(what, [&] { work({.place = GetParam(), .threads = 1}); });
    EXPECT_THAT(on_gpu, testing::Not(testing::ContainsRegex("(CUDA|cuBLAS) failed"))) << what;
    EXPECT_EQ(on_gpu.empty(), on_cpu.empty()) << what << ": " << on_cpu << on_gpu;
  }
};
ON_EACH_PLACE(MutationOn);

TEST_P(MutationOn, OfAttributes) {
  if (!InOwnProcess()) return;
  NameSet done;
  ForEachCase([&](const Case& c) {
    ProgramDesc program = Script(c.script, c.feeds);
    EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) {
      const OpDesc original = op;
      const auto instance = Instantiate(original);
      for (const Schema::AttrSpec& attr : instance->schema().attrs) {
        const Attribute* given = original.FindAttr(attr.name);
        const Attribute usual = given != nullptr ? *given : attr.fallback.value();
        if (!done.insert(Format("{} {} {}", op.type, attr.name, usual)).second) continue;
        for (const Attribute& extreme : Extremes(usual)) {
          op.SetAttr(attr.name, extreme);
          TryHere(Format("{}: {} of {} is {}", c.name, attr.name, op.type, extreme),
                  [&](const Options& options) { RunWithGradients(c, program, c.feeds, options); });
        }
        op = original;
      }
    });
  });
  ExpectBothOutcomes();
}

TEST_P(MutationOn, OfFeeds) {
  if (!InOwnProcess()) return;
  ForEachCase([&](const Case& c) {
    for (const auto& [name, usual] : c.feeds) {
      for (const LoDTensor& extreme : Extremes(usual)) {
        Batch feeds = c.feeds;
        feeds[name] = extreme;
        TryHere(Format("{}: {} is {}, {}", c.name, name, Describe(extreme), extreme),
                [&](const Options& options) {
                  RunWithGradients(c, Script(c.script, feeds), feeds, options);
                });
      }
    }
  });
  ExpectBothOutcomes();
}

TEST_F(Mutation, OfTheWiringOfOurPrograms) {
  if (!InOwnProcess()) return;
  ForEachCase([&](const Case& c) {
    const ProgramDesc original = Script(c.script, c.feeds);
    for (size_t i = 0; i < 10 * original.blocks[0].ops.size(); ++i) {
      ProgramDesc program = original;
      Try(Format("{}: {}", c.name, Rewire(program)),
          [&] { RunWithGradients(c, program, c.feeds); });
    }
  });
  ExpectBothOutcomes();
}

TEST_F(Mutation, OfTheWiringOfFluidsPrograms) {
  if (!InOwnProcess()) return;
  const std::filesystem::directory_iterator entries("tests/fluid/fixtures");
  for (const Path& folder : std::set<Path>(begin(entries), end(entries))) {
    const Model original = Model::Load(folder);
    const auto first_batch = [&](const char* file) {
      const std::string lines = ReadFile(folder / file);
      return ParseBatch(lines.substr(0, lines.find('\n')), original.program().blocks[0]);
    };
    const Batch feeds = first_batch("feed.jsonl");
    const Names fetches = NamesOf(first_batch("expected.jsonl"));
    for (int i = 0; i < 50; ++i) {
      ProgramDesc program = original.program();
      Try(Format("{}: {}", folder, Rewire(program)), [&] {
        Model model(program, {.threads = 1});
        model.SetParameters(original.Parameters());
        model.Predict(fetches)(feeds);
      });
    }
  }
  ExpectBothOutcomes();
}

TEST_F(Mutation, OfTheBytesOfFiles) {
  if (!InOwnProcess()) return;
  const Scratch scratch;
  copy("tests/compatibility/model", scratch / ".");
  copy("tests/compatibility/checkpoint", scratch / ".");
  scratch.Write("feed", R"({"words": {"shape": [3, 1], "lod": [[0, 1, 3]], "data": [1, 3, 2]}})");
  for (const char* file : {"__model__", "table", "checkpoint", "feed"}) {
    const std::string original = ReadFile(scratch / file);
    for (int i = 0; i < 1000; ++i) {
      std::ofstream(scratch / file) << Damaged(original);
      Try(Format("{}: change {}", file, i), [&] {
        Model model = Model::Load(scratch / ".", {.threads = 1});
        model.LoadCheckpoint(scratch / "checkpoint");
        model.Minimize("scores")(ParseBatch(ReadFile(scratch / "feed"), model.program().blocks[0]));
      });
    }
    scratch.Write(file, original);
  }
  ExpectBothOutcomes();
}

TEST(CheckNan, FindsNoOutputThatAKernelLeavesUnwritten) {
  if (!InProcessWith({{"LODFLOW_EXACT_ALLOCATION", "1"}})) return;
  allocations.poisoned = true;
  ASSERT_TRUE(std::isnan(*Tensor().mutable_data<float>({1}, Place::Cpu())));
  ForEachCase([](const Case& c) {
    const auto has_nan = [](const auto& entry) {
      return std::ranges::any_of(ToDoubles(entry.second), [](double x) { return std::isnan(x); });
    };
    if (std::ranges::any_of(c.feeds, has_nan) || std::ranges::any_of(c.expected, has_nan)) return;
    for (const bool optimize : {true, false}) {
      const Options options = {.optimize = optimize, .check_nan = true};
      EXPECT_EQ(ErrorOf([&] { RunWithGradients(c, Script(c.script, c.feeds), c.feeds, options); }),
                ErrorOf([] {}))
          << c.name;
    }
  });
  allocations.poisoned = false;
}

}  // namespace
}  // namespace lodflow::test
