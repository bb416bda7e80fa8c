#include <algorithm>
#include <utility>

#include "api/dynamic_rnn.h"
#include "api/loading/lineage.h"
#include "api/losses.h"
#include "compiler/likely_request.h"
#include "compiler/passes/pruning.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/state.h"
#include "framework/analysis/suggestion.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "framework/io/program_io.h"
#include "framework/registry.h"
#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

using Slots = std::map<std::string, Names>;
using Attributes = std::map<std::string, Attribute>;

// Fluid's attributes are mostly 32 bits wide, and it refuses wider ones.
Attribute Narrowest(const Sizes& values) {
  const bool fit = std::ranges::all_of(values, [](int64_t v) { return std::in_range<int>(v); });
  return fit ? Attribute(std::vector<int>(values.begin(), values.end())) : Attribute(values);
}

// The forward operators, for a framework that holds the parameters.
ProgramDesc AsLayer(ProgramDesc program) {
  RemoveBackward(program);
  ForEachOp(program, 0, [&](int block, const OpDesc& op) {
    for (const std::string& name : op.IsFeedOrFetch() ? Names() : op.Writes()) {
      LODFLOW_CHECK(!FindVar(program, block, name)->IsParameter(),
                    "{} changes the parameter '{}', which in a layer only PyTorch may do",
                    op.Where(), name);
    }
  });
  return program;
}

// Adds a view of a variable through which no gradient flows, and returns its name.
std::string AddDetached(ProgramDesc& program, const std::string& name) {
  BlockDesc& block = program.blocks[0];
  VarDesc view = {name + "@DETACHED"};
  view.stop_gradient = true;
  block.ops.push_back(AssignOp(name, view.name));
  return block.AddVar(view).name;
}

// The inputs and parameters that some results are computed from, among other variables.
Names SourcesOf(const ProgramDesc& program, Names results) {
  const NameSet reads = AccessOfBlock(EvalProgram(program, {}, results), 0).reads;
  results.insert(results.end(), reads.begin(), reads.end());
  return results;
}

bool IsRandom(const ProgramDesc& program) {
  bool random = false;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    random |= !op.IsFeedOrFetch() && Instantiate(op)->IsRandom();
  });
  return random;
}

std::vector<LoopReport> ExplainLoops(ProgramDesc program, const Names& fetches, bool optimize) {
  Verify(program);
  std::vector<LoopReport> reports = Compile(program, LikelyRequest(program, fetches)).loops;
  if (optimize) return reports;
  for (LoopReport& report : reports)
    report = {.origin = report.origin, .obstacle = "the option `optimize` is off"};
  return reports;
}

void BindSchemas(nb::module_& m) {
  nb::class_<Attribute>(m, "Attribute")
      .def(nb::init<bool>())
      .def(nb::init<int>())
      .def(nb::init<int64_t>())
      .def(nb::init<double>())
      .def(nb::init<std::string>())
      .def("__init__",
           [](Attribute* self, const Sizes& values) { new (self) Attribute(Narrowest(values)); })
      .def(nb::init<std::vector<double>>())
      .def(nb::init<Names>())
      .def_static("of_dtype", [](std::string_view name) { return Attribute(ParseDataType(name)); })
      .def_prop_ro("is_list", &Attribute::IsList)
      .def_prop_ro("is_bool",
                   [](const Attribute& a) { return a.type == Attribute::Type::kBoolean; })
      .def_ro("integers", &Attribute::integers)
      .def_ro("reals", &Attribute::reals)
      .def_ro("strings", &Attribute::strings);

  using Slot = Schema::SlotSpec;
  nb::class_<Slot>(m, "SlotSpec")
      .def_ro("name", &Slot::name)
      .def_ro("doc", &Slot::doc)
      .def_ro("is_output", &Slot::is_output)
      .def_prop_ro("is_optional", [](const Slot& slot) { return slot.Is(kOptional); })
      .def_prop_ro("is_state", [](const Slot& slot) { return slot.state_of >= 0; })
      .def_prop_ro("is_list", [](const Slot& slot) { return slot.Is(kList); })
      .def_prop_ro("is_summary", [](const Slot& slot) { return slot.Is(kSummary); });
  nb::class_<Schema::AttrSpec>(m, "AttrSpec")
      .def_ro("name", &Schema::AttrSpec::name)
      .def_ro("doc", &Schema::AttrSpec::doc)
      .def_ro("fallback", &Schema::AttrSpec::fallback);

  m.def("operator_types", OperatorTypes);
  m.def("operator_doc", [](std::string_view type) { return OperatorInfo(type).doc; });
  m.def("operator_slots", [](std::string_view type) { return OperatorInfo(type).schema().slots; });
  m.def("operator_attrs", [](std::string_view type) { return OperatorInfo(type).schema().attrs; });
  m.def("load_plugin", [](const Path& path) { LoadPlugin(path); });
}

