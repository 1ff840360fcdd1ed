#include "python/pending.h"

#include <nanobind/stl/optional.h>

#include <algorithm>

namespace commbackend {
namespace {

// A request that is still running although Python has dropped its `Pending`.
struct Orphan {
  std::shared_ptr<Request> request;
  Operands operands;
  Pins pins;
};

// Never destroyed: at exit there is no interpreter left to give the tensors back to.
std::vector<Orphan>& orphans = *new std::vector<Orphan>;
std::atomic<bool> some_orphan_ended = false;

// The core's threads never take the GIL, so they ask the main thread to release the tensors. It may
// be slow to do so, which is why starting a request releases them too.
void on_orphan_end() {
  if (some_orphan_ended.exchange(true) || !Py_IsInitialized()) return;
  Py_AddPendingCall([](void*) { return release_ended_operands(), 0; }, nullptr);
}

PyObject *pin_tensor, *torch_threads;

// `tensors` is a tensor, a tuple or list of the same, or null.
void pin_each(nb::handle tensors, Pins& pins) {
  if (!tensors.is_valid()) return;
  if (PyTuple_CheckExact(tensors.ptr()) || PyList_CheckExact(tensors.ptr())) {
    for (const nb::handle each : tensors) pin_each(each, pins);
  } else {
    pins.push_back(checked(PyObject_CallOneArg(pin_tensor, tensors.ptr())));
  }
}

Cores cores_left(const GroupConfig& config) {
  if (config.cores >= nb::cast<int>(nb::handle(torch_threads)()) + 1) return Cores::kSpare;
  return is_in_backward_pass() ? Cores::kTakenUntilWait : Cores::kTaken;
}

PyObject* wait(PyObject* self, Arguments arguments, Py_ssize_t count) {
  return guarded([&] {
    std::optional<double> seconds;
    if (count && arguments[0] != Py_None) seconds = double(nb::float_(arguments[0]));
    return PyBool_FromLong(nb::inst_ptr<Pending>(self)->wait(seconds));
  });
}

}  // namespace

void release_ended_operands() {
  if (!some_orphan_ended.load(std::memory_order_relaxed) || !some_orphan_ended.exchange(false)) {
    return;
  }
  const auto first = std::partition(orphans.begin(), orphans.end(),
                                    [](const Orphan& orphan) { return !orphan.request->ended(); });
  // Freeing a tensor can run any code, so it happens once the list is in order again.
  const std::vector<Orphan> ended(std::make_move_iterator(first),
                                  std::make_move_iterator(orphans.end()));
  orphans.erase(first, orphans.end());
}

void append_result(nb::list& tensors, const Operands& operands) {
  const nb::object& result = operands.outputs.is_valid() ? operands.outputs : operands.inputs;
  if (!result.is_valid()) return;
  PyTuple_CheckExact(result.ptr()) ? tensors.extend(result) : tensors.append(result);
}

Pending::~Pending() {
  if (!request_ || request_->ended() || group().is_inherited()) return;
  request_->on_end(on_orphan_end);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!request_->ended())
    orphans.push_back({std::move(request_), std::move(operands_), std::move(pins_)});
}

Pending Pending::submit(nb::handle group, const char* name, Operands operands,
                        std::shared_ptr<Job> job) {
  nb::inst_ptr<PyGroup>(group)->with_core([&](Communicator& core, WaitHooks&) {
    core.queue.submit(job, cores_left(core.transport->config()));
  });
  Pending pending(group, name, std::move(operands), std::move(job));
  pending.pin();
  return pending;
}

Pending Pending::start(nb::handle group, const Message& message, nb::handle tensor) {
  Pending pending(group, message.is_send ? "isend" : "irecv", {nb::borrow(tensor), {}});
  pending.is_transfer_ = true;
  if (message.peer != kAnySource) pending.peer_ = message.peer;
  pending.group().with_core([&](Communicator& core, WaitHooks& hooks) {
    core.messenger.set_cores(cores_left(core.transport->config()));
    pending.request_ = core.messenger.start(message, hooks);
  });
  pending.pin();
  return pending;
}

// Pinning comes after the start, so that it overlaps with the wait for the peer's answer.
void Pending::pin() {
  if (!request_->ended()) {
    pin_each(operands_.outputs, pins_);
    pin_each(operands_.inputs, pins_);
  }
  release_ended_operands();
}

nb::object Pending::into_object() && {
  static const nb::handle type = nb::type<Pending>();
  nb::object object = nb::inst_alloc(type);
  new (nb::inst_ptr<Pending>(object)) Pending(std::move(*this));
  nb::inst_mark_ready(object);
  return object;
}

nb::list Pending::result() const {
  nb::list tensors;
  append_result(tensors, operands_);
  return tensors;
}

// Runs `action(the queue or the messenger, request, hooks)`, which says whether the request ended.
template <class Action>
bool Pending::with_request(Action action) const {
  bool answer;
  group().with_core([&](Communicator& core, WaitHooks& hooks) {
    answer = is_transfer_ ? action(core.messenger, static_cast<Transfer&>(*request_), hooks)
                          : action(core.queue, static_cast<Job&>(*request_), hooks);
  });
  if (answer) pins_.clear();
  return answer;
}

bool Pending::wait(std::optional<double> seconds) const {
  if (has_succeeded() && !group().is_inherited()) return pins_.clear(), true;
  const Deadline deadline = seconds ? Deadline(deadline_in(*seconds)) : std::nullopt;
  return with_request([&](auto& mover, auto& request, WaitHooks& hooks) {
    return mover.wait(request, hooks, deadline);
  });
}

bool Pending::done() const {
  if (!group().is_inherited()) {
    if (request_->ended()) return pins_.clear(), true;
    if (!group().core()) return true;
  }
  return with_request([](auto& mover, auto& request, WaitHooks&) { return mover.poll(request); });
}

void Pending::hurry() const {
  if (is_transfer_ || !group().core()) return;
  group().core()->queue.hurry(static_cast<const Job&>(*request_));
}

std::optional<int> Pending::sender() const {
  if (!is_transfer_ || !request_->succeeded()) return {};
  const auto& transfer = static_cast<const Transfer&>(*request_);
  return transfer.is_send ? std::nullopt : std::optional(transfer.peer);
}

void bind_pending(nb::module_& module) {
  pin_tensor = keep(nb::module_::import_("commbackend._base.pins").attr("pin"));
  torch_threads = keep(nb::module_::import_("torch").attr("get_num_threads"));
  static PyMethodDef methods[] = {fast_method("wait", wait), {}};
  const PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};
  nb::class_<Pending>(module, "Pending", nb::type_slots(slots))
      .def_prop_ro("name", &Pending::name)
      .def_prop_ro("group_peer", &Pending::peer)
      .def_prop_ro("group_source", &Pending::sender)
      .def_prop_ro("source",
                   [](const Pending& self) {
                     const std::optional<int> rank = self.sender();
                     return rank ? self.group().config().global_ranks[*rank] : rank;
                   })
      .def("result", &Pending::result)
      .def("hurry", &Pending::hurry)
      .def("done", &Pending::done);
}

}  // namespace commbackend
