#include "api/dynamic_rnn.h"

namespace lodflow {

RnnStep::RnnStep(Builder& builder, const Names& inputs) : b_(builder) {
  LODFLOW_CHECK(!inputs.empty(), "a dynamic RNN needs a step input");
  table_ = b_.Op("lod_rank_table", {{"X", inputs[0]}});
  length_ = b_.Op("max_sequence_len", {{"RankTable", table_}});
  step_ = Zero();
  zero_ = Zero();
  running_ = b_.Op("less_than", {{"X", step_}, {"Y", length_}}, {{"force_cpu", true}});
  for (const Var& input : inputs) {
    input_arrays_.push_back(b_.Op("lod_tensor_to_array", {{"X", input}, {"RankTable", table_}}));
  }
}

Var RnnStep::Input(int index) const {
  LODFLOW_CHECK(index >= 0 && index < std::ssize(inputs_), "there is no step input {}", index);
  return inputs_[index];
}

Var RnnStep::StaticInput(const Var& tensor) {
  Var ranked;
  b_.Outside([&] { ranked = Ranked(tensor); });
  return Shrunk(ranked);
}

Var RnnStep::Memory(const Var& initial) {
  return MemoryFrom([&] { return Ranked(initial); });
}

Var RnnStep::Memory(const Dims& row, double value, DataType dtype) {
  std::vector<int> shape = {-1};  // Fluid refuses 64-bit sizes here.
  shape.insert(shape.end(), row.begin(), row.end());
  return MemoryFrom([&] {
    const Var first = b_.Op("read_from_array", {{"X", input_arrays_[0]}, {"I", zero_}});
    return b_.Op("fill_constant_batch_size_like", {{"Input", first}},
                 {{"shape", shape}, {"value", value}, {"dtype", dtype}});
  });
}

void RnnStep::Update(const Var& memory, const Var& next) {
  const auto found = memories_.find(memory);
  LODFLOW_CHECK(found != memories_.end(), "'{}' is not a memory of this RNN", memory);
  LODFLOW_CHECK(found->second.next.empty(), "the memory '{}' is updated twice", memory);
  const LoDTensor old_shape = b_.ShapeOf(memory);
  const LoDTensor new_shape = b_.ShapeOf(next);
  LODFLOW_CHECK(
      old_shape.dtype() == new_shape.dtype() && MayEqual(old_shape.dims(), new_shape.dims()),
      "a memory of {} cannot be updated with {}", Describe(old_shape), Describe(new_shape));
  found->second.next = next;
}

void RnnStep::Output(const Var& value) {
  b_.Outside([&] { output_arrays_.push_back(b_.Local("outputs")); });
  b_.Write("write_to_array", {{"X", value}, {"I", step_}}, {{"Out", output_arrays_.back()}});
}

Var RnnStep::Zero() {
  return b_.Op("fill_constant", {},
               {{"shape", std::vector<int64_t>{1}},
                {"dtype", DataType::kInt64},
                {"value", 0.0},
                {"force_cpu", true}});
}

Var RnnStep::Shrunk(const Var& tensor) {
  return b_.Op("shrink_rnn_memory", {{"X", tensor}, {"RankTable", table_}, {"I", step_}});
}

Var RnnStep::Ranked(const Var& tensor) {
  return b_.Op("reorder_lod_tensor_by_rank", {{"X", tensor}, {"RankTable", table_}});
}

Var RnnStep::MemoryFrom(const std::function<Var()>& make_initial) {
  Var array;
  b_.Outside([&] { array = b_.Op("write_to_array", {{"X", make_initial()}, {"I", zero_}}); });
  Var memory = Shrunk(b_.Op("read_from_array", {{"X", array}, {"I", step_}}));
  memories_[memory].array = array;
  return memory;
}

void RnnStep::Run(const std::function<void(RnnStep&)>& body) {
  for (const Var& array : input_arrays_) {
    inputs_.push_back(b_.Op("read_from_array", {{"X", array}, {"I", step_}}));
  }
  body(*this);
  b_.Write("increment", {{"X", step_}}, {{"Out", step_}});
  for (const auto& [memory, state] : memories_) {
    LODFLOW_CHECK(!state.next.empty(), "the memory '{}' is never updated", memory);
    b_.Write("write_to_array", {{"X", state.next}, {"I", step_}}, {{"Out", state.array}});
  }
  b_.Write("less_than", {{"X", step_}, {"Y", length_}}, {{"Out", running_}}, {{"force_cpu", true}});
}

Names DynamicRnn(Builder& builder, const Names& inputs, const std::function<void(RnnStep&)>& body) {
  RnnStep step(builder, inputs);
  builder.While(step.running_, [&] { step.Run(body); });
  Names outputs;
  for (const Var& array : step.output_arrays_) {
    outputs.push_back(
        builder.Op("array_to_lod_tensor", {{"X", array}, {"RankTable", step.table_}}));
  }
  return outputs;
}

}  // namespace lodflow
