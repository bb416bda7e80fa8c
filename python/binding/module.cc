#include "python/binding/binding.h"

NB_MODULE(_core, m) {
  using namespace lodflow;
  const nanobind::exception<Error> error(m, "Error", PyExc_RuntimeError);
  error.attr("__doc__") = "Anything that lodflow refuses or fails to do.";
  m.attr("version") = LODFLOW_VERSION;
  python::BindProgram(m);
  python::BindTensor(m);
  python::BindModel(m);
}
