#include "python/binding/binding.h"

NB_MODULE(_core, m) {
  using namespace lodflow;
  const nanobind::exception<Error> error(m, "Error", PyExc_RuntimeError);
  error.attr("__doc__") = "Anything that lodflow refuses or fails to do.";
  nanobind::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& caught) {
          PyErr_SetObject(static_cast<PyObject*>(type), python::ToText(caught.what()).ptr());
        }
      },
      error.ptr());
  // A tensor that some other library still refers to at exit is nothing for a user to act on.
  nanobind::set_leak_warnings(
      nanobind::cast<bool>(nanobind::module_::import_("sys").attr("flags").attr("dev_mode")));
  m.attr("version") = LODFLOW_VERSION;
  m.attr("has_cuda") = LODFLOW_CUDA_MAJOR > 0;
  python::BindProgram(m);
  python::BindTensor(m);
  python::BindModel(m);
  python::BindStreams(m);
  python::BindOnnx(m);
  python::BindTorch(m);
}
