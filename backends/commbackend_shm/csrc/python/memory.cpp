#include "python/memory.h"

#include "base/resources.h"

namespace shm {

namespace nb = nanobind;

void bind_memory(nb::module_& module) {
  module.def("available_memory", [] { return available_memory(); });
  module.def("create_memory_file", create_memory_file);  // conda's Python lacks os.memfd_create

  nb::class_<PyMapping>(module, "Mapping")
      .def("__init__",
           [](PyMapping* self, int fd, int regions, size_t bytes) {
             new (self) PyMapping{std::make_shared<Mapping>(fd, regions, bytes)};
           })
      .def("address", [](const PyMapping& mapping, int rank) {
        return reinterpret_cast<uintptr_t>(mapping.memory->region(rank));
      });

  nb::class_<PyHeap>(module, "Heap")
      .def("__init__", [](PyHeap* self, int fd, int ranks, size_t bytes, int rank) {
        new (self)
            PyHeap{std::make_shared<Heap>(std::make_shared<Mapping>(fd, ranks, bytes), fd, rank)};
      });

  const auto get_buffer = +[](PyObject* self, Py_buffer* view, int flags) {
    const Span span = nb::inst_ptr<HeapBlock>(self)->span();
    return PyBuffer_FillInfo(view, self, span.data, span.size, /*readonly=*/0, flags);
  };
  const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  nb::class_<HeapBlock>(module, "HeapBlock", nb::type_slots(slots));
}

}  // namespace shm
