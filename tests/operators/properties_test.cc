// LoD algebra and sequence operators on random batches, against nested lists and plain loops.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// A row, which holds one number, or a list of trees.
struct Tree {
  double value = 0;
  std::vector<Tree> items;
};
using Trees = std::vector<Tree>;

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }

  // Many lists are empty, and now and then a sequence is longer than any SIMD tile or warp.
  Trees Lists(int64_t count, int levels) {
    Trees trees(count);
    for (Tree& tree : trees) {
      tree.value = static_cast<double>(Between(-9, 9));
      if (levels > 0)
        tree.items = Lists(Between(0, levels == 1 && Between(0, 15) == 0 ? 300 : 3), levels - 1);
    }
    return trees;
  }

 private:
  std::mt19937 engine_;
};

// The trees that lie `depth` levels down.
Trees Below(Trees trees, int depth) {
  for (; depth > 0; --depth) {
    Trees below;
    for (const Tree& tree : trees) below.insert(below.end(), tree.items.begin(), tree.items.end());
    trees = below;
  }
  return trees;
}

LoDTensor TensorOf(Trees trees, int levels) {
  LoD::Lists offsets(levels, {0});
  for (std::vector<int64_t>& level : offsets) {
    for (const Tree& tree : trees) level.push_back(level.back() + std::ssize(tree.items));
    trees = Below(trees, 1);
  }
  std::vector<double> values;
  for (const Tree& row : trees) values.push_back(row.value);
  return LoDTensor::FromValues(values, {std::ssize(values), 1}, LoD::FromOffsets(offsets));
}

// Calls `change` on each tree that lies `depth` levels down, in order.
Trees Changed(Trees trees, int depth, const std::function<void(Tree&)>& change) {
  for (Tree& tree : trees) {
    if (depth == 0) {
      change(tree);
    } else {
      tree.items = Changed(tree.items, depth - 1, change);
    }
  }
  return trees;
}

double SumOf(const Trees& rows) {
  return std::accumulate(rows.begin(), rows.end(), 0.0,
                         [](double sum, const Tree& row) { return sum + row.value; });
}

TEST(LoDProperty, SlicesAndRangesAgreeWithNestedLists) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(Format("seed {}", seed));
    Random random(seed);
    const int levels = static_cast<int>(random.Between(1, 4));
    const Trees trees = random.Lists(random.Between(0, 4), levels);
    const LoDTensor tensor = TensorOf(trees, levels);
    const int level = static_cast<int>(random.Between(0, levels - 1));
    const Trees elements = Below(trees, level);
    ASSERT_EQ(tensor.NumElements(level), std::ssize(elements));

    const int64_t begin = random.Between(0, std::ssize(elements));
    const int64_t end = random.Between(begin, std::ssize(elements));
    const Trees some(elements.begin() + begin, elements.begin() + end);
    EXPECT_TENSOR(tensor.SliceInLevel(level, begin, end), TensorOf(some, levels - level), 0);
    EXPECT_EQ(tensor.lod().Rows(level, {begin, end}).size(),
              std::ssize(Below(some, levels - level)));

    const int kept = static_cast<int>(random.Between(1, levels - level));
    const Trees flatter = Changed(elements, kept - 1, [&](Tree& tree) {
      tree.items = Below(tree.items, levels - level - kept);
    });
    EXPECT_TENSOR(tensor.SliceLevels(level, level + kept), TensorOf(flatter, kept), 0);
    EXPECT_EQ(tensor.lod().Upper(level), TensorOf(trees, level).lod());

    LoDBuilder halves(levels);
    const int64_t cut = random.Between(0, std::ssize(trees));
    halves.AddElements(tensor.lod(), 0, {cut, std::ssize(trees)});
    halves.AddElements(tensor.lod(), 0, {0, cut});
    Trees rotated = trees;
    std::rotate(rotated.begin(), rotated.begin() + cut, rotated.end());
    EXPECT_EQ(halves.Build(), TensorOf(rotated, levels).lod());
  }
}

class SequenceProperty : public OnEachPlace {
 protected:
  // Calls `check` for each of many seeds, with a random batch `x_` of `levels_` levels.
  void ForRandomBatches(int most_levels, const std::function<void(Random&)>& check) {
    for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
      SCOPED_TRACE(Format("seed {}", seed));
      Random random(seed);
      levels_ = static_cast<int>(random.Between(1, most_levels));
      x_ = random.Lists(random.Between(0, 6), levels_);
      check(random);
    }
  }

  // `y` of a script, which reads x and these other feeds.
  LoDTensor Run(const std::string& script, Batch feeds = {}) const {
    feeds["x"] = TensorOf(x_, levels_);
    return Model(Script(script, feeds), {place()}).Predict({"y"})(feeds)["y"];
  }
  Trees EachSequence(const std::function<void(Tree&)>& change) const {
    return Changed(x_, levels_ - 1, change);
  }

  Trees x_;
  int levels_ = 0;
};
ON_EACH_PLACE(SequenceProperty);

