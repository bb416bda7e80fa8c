#include "compiler/fluid/static_rnn.h"

#include <map>

#include "compiler/analysis/properties.h"
#include "framework/analysis/blocks.h"
#include "framework/gradient.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

OpDesc ReadOp(const std::string& array, const std::string& index, const std::string& to) {
  return {"read_from_array", {{"X", {array}}, {"I", {index}}}, {{"Out", {to}}}};
}

OpDesc WriteOp(const std::string& from, const std::string& index, const std::string& array) {
  return {"write_to_array", {{"X", {from}}, {"I", {index}}}, {{"Out", {array}}}};
}

OpDesc IncrementOp(const std::string& from, double step, const std::string& to) {
  return {"increment", {{"X", {from}}}, {{"Out", {to}}}, {{"step", step}}};
}

// One `recurrent`, or one `recurrent_grad`.
class RecurrentLowering {
 public:
  RecurrentLowering(ProgramDesc& program, const OpDesc& op)
      : op_(op),
        block_(program.blocks[op.SubBlock().value()]),
        body_(op.type == "recurrent" ? op.SubBlock().value() : block_.forward),
        found_(AttrOf<Names>(op, "ex_states")),
        left_(AttrOf<Names>(op, "states")) {}

  void AppendTo(Ops& ops) {
    OpDesc loop = op_.type == "recurrent" ? Forward() : Backward();
    loop.SetAttr("sub_block", Attribute::Block(op_.SubBlock().value()));
    before_.push_back(std::move(loop));
    for (Ops* part : {&before_, &step_start_, &step_end_, &after_}) {
      for (OpDesc& made : *part) {
        made.type = BuiltInType(made.type);
        made.origin = op_.origin;
      }
    }
    block_.ops.insert(block_.ops.begin(), step_start_.begin(), step_start_.end());
    block_.ops.insert(block_.ops.end(), step_end_.begin(), step_end_.end());
    ops.insert(ops.end(), before_.begin(), before_.end());
    ops.insert(ops.end(), after_.begin(), after_.end());
  }

 private:
  // The forward and the gradient operator come to the same names.
  std::string Name(std::string_view role, size_t number = 0) const {
    return Format("@RNN@{}@{}@{}", body_, role, number);
  }

  // The block's own variable of that name.
  const std::string& Inner(const std::string& name) {
    if (block_.FindVar(name) == nullptr) block_.AddVar({name});
    return name;
  }

  OpDesc Forward() {
    const Names& inputs = op_.Input("inputs");
    Names arrays;
    for (size_t i = 0; i < inputs.size(); ++i) arrays.push_back(Name("INPUT", i));
    before_.push_back({"unstack_to_arrays", {{"X", inputs}}, {{"Out", arrays}}});

    const std::string t = Name("STEP");
    step_start_.push_back(AssignOp(Name("COUNTER"), t));
    for (size_t i = 0; i < inputs.size(); ++i) {
      step_start_.push_back(ReadOp(arrays[i], t, Inner(inputs[i])));
    }
    for (size_t i = 0; i < found_.size(); ++i) {
      before_.push_back(AssignOp(op_.Input("initial_states")[i], Name("STATE", i)));
      step_start_.push_back(AssignOp(Name("STATE", i), Inner(found_[i])));
      step_end_.push_back(AssignOp(left_[i], Name("STATE", i)));
    }
    const Names& outputs = op_.Output("outputs");
    for (size_t i = 0; i < outputs.size(); ++i) {
      step_end_.push_back(WriteOp(Inner(outputs[i]), t, Name("OUTPUT", i)));
      after_.push_back({"tensor_array_to_tensor",
                        {{"X", {Name("OUTPUT", i)}}},
                        {{"Out", {outputs[i]}}},
                        {{"use_stack", true}}});
    }
    return {"while", {{"Condition", {Count()}}}, {{"StepScopes", op_.Output("step_scopes")}}};
  }

