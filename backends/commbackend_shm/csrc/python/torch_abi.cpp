#include "python/torch_abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <memory>

namespace commbackend {

struct OptionsClass {
  const char* name;
  std::optional<CallOptions> (*read)(const void* fields);
  PyObject* type = nullptr;  // set once samples have shown that its struct is laid out as expected
};

namespace {

// Whether each of `kUses` is made.
struct {
  bool dispatch_stack_length, tensor_fields, tracing_symbols, c10d_options, graph_task_id;
} in_use;

// Finds a function that torch's libraries export.
template <class Function>
bool load(nb::handle torch, Function& function, const char* symbol) {
  const nb::str path(torch.attr("_C").attr("__file__"));
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  function = library ? reinterpret_cast<Function>(dlsym(library, symbol)) : nullptr;
  return function != nullptr;
}

// Tensors.

using TensorHandle = const void*;  // the address of an at::Tensor

struct TensorFunctions {
  TensorHandle handle(nb::handle tensor) const {
    return reinterpret_cast<void* const*>(tensor.ptr()) + handle_word;
  }

  // torch's stable C interface. Each returns zero on success.
  template <class T>
  using Getter = int32_t (*)(TensorHandle, T*);
  Getter<int32_t> device_type, layout, dtype;
  Getter<int64_t> dim;
  Getter<const int64_t*> sizes, strides;
  Getter<byte*> data;
  // What that interface lacks.
  bool (*is_neg)(TensorHandle), (*is_conj)(TensorHandle);

