// The only file that knows Python. It reads tensors without libtorch, so one build serves every
// torch.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <optional>

#include "group.h"
#include "simd.h"

namespace nb = nanobind;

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

void look_up_known() {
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

template <class Code, size_t N>
std::optional<Code> code_of(PyObject* const (&objects)[N], nb::handle object, size_t period = N) {
  for (size_t index = 0; index < N; ++index) {
    if (objects[index] == object.ptr()) return Code(index % period);
  }
  return {};
}

std::optional<ReduceOp> reduce_op_of(nb::handle op) {
  return code_of<ReduceOp>(known.reduce_ops, op, kReduceOpCount);
}

// A contiguous CPU tensor whose memory holds its values as they are.
struct Dense {
  Span span;
  DType dtype;
  std::span<const int64_t> shape;  // empty if it is flat, or has no dims
};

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
  const std::optional<DType> dtype = code_of<DType>(known.dtypes, tensor.attr("dtype"));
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

bool says_no(PyObject* method, nb::handle tensor) {
  const nb::object answer = nb::steal(PyObject_CallOneArg(method, tensor.ptr()));
  if (!answer.is_valid()) throw nb::python_error();
  return answer.ptr() == Py_False;
}

std::optional<Dense> read(nb::handle tensor, bool shape_matters = false) {
  PyObject* const type = tensor.type().ptr();
  if (type != known.tensor_type && type != known.parameter_type) return {};
  const std::optional<Dense> dense =
      known.exchange ? read_by_exchange(tensor) : read_by_attributes(tensor, shape_matters);
  if (!dense || (dense->span.size && !dense->span.data)) return {};
  const auto& bit = known.negative_bit;
  if (bit ? bit->flags(tensor) & bit->mask : !says_no(known.is_neg, tensor)) return {};
  const bool complex = dense->dtype >= DType::kComplex64;
  return !complex || says_no(known.is_conj, tensor) ? dense : std::nullopt;
}

// For what the framework has checked and staged already.
Dense read_staged(nb::handle tensor) {
  const std::optional<Dense> dense = read(tensor);
  if (!dense) throw nb::type_error("shm needs a flat CPU tensor of a dtype that it carries");
  return *dense;
}

bool overlap(Span a, Span b) {
  return a.size && b.size && a.data < b.data + b.size && b.data < a.data + a.size;
}

// Whether `whole` is a `part` per rank, and is apart from it unless that is its own part in place.
bool is_whole_of(const Dense& whole, const Dense& part, const Config& config) {
  const int size = config.size();
  if (whole.dtype != part.dtype || whole.span.size != part.span.size * size) return false;
  if (!whole.shape.empty() && !part.shape.empty()) {
    const bool stacked =
        whole.shape[0] == size && std::ranges::equal(whole.shape.subspan(1), part.shape);
    const bool joined = whole.shape[0] == size * part.shape[0] &&
                        std::ranges::equal(whole.shape.subspan(1), part.shape.subspan(1));
    if (!stacked && !joined) return false;
  }
  return !overlap(whole.span, part.span) ||
         part.span.data == Parts(whole.span, size)[config.rank].data;
}

thread_local bool is_worker_thread = false;

// Keeps the GIL through a call that is over sooner than giving it up and taking it back would be.
class PythonHost final : public Host {
 public:
  ~PythonHost() { resume(); }

  void will_block() override {
    if (!paused_) paused_ = PyEval_SaveThread();
  }
  bool interrupted() override {
    if (syscall(SYS_gettid) != getpid()) return false;  // only the main thread runs signal handlers
    resume();
    const bool raised = PyErr_CheckSignals() != 0;
    will_block();
    return raised;
  }
  bool in_background() const override { return is_worker_thread; }

 private:
  void resume() {
    if (paused_) PyEval_RestoreThread(std::exchange(paused_, nullptr));
  }

  PyThreadState* paused_ = nullptr;
};

struct PyMapping {
  PyMapping(int fd, int regions, size_t bytes)
      : memory(std::make_shared<Mapping>(fd, regions, bytes)) {}

  std::shared_ptr<Mapping> memory;
};

// Each call holds the group, so `close` on another thread frees it only once that call is over.
class PyGroup {
 public:
  PyGroup(const PyMapping& mapping, const Config& config)
      : config_(config), group_(std::make_shared<Group>(mapping.memory, config)) {}
  ~PyGroup() {
    // A forked child has neither the group's threads nor its memory, and must not touch them.
    if (getpid() != owner_) new std::shared_ptr<Group>(std::move(group_));
  }

  // The shortcuts. Each returns false if it declines, or if the group has failed.

  bool all_reduce(nb::handle tensor, nb::handle op) {
    const auto dense = read(tensor);
    const auto code = reduce_op_of(op);
    return dense && can_reduce(dense->dtype, code) && attempt([&](Group& group, Host& host) {
             group.all_reduce(dense->span, dense->dtype, *code, host);
           });
  }

  bool all_reduce_coalesced(nb::handle tensors, nb::handle op) {
    if (!PyList_CheckExact(tensors.ptr()) && !PyTuple_CheckExact(tensors.ptr())) return false;
    const nb::tuple held(tensors);  // another thread may change a list while the GIL is free
    std::vector<Span> spans;
    spans.reserve(held.size());
    std::optional<DType> dtype;
    for (const nb::handle tensor : held) {
      const auto dense = read(tensor);
      if (!dense || dense->dtype != dtype.value_or(dense->dtype)) return false;
      dtype = dense->dtype;
      spans.push_back(dense->span);
    }
    std::vector<Span> sorted = spans;
    std::erase_if(sorted, [](Span span) { return span.size == 0; });
    std::ranges::sort(sorted, {}, &Span::data);
    const auto code = reduce_op_of(op);
    return dtype && can_reduce(*dtype, code) &&
           std::ranges::adjacent_find(sorted, overlap) == sorted.end() &&
           attempt([&](Group& group, Host& host) {
             group.all_reduce_coalesced(spans, *dtype, *code, host);
           });
  }

  bool broadcast(nb::handle tensor, nb::handle global_root) {
    int wanted;
    if (!PyLong_CheckExact(global_root.ptr()) || !nb::try_cast(global_root, wanted)) return false;
    const int root = std::ranges::find(config_.global_ranks, wanted) - config_.global_ranks.begin();
    const auto dense = read(tensor);
    return dense && root < config_.size() && attempt([&](Group& group, Host& host) {
             group.broadcast(dense->span, dense->dtype, root, host);
           });
  }

  bool all_gather_single(nb::handle output, nb::handle input) {
    const auto whole = read(output, true), part = read(input, true);
    return whole && part && is_whole_of(*whole, *part, config_) &&
           attempt([&](Group& group, Host& host) {
             group.all_gather({whole->span, config_.size()}, part->span, part->dtype, host);
           });
  }

  bool reduce_scatter_single(nb::handle output, nb::handle input, nb::handle op) {
    const auto part = read(output, true), whole = read(input, true);
    const auto code = reduce_op_of(op);
    return whole && part && is_whole_of(*whole, *part, config_) && can_reduce(part->dtype, code) &&
           attempt([&](Group& group, Host& host) {
             group.reduce_scatter(part->span, {whole->span, config_.size()}, part->dtype, *code,
                                  host);
           });
  }

  bool all_to_all_single(nb::handle output, nb::handle input) {
    const auto out = read(output, true), in = read(input, true);
    const int size = config_.size();
    const auto divides = [&](const Dense& dense) {
      return (dense.shape.empty() ? dense.span.size / size_of(dense.dtype) : dense.shape[0]) %
                 size ==
             0;
    };
    return out && in && out->dtype == in->dtype && out->span.size == in->span.size &&
           divides(*out) && divides(*in) && !overlap(out->span, in->span) &&
           attempt([&](Group& group, Host& host) {
             group.all_to_all({out->span, size}, {in->span, size}, in->dtype, host);
           });
  }

  // The rest take staged tensors, and raise.

  void raise_failure() { open_group()->roster().throw_if_failed(); }

  void barrier() {
    run([](Group& group, Host& host) { group.barrier(host); });
  }

  void skip() {
    attempt([](Group& group, Host& host) { group.skip(host); });
  }

  void reduce(nb::handle tensor, nb::handle op, int root) {
    const Dense dense = read_staged(tensor);
    const ReduceOp code = reduce_op_of(op).value();
    run([&](Group& group, Host& host) { group.reduce(dense.span, dense.dtype, code, root, host); });
  }

  void reduce_scatter(nb::handle output, nb::handle inputs, nb::handle op) {
    const Dense own = read_staged(output);
    const std::vector<Span> spans = read_parts(inputs, own.span.size);
    const ReduceOp code = reduce_op_of(op).value();
    run([&](Group& group, Host& host) {
      group.reduce_scatter(own.span, {spans}, own.dtype, code, host);
    });
  }

  void all_gather(nb::handle outputs, nb::handle input) {
    const Dense own = read_staged(input);
    const std::vector<Span> spans = read_parts(outputs, own.span.size);
    run([&](Group& group, Host& host) { group.all_gather({spans}, own.span, own.dtype, host); });
  }

  void gather(nb::handle outputs, nb::handle input, int root) {
    const Dense own = read_staged(input);
    const std::vector<Span> spans = read_parts(outputs, own.span.size, root);
    run([&](Group& group, Host& host) { group.gather({spans}, own.span, own.dtype, root, host); });
  }

  void scatter(nb::handle output, nb::handle inputs, int root) {
    const Dense own = read_staged(output);
    const std::vector<Span> spans = read_parts(inputs, own.span.size, root);
    run([&](Group& group, Host& host) { group.scatter(own.span, {spans}, own.dtype, root, host); });
  }

  void all_to_all(nb::handle outputs, nb::handle inputs) {
    const Dense own = read_staged(inputs[config_.rank]);
    const std::vector<Span> out = read_parts(outputs, own.span.size),
                            in = read_parts(inputs, own.span.size);
    run([&](Group& group, Host& host) { group.all_to_all({out}, {in}, own.dtype, host); });
  }

  std::shared_ptr<Transfer> start(bool is_send, nb::handle tensor, int peer, int tag) {
    const Dense dense = read_staged(tensor);
    std::shared_ptr<Transfer> transfer;
    run([&](Group& group, Host& host) {
      host.will_block();
      transfer = group.mailbox().start(is_send, dense.span, dense.dtype, peer, tag);
    });
    return transfer;
  }

  int wait(Transfer& transfer) {
    if (!transfer.done)
      run([&](Group& group, Host& host) { group.mailbox().wait(transfer, host); });
    return transfer.peer;
  }

  bool poll(Transfer& transfer) { return !group_ || group_->mailbox().poll(transfer); }

  std::vector<int> dead_ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; group_ && rank < config_.size(); ++rank) {
      if (rank != config_.rank && group_->roster().has_died(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  void add_symmetric(const PyMapping& mapping) {
    run([&](Group& group, Host& host) { group.add_symmetric(mapping.memory, host); });
  }

  void abort(nb::handle error_type, const std::string& message, const std::vector<int>& ranks) {
    const auto kind = code_of<Failure::Kind>(known.errors, error_type);
    if (group_)
      group_->roster().fail(Failure(kind.value_or(Failure::Kind::kOther), message, ranks));
  }

  void close() {
    const std::shared_ptr<Group> group = std::move(group_);
    const nb::gil_scoped_release released;
    if (group) group->mailbox().close();
  }

 private:
  std::shared_ptr<Group> open_group() const {
    if (group_) return group_;
    throw Failure(Failure::Kind::kOther, "group '" + config_.name + "' has been destroyed");
  }

  bool can_reduce(DType dtype, std::optional<ReduceOp> op) const {
    return op && group_ && group_->can_reduce(dtype, *op);
  }

  // One tensor per rank. With a root, only it has any.
  std::vector<Span> read_parts(nb::handle tensors, size_t own_bytes, int root = -1) const {
    std::vector<Span> spans;
    if (root >= 0 && root != config_.rank) return spans;
    for (const nb::handle tensor : tensors) spans.push_back(read_staged(tensor).span);
    if (std::ssize(spans) != config_.size() || spans[config_.rank].size != own_bytes) {
      throw nb::value_error("shm needs a tensor per rank, this rank's of its own size");
    }
    return spans;
  }

  template <class Action>
  void run(Action action) {
    const std::shared_ptr<Group> group = open_group();
    try {
      PythonHost host;
      action(*group, host);
    } catch (const Interrupted&) {
      throw nb::python_error();
    }
  }

  template <class Action>
  bool attempt(Action action) {
    try {
      run(action);
      return true;
    } catch (const Failure&) {
      return false;
    }
  }

  const Config config_;
  const pid_t owner_ = getpid();
  std::shared_ptr<Group> group_;
};

void translate_failure(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    // The text may have been cut short in the middle of a character.
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(failure.what(), std::strlen(failure.what()), "replace"));
    const nb::handle type = known.errors[static_cast<size_t>(failure.kind)];
    PyErr_SetObject(type.ptr(), type(text, failure.ranks).ptr());
  }
}

}  // namespace
}  // namespace shm

