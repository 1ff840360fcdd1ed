// The `_core` module. Only this folder knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/resources.h"
#include "kernels/simd.h"
#include "python/memory.h"
#include "python/native_path.h"
#include "python/pending.h"

namespace shm {
namespace {

void translate_failure(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    set_python_error(failure);
  }
}

}  // namespace
}  // namespace shm

NB_MODULE(_core, module) {
  using namespace shm;
  using namespace nb::literals;
  look_up_objects();

  nb::set_leak_warnings(false);  // a symmetric tensor may well outlive the interpreter's clean-up
  nb::register_exception_translator(translate_failure);

  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_LANES") = kMaxLanes;
  module.attr("ANY_SOURCE") = kAnySource;
  module.def("carries", [](nb::handle dtype) { return dtype_of(dtype).has_value(); });
  module.attr("CONTROL_BYTES") = Layout::kControlBytes;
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

  nb::enum_<Route>(module, "Route")
      .value("auto", Route::kAuto)
      .value("cache", Route::kCache)
      .value("memory", Route::kMemory);

  nb::class_<Tuning>(module, "Tuning")
      .def(nb::init<size_t, size_t, size_t, size_t, size_t, int, std::string, Route,
                    std::vector<int>>(),
           "buffer"_a, "chunk"_a, "one_shot"_a, "lane"_a, "stream"_a, "threads"_a, "simd"_a,
           "route"_a, "domains"_a)
      .def("region_bytes",
           [](const Tuning& tuning, int size) { return Layout(size, tuning).region_bytes(); })
      .def("staging_bytes",
           [](const Tuning& tuning, int size) { return Layout(size, tuning).staging_bytes(); });

  bind_memory(module);
  bind_pending(module);
  bind_group(module);
  bind_native_path(module);
}