nb::bytes ToBytes(const ProgramDesc& program) {
  const std::string bytes = SerializeProgram(program);
  return nb::bytes(bytes.data(), bytes.size());
}

// With float64 in place of float32, in the declarations and in attributes such as `out_dtype`.
ProgramDesc InFloat64(ProgramDesc program) {
  for (BlockDesc& block : program.blocks) {
    for (VarDesc& var : block.TakeVars()) {
      if (var.dtype == DataType::kFloat32) var.dtype = DataType::kFloat64;
      block.AddVar(std::move(var));
    }
    for (OpDesc& op : block.ops) {
      if (op.IsFeedOrFetch()) continue;
      const Schema schema = OperatorInfo(op.type).schema();
      for (const Schema::AttrSpec& spec : schema.attrs) {
        const Attribute* given = op.FindAttr(spec.name);
        const std::optional<Attribute> value = given != nullptr ? *given : spec.fallback;
        if (spec.name.ends_with("dtype") && value == Attribute(DataType::kFloat32))
          op.SetAttr(spec.name, DataType::kFloat64);
      }
    }
  }
  return program;
}

void BindDescriptions(nb::module_& m) {
  nb::class_<VarDesc>(m, "VarDesc")
      .def_ro("name", &VarDesc::name)
      .def_prop_ro("dtype", [](const VarDesc& var) { return ToString(var.dtype); })
      .def_prop_ro("shape", [](const VarDesc& var) { return ToSizes(var.dims); })
      .def_ro("lod_level", &VarDesc::lod_level)
      .def_ro("stop_gradient", &VarDesc::stop_gradient);

  nb::class_<LoopReport>(m, "LoopReport")
      .def_prop_ro("path", [](const LoopReport& report) { return static_cast<int>(report.path); })
      .def_prop_ro("block", [](const LoopReport& report) { return report.origin.block; })
      .def_prop_ro("index", [](const LoopReport& report) { return report.origin.index; })
      .def_ro("obstacle", &LoopReport::obstacle)
      .def("__str__", [](const LoopReport& report) { return ToString(report); });

  using Self = const ProgramDesc&;
  nb::class_<ProgramDesc>(m, "ProgramDesc")
      .def_static("read", ReadProgram)
      .def_static("from_bytes",
                  [](const nb::bytes& b) {
                    return ParseProgram({b.c_str(), b.size()});
                  })
      .def("to_bytes", ToBytes)
      .def("text", ProgramText)
      .def("inputs", InputsOf)
      .def("outputs", &ProgramDesc::Fetches)
      .def("parameters", &ProgramDesc::Parameters)
      .def("find_tensor",
           [](Self self, const std::string& name) -> std::optional<VarDesc> {
             for (const BlockDesc& block : self.blocks) {
               const VarDesc* var = block.FindVar(name);
               if (var != nullptr && var->kind == VarDesc::Kind::kTensor) return *var;
             }
             return std::nullopt;
           })
      .def("has_variable_of",
           [](Self self, const Builder& source, const std::string& name) {
             return HasVariableOf(self, source.program(), name);
           })
      .def("in_float64", InFloat64)
      .def("in_eval_mode", InEvalMode)
      .def("as_layer", AsLayer)
      .def("add_detached", AddDetached)
      .def("sources_of", SourcesOf)
      .def("explain_loops", ExplainLoops)
      .def("is_random", IsRandom);
  m.def("suggestion", nb::overload_cast<std::string_view, const Names&>(Suggestion));
}

