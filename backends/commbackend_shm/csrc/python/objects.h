// The public Python objects, torch's and ours, that stand for dtypes, reduce ops and failures.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "base/error.h"
#include "base/types.h"

namespace commbackend {

namespace nb = nanobind;

// Owns what a function of Python's C interface returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// The object is kept for the life of the process.
inline PyObject* keep(nb::object object) { return object.release().ptr(); }

inline PyObject* intern(const char* text) {
  return keep(checked(PyUnicode_InternFromString(text)));
}

// It must be called before any of the functions below.
void look_up_objects();

// Neither of these accepts any other subclass.
bool is_tensor_or_parameter(nb::handle object);
bool is_p2p_op(nb::handle object);

std::optional<DType> dtype_of(nb::handle dtype);
std::optional<ReduceOp> reduce_op_of(nb::handle op);
PyObject* object_of(ReduceOp op);
Failure::Kind kind_of(nb::handle error_type);
void set_python_error(const Failure& failure);

}  // namespace commbackend
