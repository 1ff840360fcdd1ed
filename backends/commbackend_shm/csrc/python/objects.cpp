#include "python/objects.h"

#include <bit>
#include <cstring>

namespace shm {
namespace {

// The parts of DLPack's C interface (version 1) that are used here.
namespace dlpack {

struct Tensor {
  byte* data;
  int32_t device_type, device_id, ndim;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  void* previous;
  void* other_functions[3];
  int (*view)(void* object, Tensor* out);
};

constexpr int32_t kCpu = 1;

std::optional<DType> dtype_of(const Tensor& tensor) {
  enum { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };
  const auto nth = [&](DType first, int first_bits) {
    return DType(static_cast<int>(first) + __builtin_ctz(tensor.bits / first_bits));
  };
  if (tensor.lanes != 1 || tensor.bits < 8) return {};
  switch (tensor.type_code) {
    case kInt:
      return nth(DType::kInt8, 8);
    case kUInt:
      return nth(DType::kUInt8, 8);
    case kFloat:
      return tensor.bits == 16 ? DType::kFloat16 : nth(DType::kFloat32, 32);
    case kBFloat:
      return DType::kBFloat16;
    case kComplex:
      return tensor.bits < 64 ? std::optional<DType>() : nth(DType::kComplex64, 64);
    case kBool:
      return DType::kBool;
    default:
      return {};
  }
}

}  // namespace dlpack

// Asking a tensor `is_neg()` gives up the GIL, and costs a fifth of a small all-reduce. So the bit
// behind it is read where it lies. Nothing about torch's layout is assumed: the place is found by
// flipping the flag of a sample tensor, and if that shows no single bit, the tensor is asked.
struct NegativeBit {
  size_t pointer_word, flags_word;  // in the Python object, and in the C++ object that it points to
  uint64_t mask;

  static uint64_t word(const void* object, size_t index) {
    uint64_t value;
    std::memcpy(&value, static_cast<const byte*>(object) + index * sizeof(value), sizeof(value));
    return value;
  }

  uint64_t flags(nb::handle tensor) const {
    return word(reinterpret_cast<const void*>(word(tensor.ptr(), pointer_word)), flags_word);
  }