  // Runs the counter over the steps, and returns the loop's condition.
  std::string Count() {
    const std::string counter = Name("COUNTER");
    const std::string zero = Name("ZERO");
    const std::string steps = Name("STEPS");
    const bool reverse = AttrOf<bool>(op_, "reverse");
    const OpDesc test = {reverse ? "greater_equal" : "less_than",
                         {{"X", {counter}}, {"Y", {reverse ? zero : steps}}},
                         {{"Out", {Name("MORE")}}}};
    before_.push_back(
        {"fill_constant",
         {},
         {{"Out", {zero}}},
         {{"shape", std::vector<int>{1}}, {"dtype", DataType::kInt64}, {"force_cpu", true}}});
    before_.push_back({"lod_array_length", {{"X", {Name("INPUT")}}}, {{"Out", {steps}}}});
    before_.push_back(reverse ? IncrementOp(steps, -1, counter) : AssignOp(zero, counter));
    before_.push_back(test);
    step_end_.push_back(IncrementOp(counter, reverse ? -1 : 1, counter));
    step_end_.push_back(test);
    return Name("MORE");
  }

  // Visits (position, variable, outer gradient) for each of a slot's variables that has one.
  template <class Visit>
  void ForEachGradient(const std::string& slot, const Visit& visit) const {
    const Names& variables = op_.Input(slot);
    const Names& gradients =
        slot == "outputs" ? op_.Input(GradientName(slot)) : op_.Output(GradientName(slot));
    LODFLOW_CHECK(gradients.empty() || gradients.size() == variables.size(),
                  "{} has {} variables, but its gradient has {}", slot, variables.size(),
                  gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i] != kEmptyName) visit(i, variables[i], gradients[i]);
    }
  }

  OpDesc Backward() {
    LODFLOW_CHECK(found_.size() == left_.size(), "there are {} ex_states and {} states",
                  found_.size(), left_.size());
    const std::string t = Name("STEP");
    const auto carried = [&](size_t i) { return GradientName(Name("STATE", i)); };

    // One variable may be both a result and a state.
    std::map<std::string, Names> incoming;
    ForEachGradient("outputs", [&](size_t i, const std::string& y, const std::string& dy) {
      const std::string array = GradientName(Name("OUTPUT", i));
      before_.push_back({"unstack_to_arrays", {{"X", {dy}}}, {{"Out", {array}}}});
      incoming[y].push_back(Name("ENTRY", i));
      step_start_.push_back(ReadOp(array, t, Name("ENTRY", i)));
    });
    for (size_t i = 0; i < found_.size(); ++i) {
      before_.push_back(UnsetOp(carried(i)));  // Also makes it outlive a step.
      incoming[left_[i]].push_back(carried(i));
      step_end_.push_back(SumOp({Inner(GradientName(found_[i]))}, carried(i)));
    }
    for (const auto& [name, terms] : incoming) {
      step_start_.push_back(SumOp(terms, Inner(GradientName(name))));
    }

    ForEachGradient("inputs", [&](size_t i, const std::string& x, const std::string& dx) {
      const std::string array = GradientName(Name("INPUT", i));
      step_end_.push_back(WriteOp(Inner(GradientName(x)), t, array));
      after_.push_back(
          {"unstack_to_arrays_grad", {{"X", {x}}, {"Out@GRAD", {array}}}, {{"X@GRAD", {dx}}}});
    });
    ForEachGradient("initial_states", [&](size_t i, const std::string& h, const std::string& dh) {
      after_.push_back(CompleteGradientOp(carried(i), h, dh));
    });
    ForEachGradient("parameters", [&](size_t i, const std::string& w, const std::string& dw) {
      const std::string total = GradientName(w) + Name("TOTAL", i);
      step_end_.push_back(SumOp({total, Inner(GradientName(w))}, total));
      after_.push_back(CompleteGradientOp(total, w, dw));
    });
    return {"while_grad", {{"StepScopes", op_.Input("step_scopes")}}};
  }

  const OpDesc& op_;
  BlockDesc& block_;
  int body_;  // The forward block.
  Names found_;
  Names left_;
  Ops before_;
  Ops step_start_;
  Ops step_end_;
  Ops after_;
};

void LowerRecurrentIn(ProgramDesc& program, int block) {
  Ops lowered;
  for (OpDesc& op : program.blocks[block].ops) {
    if (const std::optional<int> sub = op.SubBlock()) LowerRecurrentIn(program, *sub);
    if (op.type == "recurrent" || op.type == "recurrent_grad") {
      Within(op.Where(), [&] { RecurrentLowering(program, op).AppendTo(lowered); });
    } else {
      lowered.push_back(std::move(op));
    }
  }
  program.blocks[block].ops = std::move(lowered);
}

}  // namespace

void LowerStaticRnns(ProgramDesc& program) {
  LowerRecurrentIn(program, 0);
  DeclareVariables(program);
}

}  // namespace lodflow
