#include "python/native_path.h"

#include <nanobind/stl/string_view.h>

#include <array>

#include "python/pending.h"

namespace shm {
namespace {

constexpr const char* kBlockName = "the coalescing block";

struct QueuedCall {
  const CollectiveOp* op;
  std::array<nb::object, 4> arguments;  // less `async_op`, and with tuples for lists
};

struct NativePath {
  explicit NativePath(nb::handle owner)
      : owner(nb::borrow(owner)), group(nb::cast<PyGroup&>(owner)) {}

  bool has_open_blocks() const { return PyDict_GET_SIZE(blocks.ptr()) != 0; }
  bool queues_this_thread() const {
    return PyDict_GET_SIZE(blocks.ptr()) == 1 && block_thread == std::this_thread::get_id();
  }
  nb::object work_of(Pending pending) const {
    const nb::object object = nb::cast(std::move(pending));
    return checked(PyObject_CallOneArg(handle.ptr(), object.ptr()));
  }

  // Runs `action(communicator, hooks)` unless there is no group left, and swallows its failure.
  template <class Action>
  void quietly(Action action) const try {
    if (group.core()) group.with_core(action);
  } catch (const Failure&) {
  }

  std::vector<QueuedCall> stop_queuing() {
    block_thread = {};
    return std::exchange(queued, {});
  }
  Pending run_block(bool async_op);

  const nb::object owner;
  const PyGroup& group;
  nb::dict blocks;
  nb::object handle = nb::none();
  std::thread::id block_thread;
  std::vector<QueuedCall> queued;
};

// The tensors are read again: since their calls, they may have been given other memory.
Pending NativePath::run_block(bool async_op) {
  const std::vector<QueuedCall> calls = stop_queuing();
  group.throw_if_unusable();
  const PyGroup::Use use(group);
  Group& core = group.core()->group;
  const auto job = std::make_shared<Job>();
  job->block.reserve(calls.size());
  nb::list results, held;
  for (const auto& [op, arguments] : calls) {
    Operands operands;
    const Reader reader{core, job->block.emplace_back(), operands};
    PyObject* const raw[] = {arguments[0].ptr(), arguments[1].ptr(), arguments[2].ptr(),
                             arguments[3].ptr()};
    if (!op->read(reader, raw)) {
      throw core.membership().blame_one(
          group.config().rank, std::string("freed or reshaped a tensor of a queued ") + op->name +
                                   " before its block's end");
    }
    append_result(results, operands);
    if (async_op && operands.inputs.is_valid()) held.append(operands.inputs);
  }
  Operands operands{nb::tuple(results), held};
  if (async_op && !calls.empty())
    return Pending::submit(owner, kBlockName, std::move(operands), job);
  group.in_order([&](Group& group, WaitHooks& hooks) { group.execute_block(job->block, hooks); });
  return Pending(owner, kBlockName, std::move(operands));
}

// The `self` of an entry's function. Each form returns a null object to pass the call on.
struct Entry {
  nb::object collective(Arguments arguments, bool async_op) const;
  nb::object transfer(Arguments arguments, bool async_op) const;
  nb::object all_gather_bytes(Arguments arguments, bool) const;
  bool enqueue(Arguments arguments) const;

