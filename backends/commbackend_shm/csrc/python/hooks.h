#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "base/system.h"

namespace commbackend {

inline thread_local bool is_worker_thread = false;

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

}  // namespace commbackend
