#include "python/native_path.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "calls/block.h"
#include "python/c10d.h"
#include "python/handles.h"

namespace commbackend {

constexpr const char* kBlockName = "the coalescing block";

// The tensors are read again: since their calls, they may have been given other memory.
nb::object NativePath::run_block(nb::list results, bool async_op) {
  const std::vector<QueuedCall> calls = stop_queuing();
  group.throw_if_unusable();
  const PyGroup::Use use(group);
  Health& health = group.core()->health;
  const auto job = std::make_shared<Job>();
  job->block.reserve(calls.size());
  nb::list held;
  for (const auto& [op, arguments] : calls) {
    Operands operands;
    const Reader reader{group.config(), job->block.emplace_back(), operands};
    PyObject* const raw[] = {arguments[0].ptr(), arguments[1].ptr(), arguments[2].ptr(),
                             arguments[3].ptr()};
    if (!op->read(reader, raw)) {
      throw health.blame_one(group.config().rank,
                             std::string("freed or reshaped a tensor of a queued ") + op->name +
                                 " before its block's end");
    }
    append_result(results, operands);
    if (async_op && operands.inputs.is_valid()) held.append(operands.inputs);
  }
  if (async_op && !calls.empty()) {
    return Pending::submit(owner, kBlockName, {nb::tuple(results), held}, job).into_object();
  }
  group.in_order(
      [&](Transport& transport, WaitHooks& hooks) { execute_block(transport, job->block, hooks); });
  return nb::none();
}

nb::object Entry::run(Arguments arguments, bool async_op) const try {
  if (is_traced() || !path->group.healthy_core()) return {};
  const PyGroup::Use use(path->group);
  return (this->*form)(arguments, async_op);
} catch (const Failure&) {
  return {};  // the general path meets the same failure, and raises it properly
}

nb::object Entry::collective(Arguments arguments, bool async_op) const {
  if (path->has_open_blocks()) [[unlikely]] {
    return !async_op && !off && path->queues_this_thread() && enqueue(arguments) ? nb::none()
                                                                                 : nb::object();
  }
  if (!async_op) return path->group.try_run(*op, arguments, off) ? nb::none() : nb::object();
  auto job = std::make_shared<Job>();
  Operands operands;
  Communicator& core = *path->group.core();
  // A skipped call keeps its place in the order, so behind a queued call it would have to block.
  if (off && !core.queue.empty()) return {};
  if (!op->read({path->group.config(), job->call, operands, off}, arguments)) return {};
  if (!off)
    return Pending::submit(path->owner, op->name, std::move(operands), std::move(job))
        .into_object();
  path->group.skip(job->call);
  job->end(/*succeeded=*/true);
  return Pending(path->owner, op->name, std::move(operands), std::move(job)).into_object();
}

bool Entry::enqueue(Arguments arguments) const {
  Call call;
  Operands operands;
  if (!op->read({path->group.config(), call, operands}, arguments)) return false;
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
  const GroupConfig& config = group.config();
  Message message{is_send, {}, {}, 0, 0, at_most};
  if (path->has_open_blocks() || (off && async_op) || !read_message(config, arguments, message)) {
    return {};
  }
  group.with_core([&](Communicator& core, WaitHooks& hooks) {
    core.queue.settle(message.data, /*writes=*/!is_send, hooks);
    if (async_op || off) return;
    const auto transfer = core.messenger.start(message, hooks, /*attended=*/true);
    core.messenger.wait(*transfer, hooks);
    message.peer = transfer->peer;
  });
  if (async_op) return Pending::start(path->owner, message, arguments[0]).into_object();
  if (is_send) return nb::none();
  if (off) std::fill_n(message.data.data, message.data.size, byte{});
  return nb::int_(config.global_ranks[message.peer == kAnySource ? config.rank : message.peer]);
}

// Reads every item before it starts any, so that the general path can have the whole batch.
template <class ReadItem>
nb::object Entry::start_batch(nb::handle list, ReadItem read_item) const {
  if (path->has_open_blocks() || !PyList_CheckExact(list.ptr())) return {};
  const nb::tuple given{list};
  std::vector<BatchItem> items(given.size());
  for (size_t index = 0; const nb::handle each : given) {
    if (!read_item(path->group.config(), each, items[index++])) return {};
  }
  nb::list handles;
  for (const BatchItem& item : items) {
    const Message& message = item.message;
    path->group.with_core([&](Communicator& core, WaitHooks& hooks) {
      core.queue.settle(message.data, /*writes=*/!message.is_send, hooks);
    });
    handles.append(new_handle(path->handle_type,
                              Pending::start(path->owner, message, item.tensor).into_object()));
  }
  return handles;
}

nb::object Entry::start_transfers(Arguments arguments, bool) const {
  return start_batch(arguments[0], read_transfer);
}

nb::object Entry::batch_isend_irecv(Arguments arguments, bool) const {
  return start_batch(arguments[0],
                     [&](const GroupConfig& config, nb::handle p2p_op, BatchItem& item) {
                       return read_p2p_op(config, p2p_op, arguments[1], item);
                     });
}

nb::object Entry::all_gather_bytes(Arguments arguments, bool) const {
  if (path->has_open_blocks() || !PyBytes_CheckExact(arguments[0])) return {};
  const auto span_of = [](PyObject* bytes) {
    return Span{reinterpret_cast<byte*>(PyBytes_AS_STRING(bytes)), size_t(Py_SIZE(bytes))};
  };
  const Span own = span_of(arguments[0]);
  const GroupConfig& config = path->group.config();
  nb::list frames;
  SpanList outputs;
  for (int rank = 0; rank < config.size(); ++rank) {
    const nb::object frame = rank == config.rank
                                 ? nb::borrow(arguments[0])
                                 : checked(PyBytes_FromStringAndSize(nullptr, own.size));
    frames.append(frame);
    outputs.push_back(span_of(frame.ptr()));
  }
  path->group.execute(Call::all_gather(std::move(outputs), own, DType::kUInt8));
  return frames;
}

namespace {

PyMethodDef entry_function =
    fast_method("entry", [](PyObject* self, Arguments arguments, Py_ssize_t count) {
      return guarded([&] {
        const Entry& entry = *nb::inst_ptr<Entry>(self);
        PyObject* const async_op = entry.has_async_op && count ? arguments[count - 1] : Py_False;
        if (count == entry.arity && PyBool_Check(async_op)) [[likely]] {
          if (nb::object result = entry.run(arguments, async_op == Py_True); result.is_valid()) {
            if (async_op == Py_True) result = new_handle(entry.path->handle_type, result);
            return result.release().ptr();
          }
        }
        return PyObject_Vectorcall(entry.general.ptr(), arguments, count, nullptr);
      });
    });

nb::object make_entry(nb::handle path, std::string_view name, nb::callable general, bool off) {
  Entry entry{nb::borrow(path), general, &nb::cast<NativePath&>(path), off};
  if ((entry.op = find_collective(name))) {
    entry.arity = entry.op->arity + 1;
  } else if (name == "send" || name == "recv" || name == "recv_at_most") {
    entry.form = &Entry::transfer;
    entry.is_send = name == "send";
    entry.at_most = name == "recv_at_most";
    entry.arity = 5;
  } else if (name == "batch_isend_irecv") {
    entry.form = &Entry::batch_isend_irecv;
    entry.has_async_op = false;
    entry.arity = 2;
  } else if (name == "start_transfers" || name == "all_gather_bytes") {
    entry.form = name == "start_transfers" ? &Entry::start_transfers : &Entry::all_gather_bytes;
    entry.has_async_op = false;
    entry.arity = name == "start_transfers" ? 1 : 2;
  } else {
    return nb::none();
  }
  return checked(PyCFunction_New(&entry_function, nb::cast(std::move(entry)).ptr()));
}

}  // namespace

const Entry* Entry::behind(nb::handle function) {
  const bool is_entry = PyCFunction_CheckExact(function.ptr()) &&
                        PyCFunction_GET_FUNCTION(function.ptr()) == entry_function.ml_meth;
  return is_entry ? nb::inst_ptr<Entry>(PyCFunction_GET_SELF(function.ptr())) : nullptr;
}

void bind_native_path(nb::module_& module) {
  using namespace nb::literals;
  bind_c10d(module);
  nb::class_<Entry>(module, "_Entry",
                    nb::type_slots(kTraversed<Entry, &Entry::path_object, &Entry::general>));
  nb::class_<NativePath>(module, "NativePath",
                         nb::type_slots(kTraversed<NativePath, &NativePath::handle_type>))
      .def(nb::init<nb::handle>())
      .def("attach",
           [](NativePath& self, nb::dict blocks, nb::type_object handle_type) {
             self.blocks = blocks;
             self.handle_type = handle_type;
             give_native_wait(handle_type);
           })
      .def("entry", make_entry, "op"_a, "general"_a, "off"_a = false)
      .def_static("c10d_method", make_c10d_method)
      .def("is_idle",
           [](const NativePath& self) {
             return !self.group.core() || self.group.core()->queue.is_idle();
           })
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
               core.messenger.wait_for_sends(hooks, deadline_in(seconds));
             });
           })
      .def("waits",
           [](const NativePath& self) {
             std::vector<std::tuple<std::string, double, std::vector<int>>> waits;
             self.quietly([&](Communicator& core, WaitHooks&) {
               for (const auto& [call, since, awaited] : core.health.list_waits()) {
                 const std::chrono::duration<double> age = Clock::now() - since;
                 waits.emplace_back(call, age.count(), awaited);
               }
             });
             return waits;
           })
      .def("seconds_waited",
           [](const NativePath& self) {
             std::chrono::duration<double> total{};
             self.quietly(
                 [&](Communicator& core, WaitHooks&) { total = core.health.time_waited(); });
             return total.count();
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

}  // namespace commbackend