  static std::optional<NegativeBit> find(nb::handle torch) {
    constexpr size_t kMostWords = 32;
    const nb::object sample = torch.attr("empty")(1, nb::arg("device") = "cpu");
    const nb::object set_neg = nb::getattr(torch.attr("_C"), "_set_neg", nb::none());
    const size_t words = Py_TYPE(sample.ptr())->tp_basicsize / sizeof(uint64_t);
    const auto address = nb::cast<uint64_t>(sample.attr("_cdata"));
    NegativeBit bit{};
    while (bit.pointer_word < words && word(sample.ptr(), bit.pointer_word) != address) {
      ++bit.pointer_word;
    }
    if (bit.pointer_word == words || set_neg.is_none()) return {};
    for (; bit.flags_word < kMostWords; ++bit.flags_word) {
      set_neg(sample, true);
      const uint64_t on = bit.flags(sample);
      set_neg(sample, false);
      if (!(bit.mask = on ^ bit.flags(sample))) continue;
      if (std::has_single_bit(bit.mask) && (on & bit.mask)) return bit;
      break;
    }
    return {};
  }
};

// Looked up once, and kept for the life of the process.
struct Known {
  PyObject *tensor_type, *parameter_type, *is_neg, *is_conj;
  PyObject* dtypes[kDTypeCount];
  PyObject* reduce_ops[2 * kReduceOpCount];  // ours, then torch's
  PyObject* errors[4];                       // by Failure::Kind
  const dlpack::ExchangeApi* exchange;       // null on a torch that lacks it
  std::optional<NegativeBit> negative_bit;
} known;

template <class Code, size_t N>
std::optional<Code> code_of(PyObject* const (&objects)[N], nb::handle object, size_t period = N) {
  for (size_t index = 0; index < N; ++index) {
    if (objects[index] == object.ptr()) return Code(index % period);
  }
  return {};
}

std::optional<Dense> read_by_exchange(nb::handle tensor) {
  dlpack::Tensor view;
  if (known.exchange->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return {};
  }
  const std::optional<DType> dtype = dlpack::dtype_of(view);
  if (view.device_type != dlpack::kCpu || !dtype) return {};
  int64_t count = 1;
  bool contiguous = true;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    contiguous &= view.shape[dim] == 1 || !view.strides || view.strides[dim] == count;
    count *= view.shape[dim];
  }
  if (count && !contiguous) return {};
  return Dense{{view.data + view.byte_offset, count * size_of(*dtype)},
               *dtype,
               {view.shape, view.ndim > 1 ? static_cast<size_t>(view.ndim) : 0}};
}

// Several times slower, and blind to shapes: `flat_only` refuses a tensor whose shape matters.
std::optional<Dense> read_by_attributes(nb::handle tensor, bool flat_only) try {
  const std::optional<DType> dtype = dtype_of(tensor.attr("dtype"));
  if (!dtype || !nb::cast<bool>(tensor.attr("is_cpu")) ||
      nb::cast<bool>(tensor.attr("is_nested")) || !nb::cast<bool>(tensor.attr("is_contiguous")()) ||
      (flat_only && nb::cast<int>(tensor.attr("ndim")) > 1)) {
    return {};
  }
  const auto address = nb::cast<uintptr_t>(tensor.attr("data_ptr")());
  return Dense{
      {reinterpret_cast<byte*>(address), nb::cast<size_t>(tensor.attr("nbytes"))}, *dtype, {}};
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return {};  // it is sparse, or has no storage
}

// A view of a storage that was resized to nothing has its offset for an address. Real addresses are
// mostly far above any offset, which saves asking.
bool is_freed(nb::handle tensor, const Dense& dense) {
  const uint64_t address = reinterpret_cast<uintptr_t>(dense.span.data);
  if (address >= uint64_t{1} << 38 || !dense.span.size) return false;
  return !address ||
         address == nb::cast<uint64_t>(tensor.attr("storage_offset")()) * size_of(dense.dtype);
}

bool says_no(PyObject* method, nb::handle tensor) {
  return checked(PyObject_CallOneArg(method, tensor.ptr())).ptr() == Py_False;
}

}  // namespace

void look_up_objects() {
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  const nb::object torch = nb::module_::import_("torch"),
                   ours = nb::module_::import_("commbackend");
  const nb::object tensor = torch.attr("Tensor");
  known.tensor_type = keep(tensor);
  known.parameter_type = keep(torch.attr("nn").attr("Parameter"));
  known.is_neg = keep(tensor.attr("is_neg"));
  known.is_conj = keep(tensor.attr("is_conj"));
  known.negative_bit = NegativeBit::find(torch);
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
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->view) known.exchange = api;
  }
}

std::optional<Dense> read(nb::handle tensor, bool shape_matters) {
  PyObject* const type = tensor.type().ptr();
  if (type != known.tensor_type && type != known.parameter_type) return {};
  const std::optional<Dense> dense =
      known.exchange ? read_by_exchange(tensor) : read_by_attributes(tensor, shape_matters);
  if (!dense || is_freed(tensor, *dense)) return {};
  const auto& bit = known.negative_bit;
  if (bit ? bit->flags(tensor) & bit->mask : !says_no(known.is_neg, tensor)) return {};
  const bool complex = dense->dtype >= DType::kComplex64;
  return !complex || says_no(known.is_conj, tensor) ? dense : std::nullopt;
}

std::optional<DType> dtype_of(nb::handle dtype) { return code_of<DType>(known.dtypes, dtype); }

std::optional<ReduceOp> reduce_op_of(nb::handle op) {
  return code_of<ReduceOp>(known.reduce_ops, op, kReduceOpCount);
}

Failure::Kind kind_of(nb::handle error_type) {
  return code_of<Failure::Kind>(known.errors, error_type).value_or(Failure::Kind::kOther);
}

nb::handle error_type_of(Failure::Kind kind) { return known.errors[static_cast<size_t>(kind)]; }

}  // namespace shm
