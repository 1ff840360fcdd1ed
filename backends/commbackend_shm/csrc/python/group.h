// `_core.BaseGroup`: a communicator as Python holds it. Each transport binds a subclass, whose
// constructor builds the transport. Everything here needs the GIL.
#pragma once

#include "calls/communicator.h"
#include "python/hooks.h"
#include "python/ops.h"

namespace commbackend {

// How many forks lie between this process and the one that loaded the module.
inline int fork_depth = 0;

class PyGroup {
 public:
  // Keeps the communicator alive through a call, since another thread may `close` the group
  // whenever the GIL is released. Even reading a tensor can release it.
  struct Use {
    explicit Use(const PyGroup& group) : group(group) { ++group.uses_; }
    ~Use() {
      if (--group.uses_ == 0 && !group.open_) group.core_.reset();
    }
    const PyGroup& group;
  };

  explicit PyGroup(std::unique_ptr<Transport> transport)
      : config_(transport->config()), core_(std::make_unique<Communicator>(std::move(transport))) {}
  ~PyGroup() { close(); }

  const GroupConfig& config() const { return config_; }

  // A forked child has neither the group's threads nor its memory, and must not touch them.
  bool is_inherited() const { return fork_depth_ != fork_depth; }
  // Null once the group is closed, and in a forked child.
  Communicator* core() const { return open_ && !is_inherited() ? core_.get() : nullptr; }
  // The same, but also null once the group has failed.
  Communicator* healthy_core() const {
    Communicator* const open = core();
    return open && open->health.healthy() ? open : nullptr;
  }
  void throw_if_unusable() const;

  // Runs `action(communicator, hooks)`, which may release the GIL through the hooks.
  template <class Action>
  void with_core(Action action) const {
    if (!core()) [[unlikely]]
      throw_if_unusable();
    const Use use(*this);
    try {
      PythonHooks hooks;
      action(*core_, hooks);
    } catch (const Interrupted&) {
      throw nb::python_error();
    }
  }

  // Runs `action(transport, hooks)` in its place in the order of calls.
  template <class Action>
  void in_order(Action action) const {
    with_core([&](Communicator& core, WaitHooks& hooks) {
      core.queue.run(hooks, [&](Transport& transport) { action(transport, hooks); });
    });
  }

  // A switched-off collective.
  void skip(const Call& call) const {
    in_order([&](Transport& transport, WaitHooks&) {
      transport.count_skipped_call();
      call.fill_locally(config_.rank, config_.size());
    });
  }
  void execute(const Call& call) const {
    in_order([&](Transport& transport, WaitHooks& hooks) { transport.execute(call, hooks); });
  }

  // A blocking collective. Returns false if it declines the arguments.
  bool try_run(const CollectiveOp& op, Arguments arguments, bool off = false) const;
  void close();

 private:
  const GroupConfig config_;
  const int fork_depth_ = fork_depth;
  bool open_ = true;
  mutable int uses_ = 0;
  mutable std::unique_ptr<Communicator> core_;
};

// The body of a plain CPython function, which the interpreter calls without a layer between: on a
// small tensor, nanobind's dispatch would be a tenth of the call.
template <class Body>
PyObject* guarded(Body body) noexcept try {
  return body();
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
} catch (const Failure& failure) {
  set_python_error(failure);
  return nullptr;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

inline PyMethodDef fast_method(const char* name,
                               PyObject* (*function)(PyObject*, Arguments, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

void bind_group(nb::module_& module);

}  // namespace commbackend
