#include "compiler/streaming/batching.h"

#include <algorithm>
#include <map>

#include "compiler/analysis/formulas_of.h"
#include "compiler/streaming/block_writer.h"
#include "framework/analysis/use_def.h"
#include "framework/origin.h"
#include "operators/fusion/copies.h"

namespace lodflow {
namespace {

// [N × 2, 3] and [N, 2, 3], for examples of the shape [2, 3]. The memory is the same.
Dims Joined(const Dims& example) { return example.With(0, kUnknown); }
Dims Stacked(const Dims& example, int rank = 0) {
  Dims dims = {kUnknown};
  for (int axis = example.rank(); axis < rank; ++axis) dims.push_back(1);
  for (const int64_t size : example) dims.push_back(size);
  return dims;
}

// The operators that work along an axis, with the attribute that names it.
constexpr std::pair<std::string_view, std::string_view> kAxisAttributes[] = {
    {"arg_max", "axis"},     {"arg_min", "axis"},
    {"cumsum", "axis"},      {"layer_norm", "begin_norm_axis"},
    {"log_softmax", "axis"}, {"softmax", "axis"}};

class Batcher : BlockWriter {
 public:
  Batcher(ProgramDesc& program, const UseDef& single, const Names& feeds, const Names& fetches)
      : BlockWriter(program), single_(single), used_(UsedWith(fetches)) {
    for (const std::string& name : feeds) {
      Note(name, name);
      program.blocks[0].FindVar(name)->dims = Joined(DimsOf(name));
    }
    examples_ = View(feeds.at(0), Stacked(DimsOf(feeds[0])));
  }

  Batching Run(const Names& fetches) {
    for (const OpDesc& op : old_ops()) Rewrite(op);
    for (const std::string& name : fetches) {
      const std::string value = View(name, Joined(DimsOf(name)));
      if (value != name) Add({BuiltInType("assign"), {{"X", {value}}}, {{"Out", {name}}}});
    }
    return std::move(result_);
  }

 private:
  bool IsBatched(const std::string& name) const { return batched_.contains(name); }

  const LoDTensor& ExampleOf(const std::string& name) const {
    const Variable& value = single_.ValueOf(0, name);
    LODFLOW_CHECK(value.Holds<LoDTensor>() && value.Get<LoDTensor>().NumLevels() == 0 &&
                      value.Get<Tensor>().numel() > 0,
                  "'{}' is empty, or its shape depends on the values of the inputs", name);
    return value.Get<LoDTensor>();
  }
  Dims DimsOf(const std::string& name) const { return ExampleOf(name).dims().AtLeast1D(); }

  // Whether only a run knows the rows of a variable, as it does those of sequences.
  bool IsRagged(const std::string& name) const {
    const Variable& value = single_.ValueOf(0, name);
    return value.Holds<Tensor>() && value.Get<Tensor>().dims().AtLeast1D()[0] == kUnknown;
  }

  void Note(const std::string& name, const std::string& holder) {
    batched_[name] = holder;
    if (IsRagged(name)) return;
    result_.largest_bytes = std::max(result_.largest_bytes, ExampleOf(name).bytes());
  }

  std::string BatchedCopy(const Names& sources, const Dims& shape,
                          std::span<const StridedBlock> blocks) {
    Names holders;
    std::vector<int64_t> pitches;
    for (const std::string& name : sources) {
      holders.push_back(IsBatched(name) ? batched_[name] : name);
      pitches.push_back(IsBatched(name) ? DimsOf(name).Product() : 0);
    }
    return Emit("@batched_copy", {{"X", holders}, {"Like", {examples_}}},
                {{"shape", SizesOf(shape)}, {"pitches", pitches}, {"blocks", Encode(blocks)}});
  }

  // A variable of the original in that shape. What the examples share is copied for each.
  std::string View(const std::string& name, const Dims& dims) {
    if (IsBatched(name)) return Reshape(batched_[name], dims);
    const StridedBlock all = {0, 1, DimsOf(name).Product(), {0, 1, 0}, {0, 1, 0}};
    return Reshape(BatchedCopy({name}, DimsOf(name), {&all, 1}), dims);
  }

