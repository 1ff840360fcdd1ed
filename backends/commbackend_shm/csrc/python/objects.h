// Reads torch's objects, and ours, without linking to libtorch, so that one build serves every
// torch.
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

// The string is kept for the life of the process.
inline PyObject* intern(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release().ptr();
}

// Comes before any of the others.
void look_up_objects();

// A contiguous CPU tensor whose memory holds its values as they are.
struct Dense {
  Span span;
  DType dtype = {};
  std::span<const int64_t> shape;  // empty if it is flat, or has no dims
  bool is_valid = false;           // not an optional, whose copies would be a tenth of a small call

  explicit operator bool() const { return is_valid; }
};

// Invalid, if `tensor` is anything else.
Dense read(nb::handle tensor, bool shape_matters = false);

// Whether a torch dispatch mode is active on this thread, or torch.jit.trace is running.
bool is_traced();

// Ours, and no subclass of it.
bool is_p2p_op(nb::handle object);

std::optional<DType> dtype_of(nb::handle dtype);
std::optional<ReduceOp> reduce_op_of(nb::handle op);
PyObject* object_of(ReduceOp op);
Failure::Kind kind_of(nb::handle error_type);
void set_python_error(const Failure& failure);

}  // namespace shm