TEST_P(SequenceProperty, Pooling) {
  const std::map<std::string, double (*)(const Trees&)> references = {
      {"SUM", SumOf},
      {"AVERAGE", [](const Trees& rows) { return SumOf(rows) / static_cast<double>(rows.size()); }},
      {"SQRT", [](const Trees& rows) { return SumOf(rows) / std::sqrt(rows.size()); }},
      {"MAX", [](const Trees& rows) { return std::ranges::max(rows, {}, &Tree::value).value; }},
      {"FIRST", [](const Trees& rows) { return rows.front().value; }},
      {"LAST", [](const Trees& rows) { return rows.back().value; }}};
  ForRandomBatches(3, [&](Random& /*random*/) {
    for (const auto& reference : references) {
      const Trees pooled = EachSequence(
          [&](Tree& s) { s.value = s.items.empty() ? 77 : reference.second(s.items); });
      EXPECT_TENSOR(Run(Format("y = sequence_pool(x, pooltype={}, pad_value=77)", reference.first)),
                    TensorOf(pooled, levels_ - 1), 1e-12);
    }
  });
}

TEST_P(SequenceProperty, ReversingAndSoftmax) {
  ForRandomBatches(3, [&](Random& /*random*/) {
    EXPECT_TENSOR(Run("y = sequence_reverse(x)"),
                  TensorOf(EachSequence([](Tree& s) { std::ranges::reverse(s.items); }), levels_),
                  0);
    const Trees shares = EachSequence([](Tree& s) {
      for (Tree& row : s.items) row.value = std::exp(row.value);
      const double total = SumOf(s.items);
      for (Tree& row : s.items) row.value /= total;
    });
    EXPECT_TENSOR(Run("y = sequence_softmax(x)"), TensorOf(shares, levels_), 1e-12);
  });
}

TEST_P(SequenceProperty, Concatenating) {
  ForRandomBatches(3, [&](Random& random) {
    const Trees other = random.Lists(std::ssize(x_), levels_);
    auto next = other.begin();
    const Trees joined = Changed(
        x_, 0, [&](Tree& s) { std::ranges::copy(next++->items, std::back_inserter(s.items)); });
    EXPECT_TENSOR(Run("y = sequence_concat([x other])", {{"other", TensorOf(other, levels_)}}),
                  TensorOf(joined, levels_), 0);
  });
}

TEST_P(SequenceProperty, Expanding) {
  ForRandomBatches(1, [&](Random& random) {
    const Trees counts = random.Lists(std::ssize(x_), 1);
    Trees copies;
    for (size_t i = 0; i < x_.size(); ++i)
      copies.insert(copies.end(), counts[i].items.size(), x_[i]);
    EXPECT_TENSOR(Run("y = sequence_expand(x, counts)", {{"counts", TensorOf(counts, 1)}}),
                  TensorOf(copies, 1), 0);
    const Trees filled = EachSequence([](Tree& s) { std::ranges::fill(s.items, Tree{s.value}); });
    EXPECT_TENSOR(Run("y = sequence_expand_as(rows, x)", {{"rows", TensorOf(x_, 0)}}),
                  TensorOf(filled, 1), 0);
  });
}

TEST_P(SequenceProperty, SlicingAndErasing) {
  ForRandomBatches(1, [&](Random& random) {
    std::vector<int64_t> offsets;
    std::vector<int64_t> lengths;
    const Trees slices = EachSequence([&](Tree& s) {
      const int64_t offset = offsets.emplace_back(random.Between(0, std::ssize(s.items)));
      const int64_t length = lengths.emplace_back(random.Between(0, std::ssize(s.items) - offset));
      s.items = Trees(s.items.begin() + offset, s.items.begin() + offset + length);
    });
    const Dims column = {std::ssize(x_), 1};
    EXPECT_TENSOR(Run("y = sequence_slice(x, offsets, lengths)",
                      {{"offsets", LoDTensor::FromValues(offsets, column)},
                       {"lengths", LoDTensor::FromValues(lengths, column)}}),
                  TensorOf(slices, 1), 0);
    const Trees rest = EachSequence([](Tree& s) {
      std::erase_if(s.items, [](const Tree& row) { return std::abs(row.value) <= 1; });
    });
    EXPECT_TENSOR(Run("i = cast(x, out_dtype=3); y = sequence_erase(i, tokens=[-1, 0, 1])"),
                  As(kInt64, TensorOf(rest, 1)), 0);
  });
}

TEST_P(SequenceProperty, PaddingAndTimeStepsCanBeUndone) {
  ForRandomBatches(1, [&](Random& /*random*/) {
    EXPECT_TENSOR(
        Run("p, n = sequence_pad(x, pad); y = sequence_unpad(p, n)", {{"pad", Dense("[7]")}}),
        TensorOf(x_, 1), 0);
  });
  ForRandomBatches(3, [&](Random& /*random*/) {
    EXPECT_TENSOR(
        Run("t = lod_rank_table(x); a = lod_tensor_to_array(x, t); y = array_to_lod_tensor(a, t)"),
        TensorOf(x_, levels_), 0);
  });
}

TEST_P(SequenceProperty, ADynamicRnnKeepsItsSequencesApart) {
  ForRandomBatches(1, [&](Random& /*random*/) {
    const Trees sums = EachSequence([](Tree& s) {
      for (Tree& row : s.items) s.value = row.value += s.value;
    });
    EXPECT_TENSOR(Run(Rnn("next = sum([h xt]); out = assign(next)"), {{"h0", TensorOf(x_, 0)}}),
                  TensorOf(sums, 1), 0);
  });
}

}  // namespace
}  // namespace lodflow::test
