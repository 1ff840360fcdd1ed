#include "python/objects.h"

#include <nanobind/stl/vector.h>

#include <cstring>

namespace commbackend {
namespace {

// Looked up once, and kept for the life of the process.
struct Known {
  PyObject *tensor_type, *parameter_type, *p2p_op_type;
  PyObject* dtypes[kDTypeCount];
  PyObject* reduce_ops[2 * kReduceOpCount];  // ours, then torch's
  PyObject* errors[4];                       // by Failure::Kind
} known;

template <class Code, size_t N>
std::optional<Code> code_of(PyObject* const (&objects)[N], nb::handle object, size_t period = N) {
  for (size_t index = 0; index < N; ++index) {
    if (objects[index] == object.ptr()) return Code(index % period);
  }
  return {};
}

}  // namespace

void look_up_objects() {
  const nb::object torch = nb::module_::import_("torch"),
                   ours = nb::module_::import_("commbackend");
  known.tensor_type = keep(torch.attr("Tensor"));
  known.parameter_type = keep(torch.attr("nn").attr("Parameter"));
  known.p2p_op_type = keep(ours.attr("P2POp"));
  for (size_t code = 0; code < kDTypeCount; ++code) {
    known.dtypes[code] = keep(torch.attr(kDTypes[code].name));
  }
  const nb::object their_ops = nb::module_::import_("torch.distributed").attr("ReduceOp");
  for (size_t code = 0; code < kReduceOpCount; ++code) {
    known.reduce_ops[code] = keep(ours.attr("ReduceOp").attr(kReduceOpNames[code]));
    known.reduce_ops[kReduceOpCount + code] = keep(their_ops.attr(kReduceOpNames[code]));
  }
  PyObject** error = known.errors;
  for (const char* name : {"CommError", "MismatchError", "PeerError", "CommTimeoutError"}) {
    *error++ = keep(ours.attr(name));
  }
}

bool is_tensor_or_parameter(nb::handle object) {
  return object.type().is(known.tensor_type) || object.type().is(known.parameter_type);
}

bool is_p2p_op(nb::handle object) { return object.type().is(known.p2p_op_type); }

std::optional<DType> dtype_of(nb::handle dtype) { return code_of<DType>(known.dtypes, dtype); }

std::optional<ReduceOp> reduce_op_of(nb::handle op) {
  return code_of<ReduceOp>(known.reduce_ops, op, kReduceOpCount);
}

PyObject* object_of(ReduceOp op) { return known.reduce_ops[static_cast<size_t>(op)]; }

Failure::Kind kind_of(nb::handle error_type) {
  return code_of<Failure::Kind>(known.errors, error_type).value_or(Failure::Kind::kOther);
}

void set_python_error(const Failure& failure) {
  // The text may have been cut short in the middle of a character.
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(failure.what(), std::strlen(failure.what()), "replace"));
  const nb::handle type = known.errors[static_cast<size_t>(failure.kind)];
  PyErr_SetObject(type.ptr(), type(text, failure.ranks).ptr());
}

}  // namespace commbackend