  // Adds `op`, with its batched inputs in the shapes that `form` gives.
  void AddIn(OpDesc op, const std::function<Dims(const Dims&)>& form) {
    for (Slot& slot : op.inputs) {
      for (std::string& name : slot.arguments) {
        if (IsBatched(name)) name = View(name, form(DimsOf(name)));
      }
    }
    AddAndNote(std::move(op));
  }

  void AddAndNote(OpDesc op) {
    for (const std::string& name : op.Writes()) {
      if (used_.contains(name)) Note(name, name);
    }
    Add(std::move(op));
  }

  void Rewrite(OpDesc op) {
    StandFor(op);
    const Access access = AccessOf(program(), op);
    LODFLOW_CHECK(!Instantiate(op)->IsRandom(), "{} draws random numbers", op.Where());
    for (const std::string& name : access.writes)
      LODFLOW_CHECK(!IsBatched(name), "{} overwrites '{}'", op.Where(), name);
    if (std::ranges::none_of(access.reads, [&](const auto& name) { return IsBatched(name); }))
      return Add(std::move(op));
    LODFLOW_CHECK(!op.SubBlock(), "{} branches or loops on the inputs", op.Where());
    if (!(TryCopy(op) || TryTimeMajor(op) || TrySequenceWise(op) || TryRowWise(op) ||
          TryBroadcasting(op) || TryAlongAxes(op) || TryMatmul(op))) {
      AddLoop(op);
    }
  }

  bool TryCopy(const OpDesc& op) {
    const Names& sources = op.Input("X");
    const bool is_view = std::ranges::count(Names{"assign", "reshape", "squeeze", "unsqueeze",
                                                  "flatten_contiguous_range"},
                                            op.type) > 0 &&
                         op.Reads() == sources;
    if (!is_view && op.type != "@copy") return false;
    const std::string& result = op.Output("Out")[0];
    const Dims shape = DimsOf(result);
    const std::vector<StridedBlock> blocks =
        is_view ? std::vector<StridedBlock>()
                : DecodeBlocks(AttrOf<std::vector<int64_t>>(op, "blocks"));
    const bool whole = blocks.size() == 1 && blocks[0].source == 0 && blocks[0].rows == 1 &&
                       (blocks[0].from.step == 1 || blocks[0].columns == 1) &&
                       DimsOf(sources[0]).Product() == shape.Product();
    Note(result, is_view || whole ? batched_[sources[0]] : BatchedCopy(sources, shape, blocks));
    return true;
  }

  // The sequences of all examples together are just more sequences.
  bool TrySequenceWise(OpDesc op) {
    const auto is_ragged = [&](const std::string& name) {
      return used_.contains(name) && IsRagged(name);
    };
    if (std::ranges::none_of(op.Reads(), is_ragged) && std::ranges::none_of(op.Writes(), is_ragged))
      return false;
    const auto shape_of = [&](const std::string& name) {
      return single_.ValueOf(0, name).Get<LoDTensor>();
    };
    const Independence stated = Properties(op, shape_of, [&](const std::string& name) {
                                  return used_.contains(name);
                                }).Independent();
    if (stated.of == Independence::Of::kNothing) return false;
    const std::unique_ptr<Operator> instance = Instantiate(op);
    NameSet batch;
    for (const InputSlot slot : stated.batch) {
      for (int i = slot.first; i < slot.first + slot.size; ++i)
        batch.insert(instance->arguments()[i].name);
    }
    for (const std::string& name : op.Reads()) {
      if (batch.contains(name) ? IsRagged(name) && !IsBatched(name) : IsBatched(name)) return false;
    }
    for (const std::string& name : batch)
      op.RenameInputs(name, IsRagged(name) ? batched_[name] : View(name, Joined(DimsOf(name))));
    AddAndNote(std::move(op));
    return true;
  }