  nb::object path_object, general;
  NativePath* path;
  bool off;
  const CollectiveOp* op = nullptr;
  bool is_send = false, at_most = false;
  int arity = 0;
};

nb::object Entry::collective(Arguments arguments, bool async_op) const {
  if (path->has_open_blocks()) [[unlikely]] {
    return !async_op && !off && path->queues_this_thread() && enqueue(arguments) ? nb::none()
                                                                                 : nb::object();
  }
  if (!async_op) return path->group.try_run(*op, arguments, off) ? nb::none() : nb::object();
  auto job = std::make_shared<Job>();
  Operands operands;
  if (off || !op->read({path->group.core()->group, job->call, operands}, arguments)) return {};
  return path->work_of(Pending::submit(path->owner, op->name, std::move(operands), std::move(job)));
}

bool Entry::enqueue(Arguments arguments) const {
  Call call;
  Operands operands;
  if (!op->read({path->group.core()->group, call, operands}, arguments)) return false;
  if (path->queued.empty()) path->queued.reserve(16);
  QueuedCall queued{op, {}};
  for (int index = 0; index < op->arity; ++index) {
    PyObject* const argument = arguments[index];
    queued.arguments[index] =
        PyList_CheckExact(argument) ? checked(PyList_AsTuple(argument)) : nb::borrow(argument);
  }
  path->queued.push_back(std::move(queued));
  return true;
}

nb::object Entry::transfer(Arguments arguments, bool async_op) const {
  const PyGroup& group = path->group;
  const Config& config = group.config();
  Message message{is_send, {}, {}, 0, 0, at_most};
  if (path->has_open_blocks() || (off && async_op) || !read_message(config, arguments, message)) {
    return {};
  }
  group.with_core([&](Communicator& core, WaitHooks& hooks) {
    core.queue.settle(message.data, /*writes=*/!is_send, hooks);
    if (async_op || off) return;
    P2PEngine& engine = core.group.p2p();
    const auto transfer = engine.start(message, hooks, /*attended=*/true);
    engine.wait(*transfer, hooks);
    message.peer = transfer->peer;
  });
  if (async_op) return path->work_of(Pending::start(path->owner, message, arguments[0]));
  if (is_send) return nb::none();
  if (off) std::fill_n(message.data.data, message.data.size, byte{});
  return nb::int_(config.global_ranks[message.peer == kAnySource ? config.rank : message.peer]);
}

nb::object Entry::all_gather_bytes(Arguments arguments, bool) const {
  if (path->has_open_blocks() || !PyBytes_CheckExact(arguments[0])) return {};
  const auto span_of = [](PyObject* bytes) {
    return Span{reinterpret_cast<byte*>(PyBytes_AS_STRING(bytes)), size_t(Py_SIZE(bytes))};
  };
  const Span own = span_of(arguments[0]);
  const Config& config = path->group.config();
  nb::list frames;
  SpanList outputs;
  for (int rank = 0; rank < config.size(); ++rank) {
    const nb::object frame = rank == config.rank
                                 ? nb::borrow(arguments[0])
                                 : checked(PyBytes_FromStringAndSize(nullptr, own.size));
    frames.append(frame);
    outputs.push_back(span_of(frame.ptr()));
  }
  path->group.in_order([&](Group& group, WaitHooks& hooks) {
    group.all_gather(Parts(outputs), own, DType::kUInt8, hooks);
  });
  return frames;
}

template <auto form, bool has_async_op = true>
PyMethodDef entry_function =
    fast_method("entry", [](PyObject* self, Arguments arguments, Py_ssize_t count) {
      return guarded([&] {
        const Entry& entry = *nb::inst_ptr<Entry>(self);
        PyObject* const async_op = has_async_op && count ? arguments[count - 1] : Py_False;
        if (count == entry.arity && PyBool_Check(async_op) && !is_traced() &&
            entry.path->group.healthy_core()) [[likely]] {
          const PyGroup::Use use(entry.path->group);
          try {
            nb::object result = (entry.*form)(arguments, async_op == Py_True);
            if (result.is_valid()) return result.release().ptr();
          } catch (const Failure&) {  // the general path meets it too, and knows how to raise it
          }
        }
        return PyObject_Vectorcall(entry.general.ptr(), arguments, count, nullptr);
      });
    });

nb::object make_entry(nb::handle path, std::string_view name, nb::callable general, bool off) {
  Entry entry{nb::borrow(path), general, &nb::cast<NativePath&>(path), off};
  PyMethodDef* function;
  if ((entry.op = find_collective(name))) {
    function = &entry_function<&Entry::collective>;
    entry.arity = entry.op->arity + 1;
  } else if (name == "send" || name == "recv" || name == "recv_at_most") {
    function = &entry_function<&Entry::transfer>;
    entry.is_send = name == "send";
    entry.at_most = name == "recv_at_most";
    entry.arity = 5;
  } else if (name == "all_gather_bytes") {
    function = &entry_function<&Entry::all_gather_bytes, false>;
    entry.arity = 1;
  } else {
    return nb::none();
  }
  return checked(PyCFunction_New(function, nb::cast(std::move(entry)).ptr()));
}

// The framework's callables lead back to the backend, so the collector must see them.
template <class T, nb::object T::*... members>
const PyType_Slot kTraversed[] = {
    {Py_tp_traverse, reinterpret_cast<void*>(+[](PyObject* self, visitproc visit, void* arg) {
       Py_VISIT(Py_TYPE(self));
       if (!nb::inst_ready(self)) return 0;
       for (const auto member : {members...}) Py_VISIT((nb::inst_ptr<T>(self)->*member).ptr());
       return 0;
     })},
    {}};

}  // namespace

void bind_native_path(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Entry>(module, "_Entry",
                    nb::type_slots(kTraversed<Entry, &Entry::path_object, &Entry::general>));
  nb::class_<NativePath>(module, "NativePath",
                         nb::type_slots(kTraversed<NativePath, &NativePath::handle>))
      .def(nb::init<nb::handle>())
      .def("attach",
           [](NativePath& self, nb::dict blocks, nb::callable handle) {
             self.blocks = blocks;
             self.handle = handle;
           })
      .def("entry", make_entry, "op"_a, "general"_a, "off"_a = false)
      .def("drain",
           [](const NativePath& self) {
             self.quietly([](Communicator& core, WaitHooks& hooks) { core.queue.drain(hooks); });
             release_ended_operands();
           })
      .def("settle",
           [](const NativePath& self, uintptr_t start, uintptr_t end, bool writes) {
             const Span memory{reinterpret_cast<byte*>(start), end > start ? end - start : 0};
             self.quietly([&](Communicator& core, WaitHooks& hooks) {
               core.queue.settle(memory, writes, hooks);
             });
           })
      .def("wait_for_sends",
           [](const NativePath& self, double seconds) {
             self.quietly([&](Communicator& core, WaitHooks& hooks) {
               core.group.p2p().wait_for_sends(hooks, deadline_in(seconds));
             });
           })
      .def("open_block", [](NativePath& self) { self.block_thread = std::this_thread::get_id(); })
      .def("take_block",
           [](NativePath& self) {
             nb::list calls;
             for (const auto& [op, arguments] : self.stop_queuing()) {
               nb::list given;
               for (int index = 0; index < op->arity; ++index) given.append(arguments[index]);
               given.append(false);
               calls.append(nb::make_tuple(op->name, nb::tuple(given)));
             }
             return calls;
           })
      .def("run_block", &NativePath::run_block);
}

}  // namespace shm
