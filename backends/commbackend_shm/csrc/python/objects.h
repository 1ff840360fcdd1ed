// Reads torch's objects, and ours, without libtorch, so that one build serves every torch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>

#include "base/error.h"
#include "base/types.h"

namespace shm {

namespace nb = nanobind;

// Owns what a function of Python's C interface returned, or throws its error.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Comes before any of the others.
void look_up_objects();

// A contiguous CPU tensor whose memory holds its values as they are.
struct Dense {
  Span span;
  DType dtype;
  std::span<const int64_t> shape;  // empty if it is flat, or has no dims
};

// Nothing, if `tensor` is anything else.
std::optional<Dense> read(nb::handle tensor, bool shape_matters = false);

std::optional<DType> dtype_of(nb::handle dtype);
std::optional<ReduceOp> reduce_op_of(nb::handle op);
Failure::Kind kind_of(nb::handle error_type);
nb::handle error_type_of(Failure::Kind kind);

}  // namespace shm
