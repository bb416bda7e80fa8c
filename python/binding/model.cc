#include "api/model.h"

#include <nanobind/stl/tuple.h>

#include <atomic>

#include "platform/support/nvidia_libraries.h"
#include "python/binding/binding.h"
#include "python/binding/interrupts.h"

namespace lodflow::python {
namespace {

struct Counter {
  std::atomic<int64_t> value = 0;
};

using Tensors = std::vector<LoDTensor>;
using Setting = std::optional<double>;

Tensors Run(const Function& function, const Batch& feeds, Counter* runs) {
  Tensors results;
  Interruptibly([&] {
    function.Run(feeds, results);
    if (runs != nullptr) ++runs->value;
  });
  return results;
}

Tensors Accumulate(const Function& function, const std::vector<Batch>& batches, Counter& runs) {
  Tensors results;
  Interruptibly([&] {
    function.Accumulate(batches, results);
    ++runs.value;
  });
  return results;
}

void LoadCheckpoint(Model& model, const Path& file, const nb::callable& check) {
  const GilRelease released;
  model.LoadCheckpoint(file, [&](const std::string& position, const Names& optimizers) {
    const nb::gil_scoped_acquire acquired;
    check(nb::bytes(position.data(), position.size()), optimizers);
  });
}

// The tensors are the model's own, which Python may only read.
std::tuple<Batch, uint64_t, uint64_t> State(const Model& model) {
  ModelState state = model.State();
  return {std::move(state.tensors), state.seed, state.random_runs};
}

void SetState(Model& model, const Batch& tensors, uint64_t seed, uint64_t random_runs) {
  model.SetState({tensors, seed, random_runs});
}

}  // namespace

// A run may want the GIL while it has the model, so nothing may wait for the model with the GIL.
void BindModel(nb::module_& m) {
  m.def("set_nvidia_folders", &SetNvidiaFolders);
  nb::class_<Options>(m, "Options")
      .def(
          "__init__",
          [](Options* self, std::string_view place, int threads, bool tf32, bool optimize,
             uint64_t seed, bool results_on_device, bool distributed, std::string_view precision) {
            new (self) Options{.place = Place::Parse(place),
                               .threads = threads,
                               .tf32 = tf32,
                               .optimize = optimize,
                               .seed = seed,
                               .results_on_device = results_on_device,
                               .should_stop = ShouldStop,
                               .distributed = distributed};
            self->SetPrecision(precision);
          },
          nb::arg("place"), nb::arg("threads"), nb::arg("tf32"), nb::arg("optimize"),
          nb::arg("seed"), nb::arg("results_on_device"), nb::arg("distributed"),
          nb::arg("precision") = "float32");

  nb::class_<ParameterGroup>(m, "ParameterGroup")
      .def(nb::init<Names, Setting, Setting>(), nb::arg("parameters"), nb::arg("factor").none(),
           nb::arg("weight_decay").none());
  nb::class_<Optimizer>(m, "Optimizer")
      .def(nb::init<std::string, double, double, Names, Setting, Setting, Setting, Setting,
                    std::vector<ParameterGroup>, bool>(),
           nb::arg("type"), nb::arg("learning_rate"), nb::arg("clip_norm"), nb::arg("frozen"),
           nb::arg("weight_decay").none(), nb::arg("beta1").none(), nb::arg("beta2").none(),
           nb::arg("epsilon").none(), nb::arg("groups"), nb::arg("assume_separable"));
  m.attr("gradient_norm") = kGradientNorm;

  nb::class_<Counter>(m, "Counter")
      .def(nb::init<>())
      .def_prop_rw(
          "value", [](const Counter& counter) { return counter.value.load(); },
          [](Counter& counter, int64_t value) { counter.value = value; });

  nb::class_<Function>(m, "Function")
      .def_prop_ro("fetches", &Function::fetches)
      .def("run", Run, nb::arg("feeds"), nb::arg("runs").none())
      .def("accumulate", Accumulate)
      .def("learning_rate", &Function::learning_rate, WithoutGil())
      .def("set_learning_rate", &Function::SetLearningRate, WithoutGil());

  nb::class_<Model>(m, "Model")
      .def(nb::init<ProgramDesc, const Options&>(), WithoutGil())
      .def_static("load", &Model::Load, WithoutGil())
      .def_prop_ro("program", &Model::program)
      .def_prop_ro("place", [](const Model& model) { return ToString(model.place()); })
      .def_prop_ro("rank", &Model::rank)
      .def_prop_ro("num_ranks", &Model::num_ranks)
      .def("run", &Model::Run, WithoutGil())
      .def("evaluate", &Model::Evaluate, WithoutGil())
      .def("differentiate", &Model::Differentiate, WithoutGil())
      .def("split", &Model::Split, WithoutGil())
      .def("minimize", &Model::Minimize, WithoutGil())
      .def("run_startup",
           [](Model& model, const ProgramDesc& startup) {
             Interruptibly([&] { model.RunStartup(startup); });
           })
      .def("load_parameters", &Model::LoadParameters, WithoutGil())
      .def("parameter", &Model::Parameter, WithoutGil())
      .def("set_parameters", &Model::SetParameters, WithoutGil())
      .def(
          "save", [](const Model& model, const Path& path) { model.Save(path, LayoutFor(path)); },
          WithoutGil())
      .def(
          "export",
          [](const Model& model, const Path& path, const Names& feeds, const Names& fetches) {
            model.Export(path, feeds, fetches, LayoutFor(path));
          },
          WithoutGil())
      .def("state", State, WithoutGil())
      .def("set_state", SetState, WithoutGil())
      .def("save_checkpoint", &Model::SaveCheckpoint, WithoutGil())
      .def("load_checkpoint", LoadCheckpoint);
}

}  // namespace lodflow::python
