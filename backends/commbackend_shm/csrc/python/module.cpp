// The `_core` module. Only this folder knows Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "base/resources.h"
#include "kernels/simd.h"
#include "python/native_path.h"
#include "python/pending.h"
#include "python/tracing.h"

namespace shm {
namespace {

void translate_failure(const std::exception_ptr& error, void*) {
  try {
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    // The text may have been cut short in the middle of a character.
    const nb::object text =
        nb::steal(PyUnicode_DecodeUTF8(failure.what(), std::strlen(failure.what()), "replace"));
    const nb::handle type = error_type_of(failure.kind);
    PyErr_SetObject(type.ptr(), type(text, failure.ranks).ptr());
  }
}

}  // namespace
}  // namespace shm

NB_MODULE(_core, module) {
  using namespace shm;
  using namespace nb::literals;
  look_up_objects();
  look_up_tracers();
  nb::set_leak_warnings(false);  // a symmetric tensor may well outlive the interpreter's clean-up
  nb::register_exception_translator(translate_failure);

  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_LANES") = kMaxLanes;
  module.attr("ANY_SOURCE") = kAnySource;
  module.def("carries", [](nb::handle dtype) { return dtype_of(dtype).has_value(); });
  module.def("create_memory_file", create_memory_file);  // conda's Python lacks os.memfd_create
  module.attr("CONTROL_BYTES") = Layout::kControlBytes;
  module.def("available_memory", [] { return available_memory(); });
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
      .def(nb::init<size_t, size_t, size_t, size_t, size_t, int, std::string, Route>(), "buffer"_a,
           "chunk"_a, "one_shot"_a, "lane"_a, "stream"_a, "threads"_a, "simd"_a, "route"_a)
      .def("region_bytes",
           [](const Tuning& tuning, int size) { return Layout(size, tuning).region_bytes(); })
      .def("staging_bytes",
           [](const Tuning& tuning, int size) { return Layout(size, tuning).staging_bytes(); });

  nb::class_<PyMapping>(module, "Mapping")
      .def("__init__",
           [](PyMapping* self, int fd, int regions, size_t bytes) {
             new (self) PyMapping{std::make_shared<Mapping>(fd, regions, bytes)};
           })
      .def("address", [](const PyMapping& mapping, int rank) {
        return reinterpret_cast<uintptr_t>(mapping.memory->region(rank));
      });

  bind_pending(module);
  bind_group(module);
  bind_native_path(module);
}
