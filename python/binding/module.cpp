// fulmen._core: the C ABI for Python. _core.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include <algorithm>
#include <cstring>

#include "ascend.hpp"
#include "call.hpp"
#include "fmha.hpp"
#include "fulmen/fulmen.h"
#include "host_workspace.hpp"
#include "status.hpp"
#include "xla_handlers.hpp"

namespace fulmen::python {
namespace {

fulmen_pass pass_of(bool backward) { return backward ? FULMEN_BACKWARD : FULMEN_FORWARD; }

void run(const nb::dict& fields, bool backward, int32_t threads, nb::handle allocate) {
  Call(fields, pass_of(backward), threads).run(allocate);
}

nb::dict describe(const nb::dict& fields, bool backward, int32_t threads, int32_t capability) {
  return Call(fields, pass_of(backward), threads).describe(capability);
}

nb::dict describe_on_gpu(const nb::dict& fields, bool backward, int32_t ordinal) {
  Call call(fields, pass_of(backward), 0);
  call.move_to_gpu(ordinal);
  return call.describe(0);
}

nb::capsule xla_handler(bool for_gpu) {
  return {reinterpret_cast<void*>(for_gpu ? handle_on_gpu : handle_on_cpu)};
}

void precompile(const nb::dict& fields, bool backward, int32_t capability) {
  Call(fields, pass_of(backward), 0).precompile(capability);
}

nb::object build_tile_map(const nb::dict& fields, const Shape& q, const Shape& k, const Shape& v,
                          int32_t threads, nb::handle allocate) {
  return Call(fields, FULMEN_FORWARD, threads).build_tile_map(q, k, v, allocate);
}

void dropout_pattern(const nb::ndarray<uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>& kept,
                     double dropout, int64_t seed, int64_t seed_offset, int64_t head,
                     int32_t first_query, int32_t first_key) {
  const auto extent = [&](int axis) {
    return static_cast<int32_t>(std::min<size_t>(kept.shape(axis), INT32_MAX));
  };
  const fulmen_pattern pattern{.size = sizeof(fulmen_pattern),
                               .dropout = dropout,
                               .seed = static_cast<uint64_t>(seed),
                               .seed_offset = static_cast<uint64_t>(seed_offset),
                               .head = head,
                               .first_query = first_query,
                               .first_key = first_key,
                               .queries = extent(0),
                               .keys = extent(1)};
  check(fulmen_dropout_pattern(&pattern, kept.data()));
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

nb::bytes kernel_cache_folder() {
  const char* folder = nullptr;
  check(fulmen_kernel_cache_folder(&folder));
  return nb::bytes(folder);
}

void add_nvrtc_folder(const nb::bytes& folder) { check(fulmen_add_nvrtc_folder(folder.c_str())); }

void define(nb::module_& module) {
  module.def("run", run);
  module.def("describe", describe, nb::arg(), nb::arg(), nb::arg(), nb::arg() = 0);
  module.def("describe_on_gpu", describe_on_gpu);
  module.def("xla_handler", xla_handler);
  module.def("precompile", precompile);
  module.def("kernel_cache_folder", kernel_cache_folder);
  module.def("build_tile_map", build_tile_map);
  module.def("dropout_pattern", dropout_pattern, nb::arg().noconvert(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("draw_ascend_bits", draw_ascend_bits);
  module.def("move_ascend_statistics", move_ascend_statistics);
  module.def("fmha_varlen_plan", fmha_varlen_plan);
  module.def("fmha_varlen", fmha_varlen);
  module.def("free_kept_workspace", HostWorkspace::free_kept);
  module.def("version", fulmen_version);
  module.def("system_report", system_report);
  module.def("add_nvrtc_folder", add_nvrtc_folder);
}

}  // namespace
}  // namespace fulmen::python

NB_MODULE(_core, module) { fulmen::python::define(module); }
