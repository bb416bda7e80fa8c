// What the table of cases cannot say about the operators on sequences: their errors, and more.
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class SequenceOperator : public OnEachPlace {
 protected:
  // The `y` of a script that may also read these feeds.
  static LoDTensor Result(const std::string& script, Batch feeds = {}) {
    feeds.insert({{"x", Seqs("[[[1, 2]], [[3, 4], [5, 6]]]")},
                  {"ids", Seqs("[[0], [1, 2]]", kInt64)},
                  {"plain", Dense("[[1, 2], [3, 4]]")},
                  {"three", Seqs("[[1], [2], [3]]")}});
    return Model(Script(script, feeds), {.place = place()}).Predict({"y"})(feeds)["y"];
  }

  static LoDTensor Integers(std::string_view list) { return Dense(list, kInt64); }
};
// With so many sequences, a GPU gets the copies in several chunks.
TEST_P(SequenceOperator, ConcatenatesThousandsOfSequences) {
  constexpr int64_t kCount = 70'000;
  constexpr int64_t kWidth = 12;
  Batch feeds;
  std::vector<std::vector<double>> values;
  for (const int64_t k : {0, 1, 2}) {
    std::vector<int64_t> lengths(kCount);
    for (int64_t i = 0; i < kCount; ++i) lengths[i] = i / 300 % 5 == 0 ? 0 : (i * i + k) % 4;
    lengths[1000 * k + 400] = 3000;
    const LoD lod = LoD::FromLengths({lengths});
    feeds[Format("x{}", k)] = As(kFloat32, Noise({lod.NumRows(), kWidth}, k, lod));
    values.push_back(ToDoubles(feeds[Format("x{}", k)]));
  }
  std::vector<double> joined;
  for (int64_t i = 0; i < kCount; ++i) {
    for (const int k : {0, 1, 2}) {
      const Range rows = feeds[Format("x{}", k)].lod().Rows(0, {i, i + 1});
      joined.insert(joined.end(), values[k].begin() + rows.begin * kWidth,
                    values[k].begin() + rows.end * kWidth);
    }
  }
  const Model model(
      Script("y = sequence_concat([x0 x1 x2]); s = square(y); loss = scale(s, scale=0.5)", feeds),
      {.place = place()});
  Batch results = model.Differentiate("loss", {"y", "x0@GRAD", "x2@GRAD"})(feeds);
  EXPECT_TRUE(ToDoubles(results["y"]) == joined);
  EXPECT_TENSOR(results["x0@GRAD"], feeds["x0"]);
  EXPECT_TENSOR(results["x2@GRAD"], feeds["x2"]);
}

ON_EACH_PLACE(SequenceOperator);

TEST_P(SequenceOperator, BadViews) {
  EXPECT_ERROR(Result("y = lod_reset(x)"), "needs Y or target_lod");
  EXPECT_ERROR(Result("y = lod_reset(x, plain)"), "'plain'", "has no LoD");
  EXPECT_ERROR(Result("y = lod_reset(x, target_lod=[0, 2])"), "ends at 2 but there are 3 rows");
  EXPECT_ERROR(Result("y = lod_reset(x, n)", {{"n", Integers("[1, 2]")}}), "does not start at 0");
  EXPECT_ERROR(Result("y = sequence_reshape(x, new_dim=0)"), "new_dim is 0");
  EXPECT_ERROR(Result("y = sequence_reshape(x, new_dim=3)"), "sequence 0 has 2 values");
  EXPECT_ERROR(Result("y = slice_levels(x, begin=0, end=2)"), "levels [0, 2)");
  EXPECT_ERROR(Result("y = slice_in_level(x, begin=1, end=3)"), "elements [1, 3)");
  EXPECT_ERROR(Result("y = slice_in_level(x, level=1, begin=0, end=1)"), "no level 1");
  EXPECT_ERROR(Result("y = sequence_lengths(x, level=-2)"), "level is -2");
}

