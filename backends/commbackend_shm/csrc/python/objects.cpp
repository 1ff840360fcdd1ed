#include "python/objects.h"

#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>

#include "python/libtorch.h"

namespace shm {
namespace {

// Looked up once, and kept for the life of the process.
struct Known {
  PyObject *tensor_type, *parameter_type, *p2p_op_type, *dispatch_mode_count, *is_tracing;
  PyObject* dtypes[kDTypeCount];
  PyObject* reduce_ops[2 * kReduceOpCount];  // ours, then torch's
  PyObject* errors[4];                       // by Failure::Kind

  const LibTorch* lib;  // if it is null, Python is asked
  int32_t cpu, strided;
  std::array<std::optional<DType>, 64> dtype_by_code;
} known;

template <class Code, size_t N>
std::optional<Code> code_of(PyObject* const (&objects)[N], nb::handle object, size_t period = N) {
  for (size_t index = 0; index < N; ++index) {
    if (objects[index] == object.ptr()) return Code(index % period);
  }
  return {};
}

bool read_from_library(nb::handle tensor, Dense& dense) {
  const LibTorch& lib = *known.lib;
  const LibTorch::Handle handle = lib.handle(tensor);
  int32_t device, layout, code;
  int64_t dims, count = 1;
  const int64_t *sizes, *strides;
  if (lib.device_type(handle, &device) || device != known.cpu || lib.layout(handle, &layout) ||
      layout != known.strided || lib.dtype(handle, &code) ||
      static_cast<size_t>(code) >= known.dtype_by_code.size() || !known.dtype_by_code[code] ||
      lib.dim(handle, &dims) || lib.sizes(handle, &sizes) || lib.strides(handle, &strides) ||
      lib.data(handle, &dense.span.data) || lib.is_neg(handle)) {
    return false;
  }
  bool contiguous = true;
  for (int64_t dim = dims - 1; dim >= 0; --dim) {
    contiguous &= sizes[dim] == 1 || strides[dim] == count;
    count *= sizes[dim];
  }
  dense.dtype = *known.dtype_by_code[code];
  dense.span.size = count * size_of(dense.dtype);
  dense.shape = {sizes, dims > 1 ? static_cast<size_t>(dims) : 0};
  return (contiguous || !count) && (dense.dtype < DType::kComplex64 || !lib.is_conj(handle));
}

// Several times slower, and blind to shapes: `flat_only` refuses a tensor whose shape matters.
bool read_from_python(nb::handle tensor, Dense& dense, bool flat_only) try {
  const auto says = [&](const char* method) { return nb::cast<bool>(tensor.attr(method)()); };
  const std::optional<DType> dtype = dtype_of(tensor.attr("dtype"));
  if (!dtype || !nb::cast<bool>(tensor.attr("is_cpu")) ||
      nb::cast<bool>(tensor.attr("is_nested")) || !says("is_contiguous") || says("is_neg") ||
      (*dtype >= DType::kComplex64 && says("is_conj")) ||
      (flat_only && nb::cast<int>(tensor.attr("ndim")) > 1)) {
    return false;
  }
  const auto address = nb::cast<uintptr_t>(tensor.attr("data_ptr")());
  dense = {{reinterpret_cast<byte*>(address), nb::cast<size_t>(tensor.attr("nbytes"))}, *dtype, {}};
  return true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return false;  // it is sparse, or has no storage
}

// A view of a storage that was resized to nothing has its offset for an address. Real addresses are
// mostly far above any offset, which saves asking.
bool is_freed(nb::handle tensor, const Dense& dense) {
  const uint64_t address = reinterpret_cast<uintptr_t>(dense.span.data);
  if (address >= uint64_t{1} << 38 || !dense.span.size) return false;
  return !address ||
         address == nb::cast<uint64_t>(tensor.attr("storage_offset")()) * size_of(dense.dtype);
}

// The library's numbers for things are learnt from samples.
void learn_codes(nb::handle torch) {
  for (size_t code = 0; code < kDTypeCount; ++code) {
    const nb::object sample = torch.attr("empty")(
        1, nb::arg("dtype") = nb::handle(known.dtypes[code]), nb::arg("device") = "cpu");
    const LibTorch::Handle handle = known.lib->handle(sample);
    int32_t theirs = -1;
    known.lib->dtype(handle, &theirs);
    known.lib->device_type(handle, &known.cpu);
    known.lib->layout(handle, &known.strided);
    known.dtype_by_code.at(theirs) = DType(code);
  }
}

}  // namespace

void look_up_objects() {
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  const nb::object torch = nb::module_::import_("torch"),
                   ours = nb::module_::import_("commbackend");
  const nb::object tensor = torch.attr("Tensor");
  known.tensor_type = keep(tensor);
  known.parameter_type = keep(torch.attr("nn").attr("Parameter"));
  known.p2p_op_type = keep(ours.attr("P2POp"));
  known.dispatch_mode_count = keep(torch.attr("_C").attr("_len_torch_dispatch_stack"));
  known.is_tracing = keep(nb::getattr(torch.attr("_C"), "_is_tracing", nb::none()));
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
  if ((known.lib = LibTorch::find(torch))) learn_codes(torch);
}

Dense read(nb::handle tensor, bool shape_matters) {
  Dense dense;
  PyObject* const type = tensor.type().ptr();
  dense.is_valid = (type == known.tensor_type || type == known.parameter_type) &&
                   (known.lib ? read_from_library(tensor, dense)
                              : read_from_python(tensor, dense, shape_matters)) &&
                   !is_freed(tensor, dense);
  return dense;
}

bool is_traced() {
  const auto ask = [](nb::handle question) { return !question.is_none() && nb::bool_(question()); };
  const LibTorch* const lib = known.lib;
  return (lib ? lib->dispatch_mode_count() != 0 : ask(known.dispatch_mode_count)) ||
         (lib && lib->tracing_state ? lib->tracing_state() != nullptr : ask(known.is_tracing));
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

}  // namespace shm