  // The rows of all examples together are just more rows.
  bool TryRowWise(const OpDesc& op) {
    const auto is_batched = [&](const std::string& name) { return IsBatched(name); };
    const auto is_used = [&](const std::string& name) { return used_.contains(name); };
    const auto shape_of = [&](const std::string& name) {
      if (!IsBatched(name)) return ShapeOf(name);
      return LoDTensor(Tensor(ExampleOf(name).dtype(), Joined(DimsOf(name))));
    };
    std::set<int64_t> rows;
    for (const std::string& name : op.Reads()) {
      if (IsBatched(name)) rows.insert(DimsOf(name)[0]);
    }
    for (const std::string& name : op.Writes()) {
      if (is_used(name)) rows.insert(DimsOf(name)[0]);
    }
    if (rows.size() > 1 ||
        Properties(op, shape_of, is_used).Independent(is_batched).of != Independence::Of::kRows) {
      return false;
    }
    AddIn(op, Joined);
    return true;
  }

  bool TryBroadcasting(const OpDesc& op) {
    const Attribute* axis = op.FindAttr("axis");
    if ((!FormulasOf(op) && op.type != "select") || (axis != nullptr && axis->As<int>() != -1))
      return false;
    const int rank = DimsOf(op.Output("Out")[0]).rank();
    AddIn(op, [&](const Dims& dims) { return Stacked(dims, rank); });
    return true;
  }

  bool TryAlongAxes(OpDesc op) {
    const Names reads = op.Reads();
    const auto is_batched = [&](const std::string& name) { return IsBatched(name); };
    const Attribute* flatten = op.FindAttr("flatten");
    if (op.Input("X").size() != 1 || !IsBatched(op.Input("X")[0]) ||
        std::ranges::count_if(reads, is_batched) > 1 || (flatten && flatten->As<bool>())) {
      return false;
    }
    const auto* named =
        std::ranges::find(kAxisAttributes, op.type, [](auto row) { return row.first; });
    if (named != std::end(kAxisAttributes)) {
      op.SetAttr(named->second, DimsOf(op.Input("X")[0]).Axis(AttrOf<int>(op, named->second)) + 1);
    } else if (op.type.starts_with("reduce_")) {
      std::optional<ReducedAxes> reduced =
          Properties(op, [&](const std::string& name) { return ExampleOf(name); }).Reduces();
      if (!reduced) return false;
      for (int64_t& axis : reduced->axes) ++axis;
      op.SetAttr("dim", reduced->axes);
      op.SetAttr("reduce_all", false);
    } else {
      return false;
    }
    AddIn(op, [](const Dims& dims) { return Stacked(dims); });
    return true;
  }

  bool TryMatmul(OpDesc op) {
    if (op.type != "matmul_v2") return false;
    const std::string x = op.Input("X")[0], y = op.Input("Y")[0];
    const Dims left = DimsOf(x), right = DimsOf(y);
    const bool is_column =
        right.rank() == 1 || (right.back() == 1 && !AttrOf<bool>(op, "trans_y") &&
                              right.Product() == right[right.rank() - 2]);
    const auto as_rows = [](const Dims& dims) { return Dims{kUnknown, dims.Product()}; };
    if (!IsBatched(x) && left.rank() == 2 && is_column) {
      // W · v is vᵀ · Wᵀ, which is one GEMM for all examples.
      op.inputs = {{"X", {y}}, {"Y", {x}}};
      op.SetAttr("trans_y", !AttrOf<bool>(op, "trans_x"));
      op.SetAttr("trans_x", false);
      AddIn(op, as_rows);
    } else if (!IsBatched(y) && right.rank() == 2 && left.rank() == 1) {
      op.SetAttr("trans_x", false);
      AddIn(op, as_rows);
    } else if (left.rank() > 1 && right.rank() > 1) {
      AddIn(op,
            [&](const Dims& dims) { return Stacked(dims, std::max(left.rank(), right.rank())); });
    } else {
      return false;
    }
    return true;
  }

