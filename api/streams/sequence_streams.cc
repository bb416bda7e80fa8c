// Streams of a model over sequences. A call gathers the states into feeds of the chunk program, and
// scatters its fetches back.
#include <algorithm>
#include <cstring>

#include "api/streams/stream_model.h"
#include "api/streams/stream_plan.h"
#include "compiler/passes/pruning.h"
#include "compiler/streaming/chunk_program.h"
#include "framework/equal_lengths.h"

namespace lodflow {
namespace {

Dims WithoutRows(Dims dims) {
  for (int axis = 0; axis < dims.rank(); ++axis) dims[axis] = std::max<int64_t>(dims[axis], 0);
  return dims.With(0, 0);
}

class SequenceStreams : public StreamModel {
 public:
  SequenceStreams(const ProgramDesc& program, Executor& executor, const StreamOptions& options)
      : StreamModel(program, options),
        chunks_(ToChunks(EvalProgram(program, {}, fetches_), fetches_, options.window)) {
    const BlockDesc& block = chunks_.program.blocks[0];
    Names feeds = chunks_.inputs, fetched = chunks_.fetches;
    for (const ChunkProgram::State& state : chunks_.states) {
      const VarDesc& var = *block.FindVar(feeds.emplace_back(state.kept));
      slots_.push_back({state.owner, state.role, var.dtype, var.dims, state.on_host});
      fetched.push_back(state.next);
    }
    for (const std::string& name : chunks_.inputs) {
      const VarDesc& var = inputs_.emplace_back(*block.FindVar(name));
      slot_of_input_.push_back(var.lod_level > 0 ? -1 : static_cast<int>(slots_.size()));
      if (var.lod_level > 0) continue;
      slots_.push_back({name, "its last value", var.dtype, ItemOf(var.dims.AtLeast1D(), var),
                        /*on_host=*/true, /*is_input=*/true});
    }
    LODFLOW_CHECK(std::ranges::count(slot_of_input_, -1) > 0, "its outputs depend on no sequence");
    feeds.push_back(chunks_.ended);
    plan_.emplace(chunks_.program, executor, feeds, CompileRequest{{.fetches = fetched}});
  }

  PooledVector<LoDTensor> Run(StreamCall& call) override {
    const int states = static_cast<int>(chunks_.states.size());
    PooledVector<LoDTensor> feeds;
    feeds.reserve(inputs_.size() + states + 1);
    for (int k = 0; k < std::ssize(inputs_); ++k)
      feeds.push_back(slot_of_input_[k] < 0 ? Chunks(call, k) : DenseInput(call, k));
    ExpectCutAlike(call, feeds);
    for (int slot = 0; slot < states; ++slot) feeds.push_back(Gather(call, slot));
    Tensor& ended = feeds.emplace_back(Tensor(DataType::kBool, {1}));
    *reinterpret_cast<bool*>(ended.Allocate(HostAllocator())) = call.closing;

    PooledVector<LoDTensor> results = plan_->Run(call.runner, feeds);
    for (int slot = 0; slot < states; ++slot) Scatter(call, slot, results[fetches_.size() + slot]);
    results.resize(fetches_.size());
    return results;
  }

 private:
  // What one stream has of a dense input.
  static Dims ItemOf(const Dims& dims, const VarDesc& var) {
    const int axis = SequenceAxisOf(var.dims);
    return axis < 0 ? dims : dims.With(axis, 1);
  }

  DeviceContext& HolderOf(const StreamCall& call, int slot) const {
    return slots_[slot].on_host ? call.runner.host() : call.runner.device();
  }

  LoDTensor Chunks(const StreamCall& call, int k) const {
    const VarDesc& var = inputs_[k];
    LoDTensor given = call.inputs[k];
    if (!given.dims().is_set()) {
      LODFLOW_CHECK(call.closing, "the call needs the input '{}'", var.name);
      given = {EqualLengths(call.size(), 0), Tensor(var.dtype, WithoutRows(var.dims.AtLeast1D()))};
      given.Allocate(HostAllocator());
    }
    call.ExpectOneForEachKey(var, given);
    if (given.NumLevels() == 0) given.set_lod(EqualLengths(call.size(), 1));
    return given;
  }

  // Look-ahead would hide a difference until the stream closes.
  void ExpectCutAlike(const StreamCall& call, std::span<const LoDTensor> feeds) const {
    for (const auto& [a, b] : chunks_.paired_inputs) {
      for (int64_t i = 0; i < call.size(); ++i) {
        const auto rows = [&](int k) { return feeds[k].lod().Rows(0, {i, i + 1}).size(); };
        LODFLOW_CHECK(rows(a) == rows(b),
                      "the rows of '{}' and '{}' are paired, but the stream '{}' has chunks of {} "
                      "and {}",
                      inputs_[a].name, inputs_[b].name, call.keys[i], rows(a), rows(b));
      }
    }
  }

