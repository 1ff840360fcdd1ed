// `_core.Group`: a communicator as Python holds it. Everything here needs the GIL.
#pragma once

#include "collectives/communicator.h"
#include "python/hooks.h"
#include "python/ops.h"

namespace shm {

// How many forks lie between this process and the one that loaded the module.
inline int fork_depth = 0;

class PyGroup {
 public:
  // `close` on another thread frees the communicator only once the calls that use it are over.
  // Even reading a tensor can let that thread run.
  struct Use {
    explicit Use(const PyGroup& group) : group(group) { ++group.uses_; }
    ~Use() {
      if (--group.uses_ == 0 && !group.open_) group.core_.reset();
    }
    const PyGroup& group;
  };

  PyGroup(std::shared_ptr<Mapping> memory, const Config& config, std::shared_ptr<Heap> heap)
      : config_(config),
        core_(std::make_unique<Communicator>(std::move(memory), config, std::move(heap))) {}
  ~PyGroup() { close(); }

  const Config& config() const { return config_; }

  // A forked child has neither the group's threads nor its memory, and must not touch them.
  bool is_inherited() const { return fork_depth_ != fork_depth; }
  // Null once it is closed or inherited.
  Communicator* core() const { return open_ && !is_inherited() ? core_.get() : nullptr; }
  // Null too once it has failed.
  Communicator* healthy_core() const {
    Communicator* const open = core();
    return open && open->group.membership().healthy() ? open : nullptr;
  }
  void throw_if_unusable() const;

  // Runs `action(communicator, hooks)`.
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

  // Runs `action(group, hooks)` in its place in the order of calls.
  template <class Action>
  void in_order(Action action) const {
    with_core([&](Communicator& core, WaitHooks& hooks) {
      core.queue.run(hooks, [&](Group& group) { action(group, hooks); });
    });
  }

  // A blocking collective. Returns false if it declines the arguments.
  bool try_run(const CollectiveOp& op, Arguments arguments, bool off = false) const;
  void close();

 private:
  const Config config_;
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

}  // namespace shm