Builder::Arguments ToArguments(const Slots& slots) {
  Builder::Arguments arguments;
  for (const auto& [slot, names] : slots) arguments.emplace_back(slot, names);
  return arguments;
}

// The parameters to which an operator would write back, by output slot.
std::map<std::string, Var> StateOutputs(const Builder& builder, const std::string& type,
                                        const Slots& inputs, const Slots& outputs,
                                        const Attributes& attrs) {
  OpDesc op = {.type = type, .attrs = {attrs.begin(), attrs.end()}};
  for (const auto& [slot, names] : inputs) op.SetInput(slot, names);
  for (const auto& [slot, names] : outputs) op.SetOutput(slot, names);
  return Within(type, [&] { return StateOf(builder.program(), 0, op); });
}

std::optional<VarDesc> Describe(Builder& builder, const Var& variable) {
  try {
    const LoDTensor like = builder.ShapeOf(variable);
    return VarDesc{variable, VarDesc::Kind::kTensor, like.dtype(), like.dims(), like.NumLevels()};
  } catch (const Error&) {
    return std::nullopt;  // An array, a rank table, or an output that was left unset.
  }
}

void BindBuilder(nb::module_& m) {
  nb::class_<Builder>(m, "Builder")
      .def(nb::init<>())
      .def(nb::init<ProgramDesc, ProgramDesc>())
      .def("program", &Builder::program, nb::rv_policy::copy)
      .def("startup", &Builder::startup, nb::rv_policy::copy)
      .def("input", [](Builder& b, const Var& name, const Sizes& shape, std::string_view dtype,
                       int levels) { b.Input(name, Dims(shape), levels, ParseDataType(dtype)); })
      .def("parameter",
           [](Builder& b, const Var& name, const Sizes& shape, std::string_view dtype,
              const std::string& type, const Attributes& attrs) {
             b.Parameter(name, Dims(shape), {type, {attrs.begin(), attrs.end()}},
                         ParseDataType(dtype));
           })
      .def("observe", &Builder::Observe)
      .def("local", &Builder::Local)
      .def("stop_gradient", &Builder::StopGradient)
      .def("fetch", &Builder::Fetch)
      .def("describe", Describe)
      .def("write",
           [](Builder& b, const std::string& type, const Slots& inputs, const Slots& outputs,
              const Attributes& attrs) {
             b.Write(type, ToArguments(inputs), ToArguments(outputs), {attrs.begin(), attrs.end()});
           })
      .def("cross_entropy", CrossEntropy)
      .def("state_of", StateOutputs)
      .def("block", &Builder::Block)
      .def("dynamic_rnn",
           [](Builder& b, const Names& inputs, const std::function<void(RnnStep*)>& body) {
             return DynamicRnn(b, inputs, [&](RnnStep& step) { body(&step); });
           });

  nb::class_<RnnStep>(m, "RnnStep")
      .def("input", &RnnStep::Input)
      .def("static_input", &RnnStep::StaticInput)
      .def("memory", [](RnnStep& step, const Var& initial) { return step.Memory(initial); })
      .def("zero_memory",
           [](RnnStep& step, int64_t width, std::string_view dtype) {
             return step.Memory({width}, 0.0, ParseDataType(dtype));
           })
      .def("update", &RnnStep::Update)
      .def("output", &RnnStep::Output);
}

}  // namespace

void BindProgram(nb::module_& m) {
  BindSchemas(m);
  BindDescriptions(m);
  BindBuilder(m);
}

}  // namespace lodflow::python
