// The C ABI's statuses as Python exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include "fulmen/fulmen.h"

namespace fulmen::python {

inline PyObject* exception_type(fulmen_status status) {
  switch (status) {
    case FULMEN_INVALID_ARGUMENT:
      return PyExc_ValueError;
    case FULMEN_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case FULMEN_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

// Call it with the GIL held, on the thread that received the status.
inline void check(fulmen_status status) {
  if (status == FULMEN_OK) return;
  PyErr_Format(exception_type(status), "%s", fulmen_last_error());
  throw nanobind::python_error();
}

}  // namespace fulmen::python