NB_MODULE(_core, module) {
  using namespace shm;
  using namespace nb::literals;
  look_up_known();
  nb::set_leak_warnings(false);  // a symmetric tensor may well outlive the interpreter's clean-up
  nb::register_exception_translator(translate_failure);

  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_LANES") = kMaxLanes;
  module.attr("ANY_SOURCE") = kAnySource;
  module.def("carries",
             [](nb::handle dtype) { return code_of<DType>(known.dtypes, dtype).has_value(); });
  module.def("create_memory_file", create_memory_file);  // conda's Python lacks os.memfd_create
  module.def("enter_worker", [] { is_worker_thread = true; });
  module.def("simd_levels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Route>(module, "Route")
      .value("auto", Route::kAuto)
      .value("cache", Route::kCache)
      .value("memory", Route::kMemory);

  nb::class_<Tuning>(module, "Tuning")
      .def(nb::init<size_t, size_t, size_t, size_t, size_t, int, std::string, Route>(), "buffer"_a,
           "chunk"_a, "one_shot"_a, "lane"_a, "stream"_a, "threads"_a, "simd"_a, "route"_a)
      .def("region_bytes",
           [](const Tuning& tuning, int size) { return Layout(size, tuning).region_bytes(); });

  nb::class_<PyMapping>(module, "Mapping")
      .def(nb::init<int, int, size_t>())
      .def("address", [](const PyMapping& mapping, int rank) {
        return reinterpret_cast<uintptr_t>(mapping.memory->region(rank));
      });

  nb::class_<Transfer>(module, "Transfer");

  const auto any = nb::arg().none();
  nb::class_<PyGroup>(module, "Group")
      .def("__init__",
           [](PyGroup* self, const PyMapping& mapping, int rank, std::vector<int> ranks,
              std::string name, double timeout, bool crowded, Tuning tuning) {
             new (self) PyGroup(mapping, {rank, ranks, name, std::chrono::duration<double>(timeout),
                                          crowded, tuning});
           })
      .def("all_reduce", &PyGroup::all_reduce, any, any)
      .def("all_reduce_coalesced", &PyGroup::all_reduce_coalesced, any, any)
      .def("broadcast", &PyGroup::broadcast, any, any)
      .def("all_gather_single", &PyGroup::all_gather_single, any, any)
      .def("reduce_scatter_single", &PyGroup::reduce_scatter_single, any, any, any)
      .def("all_to_all_single", &PyGroup::all_to_all_single, any, any)
      .def("raise_failure", &PyGroup::raise_failure)
      .def("barrier", &PyGroup::barrier)
      .def("skip", &PyGroup::skip)
      .def("reduce", &PyGroup::reduce)
      .def("reduce_scatter", &PyGroup::reduce_scatter)
      .def("all_gather", &PyGroup::all_gather)
      .def("gather", &PyGroup::gather)
      .def("scatter", &PyGroup::scatter)
      .def("all_to_all", &PyGroup::all_to_all)
      .def("start", &PyGroup::start)
      .def("wait", &PyGroup::wait)
      .def("poll", &PyGroup::poll)
      .def("add_symmetric", &PyGroup::add_symmetric)
      .def("dead_ranks", &PyGroup::dead_ranks)
      .def("abort", &PyGroup::abort)
      .def("close", &PyGroup::close);
}
