// What lodflow.onnx needs. A frame of a small model takes tens of microseconds, so a call goes from
// NumPy's arrays to NumPy's arrays in one step.
#include <nanobind/stl/tuple.h>

#include "api/model.h"
#include "onnx/import/import.h"
#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

// A size, the name of one that varies, or None.
using DeclaredSize = std::optional<std::variant<int64_t, std::string>>;
using Declaration = std::tuple<std::string, std::string, std::vector<DeclaredSize>>;

std::vector<Declaration> Declarations(const std::vector<onnx::ValueInfo>& values) {
  std::vector<Declaration> declarations;
  for (const onnx::ValueInfo& value : values) {
    std::vector<DeclaredSize> shape;
    for (const auto& [size, name] : value.shape.value_or(std::vector<onnx::ValueInfo::Axis>())) {
      DeclaredSize& declared = shape.emplace_back();
      if (!name.empty()) declared = name;
      if (size != kUnknown) declared = size;
    }
    declarations.emplace_back(value.name, onnx::OnnxTypeName(onnx::ToOnnxCode(*value.dtype)),
                              shape);
  }
  return declarations;
}

// It takes the program and the weights, which are then not copied.
Model ModelOf(onnx::Imported& imported, const Options& options) {
  Model model(std::move(imported.program), options);
  model.SetParameters(std::move(imported.parameters));
  return model;
}

nb::list RunArrays(const Function& function, const std::map<std::string, ReadOnlyArray>& arrays) {
  Batch feeds;
  for (const auto& [name, array] : arrays) feeds.emplace(name, ViewOf(array));
  std::vector<LoDTensor> results;
  Interruptibly([&] { function.Run(feeds, results); });
  nb::list list;
  for (LoDTensor& result : results) list.append(ToNumpy(std::move(result)));
  return list;
}

}  // namespace

void BindOnnx(nb::module_& m) {
  using Self = const onnx::Imported&;
  nb::class_<onnx::Imported>(m, "ImportedOnnx")
      .def_static("read", onnx::Import, WithoutGil())
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    std::string copy(bytes.c_str(), bytes.size());
                    const GilRelease released;
                    return onnx::ImportBytes(std::move(copy));
                  })
      .def("into_model", ModelOf, WithoutGil())
      .def("inputs", [](Self self) { return Declarations(self.description.graph.inputs); })
      .def("outputs", [](Self self) { return Declarations(self.description.graph.outputs); })
      .def("about", [](Self self) {
        const onnx::ModelFile& file = self.description;
        nb::dict metadata;
        for (const auto& [key, value] : file.metadata) metadata[ToText(key)] = ToText(value);
        return std::tuple(ToText(file.producer), file.version, metadata);
      });
  m.def("onnx_operators", onnx::ImportedOperators);
  m.def(
      "run_arrays", RunArrays,
      nb::sig("def run_arrays(function: Function, arrays: collections.abc.Mapping[str, object], /)"
              " -> list[numpy.typing.NDArray[typing.Any]]"));
}

}  // namespace lodflow::python
