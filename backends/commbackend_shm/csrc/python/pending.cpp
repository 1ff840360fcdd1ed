#include "python/pending.h"

#include <nanobind/stl/optional.h>

#include <algorithm>

namespace shm {
namespace {

// A request whose `Pending` has gone.
struct Orphan {
  std::shared_ptr<Request> request;
  Operands operands;
};

// Never destroyed: at exit there is no interpreter left to give the tensors back to.
std::vector<Orphan>& orphans = *new std::vector<Orphan>;
std::atomic<bool> some_orphan_ended = false;

// The core's threads never take the GIL. The main thread may be slow to answer, so starting a
// request releases the orphans too.
void on_orphan_end() {
  if (some_orphan_ended.exchange(true) || !Py_IsInitialized()) return;
  Py_AddPendingCall([](void*) { return release_ended_operands(), 0; }, nullptr);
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
  if (!request_->ended()) orphans.push_back({std::move(request_), std::move(operands_)});
}

Pending Pending::submit(nb::handle group, const char* name, Operands operands,
                        std::shared_ptr<Job> job) {
  nb::inst_ptr<PyGroup>(group)->with_core(
      [&](Communicator& core, WaitHooks&) { core.queue.submit(job); });
  Pending pending(group, name, std::move(operands), std::move(job));
  release_ended_operands();
  return pending;
}

Pending Pending::start(nb::handle group, const Message& message, nb::handle tensor) {
  Pending pending(group, message.is_send ? "isend" : "irecv", {nb::borrow(tensor), {}});
  pending.is_transfer_ = true;
  pending.group().with_core([&](Communicator& core, WaitHooks& hooks) {
    pending.request_ = core.group.p2p().start(message, hooks);
  });
  release_ended_operands();
  return pending;
}

nb::list Pending::result() const {
  nb::list tensors;
  append_result(tensors, operands_);
  return tensors;
}

// Runs `action(whoever moves the request, request, hooks)`.
template <class Action>
bool Pending::with_request(Action action) const {
  bool answer;
  group().with_core([&](Communicator& core, WaitHooks& hooks) {
    answer = is_transfer_ ? action(core.group.p2p(), static_cast<Transfer&>(*request_), hooks)
                          : action(core.queue, static_cast<Job&>(*request_), hooks);
  });
  return answer;
}

bool Pending::wait(std::optional<double> seconds) const {
  if ((!request_ || request_->succeeded()) && !group().is_inherited()) return true;
  const Deadline deadline = seconds ? Deadline(deadline_in(*seconds)) : std::nullopt;
  return with_request([&](auto& mover, auto& request, WaitHooks& hooks) {
    return mover.wait(request, hooks, deadline);
  });
}

bool Pending::done() const {
  if (!group().is_inherited() && (!request_ || request_->ended() || !group().core())) return true;
  return with_request([](auto& mover, auto& request, WaitHooks&) { return mover.poll(request); });
}

std::optional<int> Pending::sender() const {
  if (!is_transfer_ || !request_->succeeded()) return {};
  const auto& transfer = static_cast<const Transfer&>(*request_);
  return transfer.is_send ? std::nullopt : std::optional(transfer.peer);
}

void bind_pending(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Pending>(module, "Pending")
      .def_prop_ro("name", &Pending::name)
      .def_prop_ro("group_source", &Pending::sender)
      .def_prop_ro("source",
                   [](const Pending& self) {
                     const std::optional<int> rank = self.sender();
                     return rank ? self.group().config().global_ranks[*rank] : rank;
                   })
      .def("result", &Pending::result)
      .def("wait", &Pending::wait, "seconds"_a = nb::none())
      .def("done", &Pending::done);
}

}  // namespace shm