TEST_P(SequenceOperator, BadCopies) {
  EXPECT_ERROR(Result("y = sequence_expand(x, three)"), "has 2 sequences", "'three') has 3");
  EXPECT_ERROR(Result("y = sequence_expand(x, ids, ref_level=1)"), "ref_level is 1");
  EXPECT_ERROR(Result("y = sequence_expand_as(plain, three)"), "has 2 rows");
  EXPECT_ERROR(Result("y = sequence_reverse(plain)"), "has no LoD");
  const std::string slice = "y = sequence_slice(x, n, n)";
  EXPECT_ERROR(Result(slice, {{"n", Integers("[0, 2]")}}),
               "offset 2 and length 2 leave sequence 1");
  EXPECT_ERROR(Result(slice, {{"n", Integers("[-1, 0]")}}), "offset -1");
  EXPECT_ERROR(Result(slice, {{"n", Integers("[0]")}}), "has 1 values, but there are 2 sequences");
  EXPECT_ERROR(Result("y = sequence_enumerate(ids, win_size=0)"), "win_size is 0");
  EXPECT_ERROR(Result("y = sequence_erase(three, tokens=[1])"), "must be int32 or int64");
  EXPECT_ERROR(Result("y = sequence_scatter(plain, ids, u)", {{"u", Seqs("[[1], [2, 3]]")}}),
               "id 2", "2 columns");
  EXPECT_ERROR(Result("y = sequence_scatter(plain, ids, three)"), "('three') do not line up");
}

TEST_P(SequenceOperator, BadPadding) {
  const Batch zero = {{"zero", Dense("[0]")}};
  EXPECT_ERROR(Result("y = sequence_pad(x, zero, padded_length=1)", zero), "sequence of 2 steps");
  EXPECT_ERROR(Result("y = sequence_pad(x, zero, padded_length=-2)", zero), "padded_length is -2");
  EXPECT_ERROR(Result("y = sequence_pad(x, plain)"), "one value or one row");
  for (const char* lengths : {"[1, 3]", "[-1, 0]"}) {
    EXPECT_ERROR(Result("y = sequence_unpad(plain, n)", {{"n", Integers(lengths)}}), "has 2 steps");
  }
}

TEST_P(SequenceOperator, BadMixing) {
  EXPECT_ERROR(Result("y = sequence_softmax(x)"), "must have one column");
  EXPECT_ERROR(Result("y = sequence_conv(x, plain, contextLength=0)"), "contextLength is 0");
  EXPECT_ERROR(Result("y = sequence_conv(x, plain, contextLength=2)"), "input Filter", "[4, -1]");
  EXPECT_ERROR(Result("y = sequence_conv(x, plain, contextLength=1, contextStride=2)"),
               "must be 1");
  EXPECT_ERROR(Result("y = sequence_conv(x, plain, plain, contextLength=1, paddingTrainable=true)"),
               "input PaddingData", "[0, 2]");
  EXPECT_ERROR(Result("y = row_conv(three, plain)"), "input Filter");
  EXPECT_ERROR(Result("y = sequence_attention(x, x, x, num_heads=0)"), "num_heads is 0");
  EXPECT_ERROR(Result("y = sequence_attention(x, x, x, num_heads=3)"), "3 equal heads");
  EXPECT_ERROR(Result("y = sequence_attention(x, three, three)"), "input K");
  EXPECT_ERROR(Result("y = sequence_attention(x, x, three)"), "input V", "do not line up");
  EXPECT_ERROR(Result("y = sequence_attention(three, k, k)", {{"k", Seqs("[[1]]")}}),
               "has 3 sequences");
}

TEST_P(SequenceOperator, BadLabels) {
  const Batch crf = {{"w", Noise({4, 2}, 1)}, {"other", Seqs("[[0, 0], [0]]", kInt64)}};
  EXPECT_ERROR(Result("y = linear_chain_crf(x, w, ids)", crf), "label 2", "2 tags");
  EXPECT_ERROR(Result("y = linear_chain_crf(x, w, other)", crf), "('other') do not line up");
  EXPECT_ERROR(Result("y = crf_decoding(x, plain)"), "input Transition", "[4, 2]");
  const std::string ctc = "y = warpctc(x, label)";
  EXPECT_ERROR(Result(ctc, {{"label", Seqs("[[1], [2]]", kInt32)}}), "label 2", "2 classes");
  EXPECT_ERROR(Result(ctc, {{"label", Seqs("[[1], [0]]", kInt32)}}), "label 0", "not the blank");
  EXPECT_ERROR(Result(ctc, {{"label", Seqs("[[1]]", kInt32)}}), "has 1 sequences");
  EXPECT_ERROR(Result("y = warpctc(x, ids, blank=2)"), "blank is 2");
  EXPECT_ERROR(Result("y = chunk_eval(ids, ids, num_chunk_types=1, chunk_scheme=plain)"), "tag 2");
  EXPECT_ERROR(Result("y = edit_distance(ids, refs, normalized=true)",
                      {{"refs", Seqs("[[1], []]", kInt64)}}),
               "sequence 1", "is empty");
}

