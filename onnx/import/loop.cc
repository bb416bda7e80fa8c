#include "onnx/import/loop.h"

namespace lodflow::onnx::importing {
namespace {

void Assign(const Value& variable, const Value& value) {
  Emitter::Current().Append("assign", {{"X", value}}, {{"Out", variable}});
}

// What is assumed of a carried value while the body is translated. At first that is the value
// itself, and it is weakened until the body bears it out.
struct Carried {
  // False if nothing had to change.
  bool Admit(const Value& next) {
    if (next == value) return false;
    LODFLOW_CHECK(next.dtype() == value.dtype(), "a carried value changes from {} to {}",
                  value.dtype(), next.dtype());
    const Dims dims = EitherShape(value.dims(), next.dims());
    if (varies && dims == value.dims()) return false;
    value = Emitter::Current().NewVariable(value.dtype(), dims);
    return varies = true;
  }

  Value value;
  bool varies = false;
};

}  // namespace

Dims EitherShape(const Dims& a, const Dims& b) {
  if (a == b) return a;
  Dims dims = a.AtLeast1D();
  LODFLOW_CHECK(dims.rank() == b.AtLeast1D().rank(),
                "a value has the shape {} and then {}, but must keep its rank", a, b);
  for (int axis = 0; axis < dims.rank(); ++axis) {
    if (dims[axis] != b.AtLeast1D()[axis]) dims[axis] = kUnknown;
  }
  return dims;
}

LoopStep Repeat(const Value& steps, const Value& starts, const Values& first,
                const LoopBody& body) {
  Emitter& emitter = Emitter::Current();
  const Value counter = emitter.NewVariable(DataType::kInt64, Dims::Scalar());
  const Value running = emitter.NewVariable(DataType::kBool, Dims::Scalar());
  const auto runs = [&](const Value& step, const Value& wanted) {
    const Value flag = wanted ? AsScalar(wanted) : Constant(DataType::kBool, 1);
    return steps ? Apply("logical_and", flag, step < AsScalar(steps)) : flag;
  };
  std::vector<Carried> carried;
  for (const Value& value : first) carried.push_back({value});
  LoopStep result;
  Values arrays;
  bool settled = false;
  const auto attempt = [&] {
    result.carried.clear();
    for (const Carried& each : carried) result.carried.push_back(each.value);
    const LoopStep step = body(counter, result.carried);
    settled = true;
    for (size_t i = 0; i < carried.size(); ++i) settled &= !carried[i].Admit(step.carried[i]);
    if (!settled) return;
    for (const Value& output : step.outputs) {
      arrays.push_back(emitter.NewVariable(output.dtype(), output.dims()));
      emitter.Append("write_to_array", {{"X", output}, {"I", counter}}, {{"Out", arrays.back()}});
    }
    // All values are read before any is replaced, since one may be another's next.
    const Value following = counter + 1;
    std::vector<std::pair<Value, Value>> updates = {{running, runs(following, step.goes_on)},
                                                    {counter, following}};
    for (size_t i = 0; i < carried.size(); ++i) {
      if (carried[i].varies) updates.emplace_back(carried[i].value, step.carried[i]);
    }
    for (auto& [variable, value] : updates) value = Emit("assign", {{"X", value}});
    for (const auto& [variable, value] : updates) Assign(variable, value);
  };
  Attribute block;
  while (!settled) block = emitter.Block(attempt);

  const Value zero = Constant(DataType::kInt64, 0);
  Assign(counter, zero);
  Assign(running, runs(zero, starts));
  for (size_t i = 0; i < carried.size(); ++i) {
    if (carried[i].varies) Assign(carried[i].value, first[i]);
  }
  emitter.Append("while", {{"Condition", running}}, {}, {{"sub_block", block}});
  for (const Value& array : arrays) {
    Dims dims = {kUnknown};
    for (const int64_t size : array.dims()) dims.push_back(size);
    result.outputs.push_back(emitter.NewVariable(array.dtype(), dims));
    emitter.Append("tensor_array_to_tensor", {{"X", array}}, {{"Out", result.outputs.back()}},
                   {{"use_stack", array.rank() > 0}});
  }
  return result;
}

}  // namespace lodflow::onnx::importing
