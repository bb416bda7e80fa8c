// With R roles in the scheme, the tag v has the type v / R and the role v % R.
//
//   IOB with one type:   0 1 2 0 0   is   B I O B B,   which has three chunks
#include <algorithm>
#include <array>

#include "framework/registry.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

struct Chunk {
  Range rows;
  int64_t type;

  bool operator==(const Chunk&) const = default;
};

struct ChunkEval : Operator {
  static constexpr std::array<std::string_view, 4> kRoles = {"BI", "IE", "BIES", "I"};

  using Operator::Operator;
  InputSlot inference = Input("Inference", "Predicted tags: [T, 1], or padded [N, L].", kHostValue);
  InputSlot label = Input("Label", "The true tags, in the same form.", kHostValue);
  InputSlot length = Input("SeqLength", "N lengths, if they are padded.", kOptional | kHostValue);
  OutputSlot precision = Output("Precision", "float32: correct / inferred, or 0.", kOptional);
  OutputSlot recall = Output("Recall", "float32: correct / labelled, or 0.", kOptional);
  OutputSlot f1 = Output("F1-Score", "float32: their harmonic mean, or 0.", kOptional);
  OutputSlot num_inferred = Output("NumInferChunks", "int64: the chunks in Inference.", kOptional);
  OutputSlot num_labelled = Output("NumLabelChunks", "int64: the chunks in Label.", kOptional);
  OutputSlot num_correct = Output("NumCorrectChunks", "int64: the chunks in both.", kOptional);
  int types = RequiredAttr<int>("num_chunk_types", "The tag after those of all types is outside.");
  std::string_view roles = kRoles[Choice("chunk_scheme", {"IOB", "IOE", "IOBES", "plain"},
                                         "The roles of a type: B I; I E; B I E S; or just I.")];
  std::vector<int64_t> excluded =
      Attr("excluded_chunk_types", std::vector<int64_t>(), "Types that count nowhere.");

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(types > 0, "num_chunk_types is {}, but must be positive", types);
    const SequenceLayout layout(ctx, label, length);
    ExpectTokens(ctx, label, layout);
    ExpectTokens(ctx, inference, layout);
    if (layout.padded()) {
      ctx.ExpectAligned(inference, label);
      const Dims& dims = ctx.DimsOf(inference);
      LODFLOW_CHECK(dims.rank() >= 2 && MayEqual(dims[0], ctx.DimsOf(label)[0]) &&
                        MayEqual(dims[1], ctx.DimsOf(label)[1]),
                    "{} and {} differ in shape", ctx.Name(inference), ctx.Name(label));
    } else {
      ExpectSameLengths(ctx, inference, label);
    }
    for (const OutputSlot ratio : {precision, recall, f1}) {
      ctx.SetShape(ratio, DataType::kFloat32, {1});
    }
    for (const OutputSlot count : {num_inferred, num_labelled, num_correct}) {
      ctx.SetShape(count, DataType::kInt64, {1});
    }
  }

  PooledVector<Chunk> ChunksOf(Context& ctx, InputSlot slot, const Sequences& sequences) const {
    const PooledVector<int64_t> tags = ctx.HostValues(slot);
    const int64_t outside = types * std::ssize(roles);
    PooledVector<Chunk> chunks;
    for (int64_t i = 0; i < sequences.count; ++i) {
      bool open = false;
      for (int64_t row = sequences.First(i); row < sequences.First(i) + sequences.Length(i);
           ++row) {
        const int64_t tag = tags[row];
        LODFLOW_CHECK(tag >= 0 && tag <= outside, "{} holds the tag {}, but tags go from 0 to {}",
                      ctx.Name(slot), tag, outside);
        const int64_t type = tag / std::ssize(roles);
        const char role = roles[tag % roles.size()];
        if (open && chunks.back().type == type && (role == 'I' || role == 'E')) {
          ++chunks.back().rows.end;
        } else if (tag != outside) {
          chunks.push_back({{row, row + 1}, type});
        }
        open = tag != outside && (role == 'B' || role == 'I');
      }
    }
    std::erase_if(chunks, [&](const Chunk& c) { return std::ranges::count(excluded, c.type) > 0; });
    return chunks;
  }

  void Compute(Context& ctx) const {
    const SequenceLayout layout(ctx, label, length);
    const PooledVector<Chunk> inferred = ChunksOf(ctx, inference, layout.OnHost());
    const PooledVector<Chunk> labelled = ChunksOf(ctx, label, layout.OnHost());
    int64_t correct = 0;
    auto match = labelled.begin();
    for (const Chunk& chunk : inferred) {
      while (match != labelled.end() && match->rows.begin < chunk.rows.begin) ++match;
      if (match != labelled.end() && *match == chunk) ++correct;
    }

    const auto set = [&]<class T>(OutputSlot slot, T value) {
      if (ctx.Wants(slot)) *ctx.Write<T>(slot) = value;
    };
    const auto ratio = [](int64_t part, size_t whole) {
      return whole == 0 ? 0.0F : static_cast<float>(part) / static_cast<float>(whole);
    };
    set(precision, ratio(correct, inferred.size()));
    set(recall, ratio(correct, labelled.size()));
    set(f1, ratio(2 * correct, inferred.size() + labelled.size()));
    set(num_inferred, int64_t{std::ssize(inferred)});
    set(num_labelled, int64_t{std::ssize(labelled)});
    set(num_correct, correct);
  }
};

LODFLOW_OPERATOR(chunk_eval, ChunkEval, NoGradient,
                 "Precision, recall and F1 of chunks, such as named entities. A chunk is correct "
                 "if its start, end and type all match. Runs on the host.");

}  // namespace
}  // namespace lodflow
