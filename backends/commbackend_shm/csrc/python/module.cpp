// The `_core` module. Only this folder knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/resources.h"
#include "kernels/simd.h"
#include "python/native_path.h"
#include "python/pending.h"

namespace commbackend {

// Each transport has a file in this folder, which binds a subclass of `PyGroup`.
namespace shm {
void bind(nb::module_& module);
}
namespace hybrid {
void bind(nb::module_& module);
}
namespace ucx {
void bind(nb::module_& module);
}

namespace {

void translate_failure(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    set_python_error(failure);
  }
}

}  // namespace
}  // namespace commbackend

NB_MODULE(_core, module) {
  using namespace commbackend;
  look_up_objects();
  choose_torch_abi(/*speed=*/false);

  nb::set_leak_warnings(false);  // a symmetric tensor may well outlive the interpreter's clean-up
  nb::register_exception_translator(translate_failure);

  module.attr("ANY_SOURCE") = kAnySource;
  module.def("carries", [](nb::handle dtype) { return dtype_of(dtype).has_value(); });
  module.def("torch_abi", choose_torch_abi, nb::arg("speed"));
  module.def("available_memory", [] { return available_memory(); });
  module.def("cpu_quota", [] {
    const auto quota = cpu_quota();
    return quota ? nb::object(nb::make_tuple(quota->cgroup, quota->cores)) : nb::none();
  });
  module.def("enter_worker", [] { is_worker_thread = true; });
  module.def("simd_levels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
    return names;
  });

  bind_pending(module);
  bind_group(module);
  bind_native_path(module);
  shm::bind(module);
  ucx::bind(module);
  hybrid::bind(module);
}
