// What Python needs to make a group on shared memory, and to allocate from that memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/group.h"
#include "python/shm.h"
#include "shm/transport.h"

namespace commbackend::shm {
namespace {

struct PyHeap {
  std::shared_ptr<Heap> heap;
};

// An allocation, which Python sees as a writable buffer. It keeps its heap alive.
class HeapBlock {
 public:
  HeapBlock(std::shared_ptr<Heap> heap, Span span) : heap_(std::move(heap)), span_(span) {}
  HeapBlock(HeapBlock&&) = default;
  ~HeapBlock() {
    if (heap_) heap_->free(span_.data, span_.size);
  }

  Span span() const { return span_; }

 private:
  std::shared_ptr<Heap> heap_;
  Span span_;
};

struct PyShmGroup : PyGroup {
  PyShmGroup(const PyMapping& mapping, int rank, std::vector<int> ranks, std::string name,
             double timeout, bool crowded, Tuning tuning, std::vector<int> cpus, double cores,
             std::optional<PyHeap> heap)
      : PyGroup(std::make_unique<ShmTransport>(
            mapping.memory,
            Config{
                {rank, ranks, name, std::chrono::duration<double>(timeout), crowded, cpus, cores},
                tuning},
            heap ? heap->heap : nullptr)) {}

  // After a failure a late peer may still write to a block, so none is handed out again.
  std::optional<HeapBlock> allocate(size_t bytes) const {
    const Communicator* const core = healthy_core();
    const auto heap = core ? static_cast<ShmTransport&>(*core->transport).heap() : nullptr;
    byte* const data = heap ? heap->allocate(bytes) : nullptr;
    return data ? std::optional(HeapBlock(heap, {data, bytes})) : std::nullopt;
  }

  void add_symmetric(const PyMapping& mapping) const {
    in_order([&](Transport& transport, WaitHooks&) {
      static_cast<ShmTransport&>(transport).add_symmetric(mapping.memory);
    });
  }
};

void bind_memory(nb::module_& module) {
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
            PyHeap{std::make_shared<Heap>(std::make_shared<Mapping>(fd, ranks, bytes), rank)};
      });

  const auto get_buffer = +[](PyObject* self, Py_buffer* view, int flags) {
    const Span span = nb::inst_ptr<HeapBlock>(self)->span();
    return PyBuffer_FillInfo(view, self, span.data, span.size, /*readonly=*/0, flags);
  };
  const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  nb::class_<HeapBlock>(module, "HeapBlock", nb::type_slots(slots));
}

}  // namespace

void bind(nb::module_& module) {
  using namespace nb::literals;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_LANES") = kMaxLanes;
  module.attr("CONTROL_BYTES") = Layout::kControlBytes;
  bind_memory(module);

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

  nb::class_<PyShmGroup, PyGroup>(module, "Group")
      .def(nb::init<const PyMapping&, int, std::vector<int>, std::string, double, bool, Tuning,
                    std::vector<int>, double, std::optional<PyHeap>>(),
           "memory"_a, "rank"_a, "ranks"_a, "name"_a, "timeout"_a, "crowded"_a, "tuning"_a,
           "cpus"_a, "cores"_a, "heap"_a.none())
      .def("allocate", &PyShmGroup::allocate)
      .def("add_symmetric", &PyShmGroup::add_symmetric);
}

}  // namespace commbackend::shm