  // Each stream remembers its item, so that later calls and the last can leave the input out.
  LoDTensor DenseInput(StreamCall& call, int k) const {
    if (!call.inputs[k].dims().is_set()) return Recall(call, k);
    const VarDesc& var = inputs_[k];
    const int axis = SequenceAxisOf(var.dims);
    LoDTensor given = call.inputs[k];
    given.Resize(given.dims().AtLeast1D());
    const Dims wanted = axis < 0 ? var.dims.AtLeast1D() : var.dims.With(axis, call.size());
    LODFLOW_CHECK(given.dtype() == var.dtype && MayEqual(given.dims(), wanted),
                  "input '{}' is {}, but for {} keys must be {} {}", var.name, Describe(given),
                  call.size(), var.dtype, wanted);
    call.runner.Bring(given, call.runner.host());
    const Dims item = ItemOf(given.dims(), var);
    const int64_t bytes = item.Product() * SizeOf(var.dtype);
    Tensor items = given;
    if (axis > 0) {
      items.DropMemory();
      const int64_t outer = item.Product(0, axis), run = bytes / std::max<int64_t>(outer, 1);
      for (int64_t i = 0; i < call.size(); ++i) {
        call.runner.host().CopyStrided({items.Allocate(HostAllocator()) + i * bytes, run,
                                        given.raw_data() + i * run, call.size() * run, run, outer});
      }
    }
    for (int64_t i = 0; i < call.size(); ++i) {
      call.Stage(i, slot_of_input_[k], var.dtype, item, items.buffer(),
                 items.raw_data() + (axis < 0 ? 0 : i * bytes));
    }
    return given;
  }

  LoDTensor Recall(const StreamCall& call, int k) const {
    const VarDesc& var = inputs_[k];
    const int axis = SequenceAxisOf(var.dims), slot = slot_of_input_[k];
    for (int64_t i = 0; i < call.size(); ++i) {
      const Tensor &item = call.StateOf(i, slot), &first = call.StateOf(0, slot);
      LODFLOW_CHECK(item.has_memory(),
                    "the call needs the input '{}', which the stream '{}' has never had", var.name,
                    call.keys[i]);
      LODFLOW_CHECK(
          item.dims() == first.dims() &&
              (axis >= 0 || std::memcmp(item.raw_data(), first.raw_data(), item.bytes()) == 0),
          "the call needs the input '{}', in which the streams '{}' and '{}' differ", var.name,
          call.keys[0], call.keys[i]);
    }
    if (call.size() == 0) {
      LoDTensor zeros(Tensor(var.dtype, axis < 0 ? var.dims.AtLeast1D() : var.dims.With(axis, 0)));
      call.runner.host().Zero(zeros.Allocate(HostAllocator()), zeros.bytes());
      return zeros;
    }
    const Tensor& first = call.StateOf(0, slot);
    const int64_t count = axis < 0 ? 1 : call.size();
    LoDTensor all(Tensor(var.dtype, axis < 0 ? first.dims() : first.dims().With(axis, count)));
    const int64_t outer = first.dims().Product(0, std::max(axis, 0));
    const int64_t run = first.bytes() / std::max<int64_t>(outer, 1);
    for (int64_t i = 0; i < count; ++i) {
      call.runner.host().CopyStrided({all.Allocate(HostAllocator()) + i * run, count * run,
                                      call.StateOf(i, slot).raw_data(), run, run, outer});
    }
    return all;
  }

  LoDTensor Gather(const StreamCall& call, int slot) const {
    LoDBuilder lengths(1);
    for (int64_t i = 0; i < call.size(); ++i) {
      const Tensor& rows = call.StateOf(i, slot);
      lengths.AddLength(0, rows.has_memory() ? rows.dims()[0] : 0);
    }
    const LoD lod = lengths.Build();
    LoDTensor all(lod, Tensor(slots_[slot].dtype, slots_[slot].dims.With(0, lod.NumRows())));
    DeviceContext& holder = HolderOf(call, slot);
    std::byte* to = all.Allocate(holder.allocator());
    PooledVector<CopyRange> copies;
    copies.reserve(call.size());
    for (int64_t i = 0; i < call.size(); ++i) {
      const Tensor& rows = call.StateOf(i, slot);
      if (rows.bytes() > 0)
        copies.push_back({std::exchange(to, to + rows.bytes()), rows.raw_data(), rows.bytes()});
    }
    holder.CopyRanges(copies);
    return all;
  }

  void Scatter(StreamCall& call, int slot, LoDTensor& next) const {
    call.runner.Bring(next, HolderOf(call, slot));
    const std::span<const int64_t> offsets = next.lod()[0];
    const int64_t row_bytes = next.row_bytes();
    for (int64_t i = 0; i < call.size(); ++i) {
      call.Stage(i, slot, next.dtype(), next.dims().With(0, offsets[i + 1] - offsets[i]),
                 next.buffer(), next.raw_data() + offsets[i] * row_bytes);
    }
  }

  const ChunkProgram chunks_;
  std::vector<int> slot_of_input_;  // -1 for the inputs that come in chunks.
  std::optional<StreamPlan> plan_;
};

}  // namespace

std::unique_ptr<StreamModel> StreamSequences(const ProgramDesc& program, Executor& executor,
                                             const StreamOptions& options) {
  LODFLOW_CHECK(options.state.empty() && options.initial.empty(),
                "it takes sequences, so its state is found and cannot be named");
  return std::make_unique<SequenceStreams>(program, executor, options);
}

}  // namespace lodflow
