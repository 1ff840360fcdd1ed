// `_core.NativePath`: the entries that the framework's gate calls. `_core.pyi` is their contract.
#pragma once

#include <array>

#include "python/pending.h"

namespace commbackend {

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
  nb::object run_block(nb::list results, bool async_op);

  const nb::object owner;
  const PyGroup& group;
  nb::dict blocks;
  nb::object handle_type = nb::none();
  std::thread::id block_thread;
  std::vector<QueuedCall> queued;
};

// The `self` of an entry's function.
struct Entry {
  // The entry that `function` calls, or null if it is any other callable.
  static const Entry* behind(nb::handle function);

  // A null object if it does not take the call, and a `Pending` for an async one.
  nb::object run(Arguments arguments, bool async_op) const;

  nb::object collective(Arguments arguments, bool async_op) const;
  nb::object transfer(Arguments arguments, bool async_op) const;
  nb::object start_transfers(Arguments arguments, bool) const;
  nb::object batch_isend_irecv(Arguments arguments, bool) const;
  nb::object all_gather_bytes(Arguments arguments, bool) const;
  bool enqueue(Arguments arguments) const;
  template <class ReadItem>
  nb::object start_batch(nb::handle list, ReadItem read_item) const;

  nb::object path_object, general;
  NativePath* path;
  bool off;
  nb::object (Entry::*form)(Arguments, bool) const = &Entry::collective;
  const CollectiveOp* op = nullptr;
  bool is_send = false, at_most = false, has_async_op = true;
  int arity = 0;
};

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

void bind_native_path(nb::module_& module);

}  // namespace commbackend