  // Steps and states are [L, B, D], so the examples join on axis 1.
  bool TryTimeMajor(OpDesc op) {
    const bool is_layer = op.type == "sequence_rnn" && op.Input("Order").empty();
    if (!is_layer &&
        (op.type != "sequence_to_layout" || AttrOf<std::string>(op, "layout") != "time_major"))
      return false;
    const auto holds_batch = [&](const Slot& slot) {
      return !is_layer || slot.name == "Input" || slot.name == "H0" || slot.name == "C0";
    };
    for (const Slot& slot : op.inputs) {
      for (const std::string& name : slot.arguments) {
        const bool fits = IsRagged(name) ? IsBatched(name) : DimsOf(name).rank() == 3;
        if (holds_batch(slot) ? !fits : IsBatched(name)) return false;
      }
    }
    if (is_layer && AttrOf<bool>(op, "time_major") == IsRagged(op.Input("Input")[0])) return false;
    const auto swapped = [&](const std::string& name) {
      return Emit("transpose", {{"X", {name}}}, {{"axis", std::vector<int64_t>{1, 0, 2}}});
    };
    for (Slot& slot : op.inputs) {
      for (std::string& name : slot.arguments) {
        if (!holds_batch(slot)) continue;
        if (IsRagged(name)) {
          name = batched_[name];
          continue;
        }
        const Dims d = DimsOf(name);
        name = d[0] == 1 ? View(name, d.With(1, kUnknown))
                         : Reshape(swapped(View(name, {kUnknown, d[0], d[1] * d[2]})),
                                   d.With(1, kUnknown));
      }
    }
    Add(op);
    for (const std::string& name : op.Writes()) {
      if (!used_.contains(name)) continue;
      const Dims d = is_layer && IsRagged(name) ? Dims{1} : DimsOf(name);
      Note(name, d[0] == 1 ? name : swapped(Reshape(name, {d[0], kUnknown, d[1] * d[2]})));
    }
    return true;
  }

  // while (i < N) results[i] = op(inputs[i])
  void AddLoop(OpDesc op) {
    result_.in_loops.push_back(op.Where());
    const int body = static_cast<int>(program().blocks.size());
    program().blocks.emplace_back().parent = 0;
    const auto in_body = [&](const std::string& type, std::vector<Slot> inputs, std::string out) {
      program().blocks[body].ops.push_back(
          {BuiltInType(type), std::move(inputs), {{"Out", {out}}}});
      return out;
    };
    const std::string i =
        Emit("fill_constant", {},
             {{"shape", SizesOf({1})}, {"dtype", DataType::kInt64}, {"force_cpu", true}});
    std::string array;
    for (Slot& slot : op.inputs) {
      for (std::string& name : slot.arguments) {
        if (!IsBatched(name)) continue;
        array = Emit("unstack_to_arrays", {{"X", {View(name, Stacked(DimsOf(name)))}}});
        name = in_body("read_from_array", {{"X", {array}}, {"I", {i}}}, NewVariable(name));
      }
    }
    program().blocks[body].ops.push_back(op);
    std::map<std::string, std::string> results;
    for (const std::string& name : op.Writes()) {
      if (used_.contains(name))
        results[name] = in_body("write_to_array", {{"X", {name}}, {"I", {i}}}, NewVariable(name));
    }
    const std::vector<Slot> compared = {{"X", {i}},
                                        {"Y", {Emit("lod_array_length", {{"X", {array}}})}}};
    const std::string more = Emit("less_than", compared);
    in_body("increment", {{"X", {i}}}, i);
    in_body("less_than", compared, more);
    Emit("while", {{"Condition", {more}}}, {{"sub_block", Attribute::Block(body)}}, "StepScopes");
    for (const auto& [name, entries] : results)
      Note(name, Emit("tensor_array_to_tensor", {{"X", {entries}}}));
  }

  const UseDef& single_;
  const NameSet used_;
  std::map<std::string, std::string> batched_;  // The variable that holds each, in some shape.
  std::string examples_;                        // It has a row for each.
  Batching result_;
};

}  // namespace

Batching BatchExamples(ProgramDesc& program, const Names& batched, const Names& fetches) {
  const ProgramDesc original = program;
  const UseDef single(original);
  return Batcher(program, single, batched, fetches).Run(fetches);
}

}  // namespace lodflow
