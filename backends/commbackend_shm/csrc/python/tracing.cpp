// Asking torch through Python costs a fifth of a small all-reduce. So the two exported C++
// functions behind its answers are called directly, and Python is asked only where they cannot be
// found.
#include "python/tracing.h"

#include <dlfcn.h>

#include <memory>

#include "python/objects.h"

namespace shm {
namespace {

int64_t (*mode_count)();
const std::shared_ptr<void>& (*tracing_state)();
PyObject* python_questions[2];

}  // namespace

void look_up_tracers() {
  const nb::object torch = nb::module_::import_("torch").attr("_C");
  python_questions[0] = nb::getattr(torch, "_len_torch_dispatch_stack").release().ptr();
  python_questions[1] = nb::getattr(torch, "_is_tracing").release().ptr();
  const nb::str path(nb::getattr(torch, "__file__", nb::str("")));
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  // c10::impl::TorchDispatchModeTLS::stack_len() and torch::jit::tracer::getTracingState()
  mode_count = reinterpret_cast<decltype(mode_count)>(
      dlsym(library, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"));
  tracing_state = reinterpret_cast<decltype(tracing_state)>(
      dlsym(library, "_ZN5torch3jit6tracer15getTracingStateEv"));
}

bool is_traced() {
  if (mode_count && tracing_state) [[likely]]
    return mode_count() || tracing_state();
  for (PyObject* const question : python_questions) {
    if (nb::bool_(nb::handle(question)())) return true;
  }
  return false;
}

}  // namespace shm