TEST_P(SequenceOperator, BadBranchesAndBeams) {
  const Batch mask = {{"mask", Column("[1, 0]", kBool)}};
  EXPECT_ERROR(Result("y = split_lod_tensor(three, mask)", mask), "has 2 values", "has 3 items");
  EXPECT_ERROR(Result("y = split_lod_tensor(x, mask, level=1)", mask), "no LoD level 1");
  EXPECT_ERROR(Result("y = merge_lod_tensor(x, mask, x, x)", mask), "has 2 items", "takes 1");
  EXPECT_ERROR(
      Result("a = split_lod_tensor(x, mask); y = merge_lod_tensor(x, mask, a, never)", mask),
      "'never') is not set");
  EXPECT_ERROR(Result("y, s = beam_search(ids, three, _, x, level=0, beam_size=0, end_id=0)"),
               "beam_size is 0");
  EXPECT_ERROR(Result("y, s = beam_search(ids, plain, _, x, level=0, beam_size=1, end_id=0)"),
               "'plain'", "one value for each row");
  EXPECT_ERROR(Result(R"(t = fill_constant(shape=[1], dtype=3)
                      a = write_to_array(X=ids, I=t); b = write_to_array(X=three, I=t)
                      y, s = beam_search_decode(a, b, beam_size=1, end_id=0))"),
               "step 0", "two LoD levels");
}

TEST_P(SequenceOperator, PadGivesLengthItsDeclaredRank) {
  const Batch feeds = {{"x", Seqs("[[1], [2, 3]]")}, {"zero", Dense("[0]")}};
  ProgramDesc program = Script("y, n = sequence_pad(x, zero)", feeds);
  program.blocks[0].AddVar({"n", VarDesc::Kind::kTensor, kInt64, {kUnknown, 1}});
  EXPECT_TENSOR(Model(program, {.place = place()}).Predict({"n"})(feeds)["n"],
                Column("[1, 2]", kInt64));
}

// Fluid's gradient without the attribute, halved.
TEST_P(SequenceOperator, NormByTimesDividesOnlyTheGradient) {
  const Batch feeds = {{"x", Seqs("[[[0, 1, 2], [1, 1, 0]]]")}, {"label", Seqs("[[2]]", kInt32)}};
  const Model model(Script("y = warpctc(x, label, norm_by_times=true)", feeds), {.place = place()});
  Batch results = model.Differentiate("y", {"y", "x@GRAD"})(feeds);
  EXPECT_TENSOR(results["y"], Column("[0.920589]"));
  EXPECT_TENSOR(results["x@GRAD"],
                Seqs("[[[0.027456, 0.122364, -0.149820], [-0.141533, 0.211160, -0.069626]]]"));
}

// Row i of `next` has the probabilities of what follows token i, and 0 ends a sentence. From token
// 1 the greedy choice is 2, but 3 leads to the better sentence.
TEST_P(SequenceOperator, ABeamSearchLoopFindsWhatAGreedyOneMisses) {
  const Batch feeds = {
      {"next", Dense("[[1, 0, 0, 0], [0, 0, 0.6, 0.4], [0.55, 0, 0, 0.45], [0.9, 0.1, 0, 0]]")},
      {"start", Nested("[[[1]], [[3]]]", kInt64)},
      {"zeros", Nested("[[[0]], [[0]]]")}};
  const LoDTensor y = Result(R"(
      t = fill_constant(shape=[1], dtype=3); limit = fill_constant(shape=[1], dtype=3, value=9)
      tokens = write_to_array(X=start, I=t); scores = write_to_array(X=zeros, I=t)
      more = less_than(t, limit)
      while(more) {
        last = read_from_array(X=tokens, I=t); old = read_from_array(X=scores, I=t)
        p = lookup_table(next, last)
        id, sum = beam_search(last, old, _, p, level=0, beam_size=2, end_id=0, is_accumulated=false)
        t = increment(t)
        tokens = write_to_array(X=id, I=t); scores = write_to_array(X=sum, I=t)
        more = less_than(t, limit)
      }
      y, s = beam_search_decode(tokens, scores, beam_size=2, end_id=0))",
                             feeds);
  EXPECT_EQ(ToString(y), "[[[1, 3, 0], [1, 2, 0]], [[3, 0], [3, 1, 2, 0]]]");
}

}  // namespace
}  // namespace lodflow::test
