// The `_core` module. Only this folder knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <optional>

#include "collectives/group.h"
#include "kernels/simd.h"
#include "python/objects.h"

namespace shm {
namespace {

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
class PythonHooks final : public WaitHooks {
 public:
  ~PythonHooks() { resume(); }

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
    return dense && can_reduce(dense->dtype, code) && attempt([&](Group& group, WaitHooks& hooks) {
             group.all_reduce(dense->span, dense->dtype, *code, hooks);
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
           attempt([&](Group& group, WaitHooks& hooks) {
             group.all_reduce_coalesced(spans, *dtype, *code, hooks);
           });
  }

  bool broadcast(nb::handle tensor, nb::handle global_root) {
    int wanted;
    if (!PyLong_CheckExact(global_root.ptr()) || !nb::try_cast(global_root, wanted)) return false;
    const int root = std::ranges::find(config_.global_ranks, wanted) - config_.global_ranks.begin();
    const auto dense = read(tensor);
    return dense && root < config_.size() && attempt([&](Group& group, WaitHooks& hooks) {
             group.broadcast(dense->span, dense->dtype, root, hooks);
           });
  }

  bool all_gather_single(nb::handle output, nb::handle input) {
    const auto whole = read(output, true), part = read(input, true);
    return whole && part && is_whole_of(*whole, *part, config_) &&
           attempt([&](Group& group, WaitHooks& hooks) {
             group.all_gather({whole->span, config_.size()}, part->span, part->dtype, hooks);
           });
  }

  bool reduce_scatter_single(nb::handle output, nb::handle input, nb::handle op) {
    const auto part = read(output, true), whole = read(input, true);
    const auto code = reduce_op_of(op);
    return whole && part && is_whole_of(*whole, *part, config_) && can_reduce(part->dtype, code) &&
           attempt([&](Group& group, WaitHooks& hooks) {
             group.reduce_scatter(part->span, {whole->span, config_.size()}, part->dtype, *code,
                                  hooks);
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
           attempt([&](Group& group, WaitHooks& hooks) {
             group.all_to_all({out->span, size}, {in->span, size}, in->dtype, hooks);
           });
  }

  // The rest take staged tensors, and raise.

  void raise_failure() { open_group()->membership().throw_if_failed(); }

  void barrier() {
    run([](Group& group, WaitHooks& hooks) { group.barrier(hooks); });
  }

  void skip() {
    attempt([](Group& group, WaitHooks& hooks) { group.skip(hooks); });
  }

  void reduce(nb::handle tensor, nb::handle op, int root) {
    const Dense dense = read_staged(tensor);
    const ReduceOp code = reduce_op_of(op).value();
    run([&](Group& group, WaitHooks& hooks) {
      group.reduce(dense.span, dense.dtype, code, root, hooks);
    });
  }

  void reduce_scatter(nb::handle output, nb::handle inputs, nb::handle op) {
    const Dense own = read_staged(output);
    const std::vector<Span> spans = read_parts(inputs, own.span.size);
    const ReduceOp code = reduce_op_of(op).value();
    run([&](Group& group, WaitHooks& hooks) {
      group.reduce_scatter(own.span, {spans}, own.dtype, code, hooks);
    });
  }

  void all_gather(nb::handle outputs, nb::handle input) {
    const Dense own = read_staged(input);
    const std::vector<Span> spans = read_parts(outputs, own.span.size);
    run([&](Group& group, WaitHooks& hooks) {
      group.all_gather({spans}, own.span, own.dtype, hooks);
    });
  }

  void gather(nb::handle outputs, nb::handle input, int root) {
    const Dense own = read_staged(input);
    const std::vector<Span> spans = read_parts(outputs, own.span.size, root);
    run([&](Group& group, WaitHooks& hooks) {
      group.gather({spans}, own.span, own.dtype, root, hooks);
    });
  }

  void scatter(nb::handle output, nb::handle inputs, int root) {
    const Dense own = read_staged(output);
    const std::vector<Span> spans = read_parts(inputs, own.span.size, root);
    run([&](Group& group, WaitHooks& hooks) {
      group.scatter(own.span, {spans}, own.dtype, root, hooks);
    });
  }

  void all_to_all(nb::handle outputs, nb::handle inputs) {
    const Dense own = read_staged(inputs[config_.rank]);
    const std::vector<Span> out = read_parts(outputs, own.span.size),
                            in = read_parts(inputs, own.span.size);
    run([&](Group& group, WaitHooks& hooks) { group.all_to_all({out}, {in}, own.dtype, hooks); });
  }

  std::shared_ptr<Transfer> start(bool is_send, nb::handle tensor, int peer, int tag) {
    const Dense dense = read_staged(tensor);
    std::shared_ptr<Transfer> transfer;
    run([&](Group& group, WaitHooks& hooks) {
      hooks.will_block();
      transfer = group.p2p().start(is_send, dense.span, dense.dtype, peer, tag);
    });
    return transfer;
  }

  int wait(Transfer& transfer) {
    if (!transfer.done)
      run([&](Group& group, WaitHooks& hooks) { group.p2p().wait(transfer, hooks); });
    return transfer.peer;
  }

  bool poll(Transfer& transfer) { return !group_ || group_->p2p().poll(transfer); }

  std::vector<int> dead_ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; group_ && rank < config_.size(); ++rank) {
      if (rank != config_.rank && group_->membership().has_died(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  void add_symmetric(const PyMapping& mapping) {
    run([&](Group& group, WaitHooks& hooks) { group.add_symmetric(mapping.memory, hooks); });
  }

  void abort(nb::handle error_type, const std::string& message, const std::vector<int>& ranks) {
    if (group_) group_->membership().fail(Failure(kind_of(error_type), message, ranks));
  }

  void close() {
    const std::shared_ptr<Group> group = std::move(group_);
    const nb::gil_scoped_release released;
    if (group) group->p2p().close();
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
      PythonHooks hooks;
      action(*group, hooks);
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

// The shortcuts are plain CPython methods, which the interpreter calls without a layer between: on
// a small tensor, nanobind's dispatch would be a tenth of the call.
template <auto method, size_t... index>
PyObject* call_shortcut(PyObject* self, PyObject* const* arguments, Py_ssize_t count) try {
  if (count != sizeof...(index)) throw std::invalid_argument("wrong number of arguments");
  return PyBool_FromLong((nb::inst_ptr<PyGroup>(self)->*method)(arguments[index]...));
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

template <auto method, size_t... index>
PyMethodDef shortcut(const char* name) {
  return {
      name,
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_shortcut<method, index...>)),
      METH_FASTCALL, nullptr};
}

PyMethodDef shortcuts[] = {
    shortcut<&PyGroup::all_reduce, 0, 1>("all_reduce"),
    shortcut<&PyGroup::all_reduce_coalesced, 0, 1>("all_reduce_coalesced"),
    shortcut<&PyGroup::broadcast, 0, 1>("broadcast"),
    shortcut<&PyGroup::all_gather_single, 0, 1>("all_gather_single"),
    shortcut<&PyGroup::reduce_scatter_single, 0, 1, 2>("reduce_scatter_single"),
    shortcut<&PyGroup::all_to_all_single, 0, 1>("all_to_all_single"),
    {}};

void translate_failure(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    // The text may have been cut short in the middle of a character.
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(failure.what(), std::strlen(failure.what()), "replace"));
    const nb::handle type = error_type_of(failure.kind);
    PyErr_SetObject(type.ptr(), type(text, failure.ranks).ptr());
  }
}

}  // namespace
}  // namespace shm

NB_MODULE(_core, module) {
  using namespace shm;
  using namespace nb::literals;
  look_up_objects();
  nb::set_leak_warnings(false);  // a symmetric tensor may well outlive the interpreter's clean-up
  nb::register_exception_translator(translate_failure);

  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_LANES") = kMaxLanes;
  module.attr("ANY_SOURCE") = kAnySource;
  module.def("carries", [](nb::handle dtype) { return dtype_of(dtype).has_value(); });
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

  const PyType_Slot slots[] = {{Py_tp_methods, shortcuts}, {}};
  nb::class_<PyGroup>(module, "Group", nb::type_slots(slots))
      .def("__init__",
           [](PyGroup* self, const PyMapping& mapping, int rank, std::vector<int> ranks,
              std::string name, double timeout, bool crowded, Tuning tuning) {
             new (self) PyGroup(mapping, {rank, ranks, name, std::chrono::duration<double>(timeout),
                                          crowded, tuning});
           })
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