  // These are learnt from sample tensors.
  size_t handle_word;  // where a Python tensor holds its at::Tensor
  int32_t cpu, strided;
  std::array<std::optional<DType>, 64> dtype_by_code;
} tensor_functions;

bool read_from_library(nb::handle tensor, Dense& dense) {
  const TensorFunctions& lib = tensor_functions;
  const TensorHandle handle = lib.handle(tensor);
  int32_t device, layout, code;
  int64_t dims, count = 1;
  const int64_t *sizes, *strides;
  if (lib.device_type(handle, &device) || device != lib.cpu || lib.layout(handle, &layout) ||
      layout != lib.strided || lib.dtype(handle, &code) ||
      static_cast<size_t>(code) >= lib.dtype_by_code.size() || !lib.dtype_by_code[code] ||
      lib.dim(handle, &dims) || lib.sizes(handle, &sizes) || lib.strides(handle, &strides) ||
      lib.data(handle, &dense.span.data) || lib.is_neg(handle)) {
    return false;
  }
  bool contiguous = true;
  for (int64_t dim = dims - 1; dim >= 0; --dim) {
    contiguous &= sizes[dim] == 1 || strides[dim] == count;
    count *= sizes[dim];
  }
  dense.dtype = *lib.dtype_by_code[code];
  dense.span.size = count * size_of(dense.dtype);
  dense.shape = {sizes, dims > 1 ? static_cast<size_t>(dims) : 0};
  return (contiguous || !count) && (dense.dtype < DType::kComplex64 || !lib.is_conj(handle));
}

// The fallback. It has nowhere to keep a shape, so `flat_only` refuses a tensor of several dims.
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

// If a storage was resized to nothing, the address of a view of it is the view's offset. Most real
// addresses are far above any offset, which saves asking Python for it.
bool is_freed(nb::handle tensor, const Dense& dense) {
  const uint64_t address = reinterpret_cast<uintptr_t>(dense.span.data);
  if (address >= uint64_t{1} << 38 || !dense.span.size) return false;
  return !address ||
         address == nb::cast<uint64_t>(tensor.attr("storage_offset")()) * size_of(dense.dtype);
}

bool probe_tensor_fields(nb::handle torch) {
  TensorFunctions& lib = tensor_functions;
  if (!(load(torch, lib.device_type, "aoti_torch_get_device_type") &&
        load(torch, lib.layout, "aoti_torch_get_layout") &&
        load(torch, lib.dtype, "aoti_torch_get_dtype") &&
        load(torch, lib.dim, "aoti_torch_get_dim") &&
        load(torch, lib.sizes, "aoti_torch_get_sizes") &&
        load(torch, lib.strides, "aoti_torch_get_strides") &&
        load(torch, lib.data, "aoti_torch_get_data_ptr") &&
        load(torch, lib.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
        load(torch, lib.is_conj, "_ZN2at6native7is_conjERKNS_6TensorE"))) {
    return false;
  }
  for (size_t index = 0; index < kDTypeCount; ++index) {
    const nb::object sample = torch.attr("empty")(
        2, 3, nb::arg("dtype") = torch.attr(kDTypes[index].name), nb::arg("device") = "cpu");
    // An at::Tensor is one pointer, which Python shows as `_cdata`.
    const std::span words(reinterpret_cast<const uintptr_t*>(sample.ptr()),
                          Py_TYPE(sample.ptr())->tp_basicsize / sizeof(uintptr_t));
    const auto word = std::ranges::find(words, nb::cast<uintptr_t>(sample.attr("_cdata")));
    if (word == words.end()) return false;
    lib.handle_word = word - words.begin();

    const TensorHandle handle = lib.handle(sample);
    int32_t code;
    if (lib.dtype(handle, &code) || lib.device_type(handle, &lib.cpu) ||
        lib.layout(handle, &lib.strided)) {
      return false;
    }
    lib.dtype_by_code.at(code) = DType(index);

    Dense fast, slow;
    if (!read_from_library(sample, fast) || !read_from_python(sample, slow, /*flat_only=*/false) ||
        fast.span.data != slow.span.data || fast.span.size != slow.span.size ||
        fast.shape.size() != 2) {
      return false;
    }
  }
  return true;
}

// The state of this thread.

PyObject *dispatch_stack_length, *is_jit_tracing, *current_graph_task_id;
int64_t (*dispatch_mode_count)();
const std::shared_ptr<void>& (*jit_tracing_state)();  // null in a torch without torch.jit.trace

bool is_traced_by_symbols() {
  return dispatch_mode_count() || (jit_tracing_state && jit_tracing_state());
}

bool is_traced_by_python() {
  const auto says = [](nb::handle ask) { return !ask.is_none() && nb::bool_(ask()); };
  return !in_use.dispatch_stack_length || says(dispatch_stack_length) || says(is_jit_tracing);
}

bool probe_dispatch_stack_length(nb::handle torch) {
  is_jit_tracing =
      keep(nb::getattr(nb::getattr(torch, "jit", nb::none()), "is_tracing", nb::none()));
  dispatch_stack_length = keep(torch.attr("_C").attr("_len_torch_dispatch_stack"));
  return nb::isinstance<nb::int_>(nb::handle(dispatch_stack_length)());
}

bool probe_tracing_symbols(nb::handle torch) {
  return load(torch, dispatch_mode_count, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv") &&
         (load(torch, jit_tracing_state, "_ZN5torch3jit6tracer15getTracingStateEv") ||
          !nb::hasattr(torch.attr("_C"), "_is_tracing")) &&
         is_traced_by_symbols() == is_traced_by_python();
}

bool probe_graph_task_id(nb::handle torch) {
  current_graph_task_id = keep(torch.attr("_C").attr("_current_graph_task_id"));
  return nb::isinstance<nb::int_>(nb::handle(current_graph_task_id)());
}

// Calls of torch.distributed.

bool (*is_profiling)(), (*graphs_take_pending_work)();

// The leading fields of the structs in c10d/Types.hpp.
namespace c10d {

struct ReduceOp {
  const void* vtable;
  uint64_t reference_counts;
  uint8_t code;
  const void* supplement;
};
struct Tail {
  int64_t timeout;  // negative unless it was set
  bool async_op;
};
struct Reducing {
  ReduceOp op;
  Tail tail;
};
struct Reduce {
  ReduceOp op;
  int64_t root, root_tensor;
  Tail tail;
};
struct Broadcast {
  int64_t root, root_tensor;
  Tail tail;
};
struct Rooted {
  int64_t root;
  Tail tail;
};
struct Plain {
  Tail tail;
};
struct Barrier {
  const int64_t *first_device, *devices_end, *devices_capacity;
  struct {
    int64_t timeout;
    uint8_t device[3];
    bool async_op;
  } tail;
};

using enum commbackend::ReduceOp;
constexpr commbackend::ReduceOp kOpByCode[] = {kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor};

}  // namespace c10d

template <class Fields>
std::optional<CallOptions> read_fields(const void* address) {
  const Fields& fields = *static_cast<const Fields*>(address);
  if (fields.tail.timeout > 0) return {};
  CallOptions options{.async_op = fields.tail.async_op};
  if constexpr (requires { fields.op; }) {
    if (fields.op.code >= std::size(c10d::kOpByCode)) return {};
    options.op = c10d::kOpByCode[fields.op.code];
  }
  if constexpr (requires { fields.root; }) options.root = fields.root;
  if constexpr (requires { fields.first_device; }) {
    if (fields.first_device != fields.devices_end) return {};
  }
  return options;
}

OptionsClass options_classes[] = {
    {"AllreduceOptions", read_fields<c10d::Reducing>},
    {"AllreduceCoalescedOptions", read_fields<c10d::Reducing>},
    {"ReduceScatterOptions", read_fields<c10d::Reducing>},
    {"ReduceOptions", read_fields<c10d::Reduce>},
    {"BroadcastOptions", read_fields<c10d::Broadcast>},
    {"GatherOptions", read_fields<c10d::Rooted>},
    {"ScatterOptions", read_fields<c10d::Rooted>},
    {"AllgatherOptions", read_fields<c10d::Plain>},
    {"AllToAllOptions", read_fields<c10d::Plain>},
    {"BarrierOptions", read_fields<c10d::Barrier>},
};

// A pybind11 instance of a class with one C++ base begins with the address of its value.
const void* value_of(nb::handle object) {
  return *reinterpret_cast<const void* const*>(object.ptr() + 1);
}

bool reads_samples(const OptionsClass& options_class, nb::handle type) {
  const PyTypeObject* const base = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_base;
  if (!std::string_view(base->tp_name).ends_with("pybind11_object")) return false;
  // Whether options with this one value set are read as `is_right` expects.
  const auto reads = [&](const char* field, nb::handle value, auto is_right) {
    if (!nb::hasattr(type, field)) return true;
    const nb::object sample = type();
    sample.attr(field) = value;
    return is_right(options_class.read(value_of(sample)));
  };
  const auto is_declined = [](auto options) { return !options; };
  const nb::object their_ops = nb::module_::import_("torch.distributed").attr("ReduceOp");
  bool right =
      nb::hasattr(type, "asyncOp") &&
      reads("timeout", nb::module_::import_("datetime").attr("timedelta")(1), is_declined) &&
      reads("device_ids", nb::make_tuple(0), is_declined) &&
      reads("rootRank", nb::int_(617), [](auto got) { return got && got->root == 617; });
  for (const bool async_op : {false, true}) {
    right = right && reads("asyncOp", nb::bool_(async_op),
                           [&](auto got) { return got && got->async_op == async_op; });
  }
  for (size_t code = 0; code < kReduceOpCount; ++code) {
    right = right && reads("reduceOp", nb::object(their_ops.attr(kReduceOpNames[code])),
                           [&](auto got) { return got && got->op == ReduceOp(code); });
  }
  return right;
}

bool probe_c10d_options(nb::handle torch) {
  if (!load(torch, is_profiling, "_ZN5torch8profiler4impl15profilerEnabledEv") ||
      !load(torch, graphs_take_pending_work,
            "_ZN4c10d40allow_inflight_collective_as_graph_inputEv")) {
    return false;
  }
  const nb::object classes = torch.attr("_C").attr("_distributed_c10d");
  for (OptionsClass& each : options_classes) {
    const nb::object type = nb::getattr(classes, each.name, nb::none());
    if (type.is_type() && reads_samples(each, type)) each.type = keep(type);
  }
  return std::ranges::any_of(options_classes, &OptionsClass::type);
}

struct Use {
  const char* name;
  bool serves_only_speed;
  bool (*probe)(nb::handle torch);  // throwing counts as failing
  bool& is_made;
};

const Use kUses[] = {
    // A private function that counts the dispatch modes. Without it, the native entries leave every
    // call to the general path.
    {"dispatch_stack_length", false, probe_dispatch_stack_length, in_use.dispatch_stack_length},
    // The place of the at::Tensor in a Python tensor, and two mangled symbols. The fallback asks
    // the tensor's public attributes, which takes longer than a small all-reduce.
    {"tensor_fields", true, probe_tensor_fields, in_use.tensor_fields},
    // Two mangled symbols that say whether calls are being traced. The fallback asks Python.
    {"tracing_symbols", true, probe_tracing_symbols, in_use.tracing_symbols},
    // The layouts of c10d's options, and two mangled symbols. Through pybind11, each field would
    // cost as much as a small all-reduce, so the fallback is the process group's Python methods.
    {"c10d_options", true, probe_c10d_options, in_use.c10d_options},
    // A private function that says whether a backward pass is running. Without it, the progress
    // thread takes a busy core more often during one.
    {"graph_task_id", true, probe_graph_task_id, in_use.graph_task_id},
};

bool passes(const Use& use) try {
  return use.probe(nb::module_::import_("torch"));
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;  // such as Ctrl-C
  return false;
} catch (const std::exception&) {
  return false;
}

}  // namespace

std::map<std::string, bool> choose_torch_abi(bool speed) {
  std::map<std::string, bool> made;
  for (const Use& use : kUses) {
    use.is_made = (speed || !use.serves_only_speed) && (use.is_made || passes(use));
    made[use.name] = use.is_made;
  }
  return made;
}

Dense read(nb::handle tensor, bool shape_matters) {
  Dense dense;
  dense.is_valid = is_tensor_or_parameter(tensor) &&
                   (in_use.tensor_fields ? read_from_library(tensor, dense)
                                         : read_from_python(tensor, dense, shape_matters)) &&
                   !is_freed(tensor, dense);
  return dense;
}

bool is_traced() { return in_use.tracing_symbols ? is_traced_by_symbols() : is_traced_by_python(); }

bool is_in_backward_pass() {
  return in_use.graph_task_id && nb::cast<int64_t>(nb::handle(current_graph_task_id)()) != -1;
}

const OptionsClass* options_class_named(std::string_view name) {
  return std::ranges::find(options_classes, name, &OptionsClass::name);
}

bool can_read_c10d_calls(const OptionsClass* options_class) {
  return in_use.c10d_options && (!options_class || options_class->type);
}

std::optional<CallOptions> read_c10d_call(const OptionsClass* options_class, nb::handle given) {
  if (!in_use.c10d_options || is_profiling()) return {};
  std::optional options = CallOptions{};
  if (options_class) {
    const void* const fields = given.type().is(options_class->type) ? value_of(given) : nullptr;
    options = fields ? options_class->read(fields) : std::nullopt;
  }
  return options && options->async_op && graphs_take_pending_work() ? std::nullopt : options;
}

}  // namespace commbackend
