// fulmen._core: the C ABI for Python. _core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <cstring>

#include "call.hpp"
#include "fulmen/fulmen.h"
#include "status.hpp"

namespace fulmen::python {
namespace {

void run(const nb::tuple& operands, const nb::tuple& indices, const Band& band,
         std::optional<double> scale, bool deterministic, int32_t threads, nb::handle status,
         nb::handle allocate) {
  Call(operands, indices, band, scale, deterministic, threads).run(status, allocate);
}

nb::dict describe(const nb::tuple& operands, const nb::tuple& indices, const Band& band,
                  std::optional<double> scale, bool deterministic, int32_t threads) {
  return Call(operands, indices, band, scale, deterministic, threads).describe();
}

// The report holds paths, which need not be UTF-8.
nb::object system_report() {
  const char* report = nullptr;
  check(fulmen_system_report(&report));
  PyObject* text =
      PyUnicode_DecodeUTF8(report, static_cast<Py_ssize_t>(std::strlen(report)), "replace");
  if (text == nullptr) throw nb::python_error();
  return nb::steal(text);
}

void add_nvrtc_folder(const nb::bytes& folder) { check(fulmen_add_nvrtc_folder(folder.c_str())); }

void define(nb::module_& module) {
  using nb::arg;
  module.def("run", run, arg(), arg(), arg(), arg().none(), arg(), arg(), arg().none(), arg());
  module.def("describe", describe, arg(), arg(), arg(), arg().none(), arg(), arg());
  module.def("version", fulmen_version);
  module.def("system_report", system_report);
  module.def("add_nvrtc_folder", add_nvrtc_folder);
}

}  // namespace
}  // namespace fulmen::python

NB_MODULE(_core, module) { fulmen::python::define(module); }
