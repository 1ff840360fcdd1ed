// What Python needs to make a group on UCX. A build without UCX's headers binds only `HAS_UCX`.
#include "python/group.h"

#ifdef COMMBACKEND_HAS_UCX

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ucx/transport.h"

namespace commbackend::ucx {
namespace {

struct PyWorker {
  std::shared_ptr<Worker> worker;
};

// A contact and a token.
using PyMember = std::pair<nb::bytes, uint64_t>;

Config config_of(const GroupConfig& group, const std::vector<PyMember>& members) {
  Config config{group, {}, Tuning::for_size(group.size())};
  for (const auto& [contact, token] : members) {
    config.members.push_back({std::string(contact.c_str(), contact.size()), token});
  }
  return config;
}

struct PyUcxGroup : PyGroup {
  PyUcxGroup(const PyWorker& worker, const std::vector<PyMember>& members, int rank,
             std::vector<int> ranks, std::string name, double timeout, bool crowded,
             std::vector<int> cpus, double cores)
      : PyGroup(std::make_unique<UcxTransport>(
            worker.worker, config_of({rank, ranks, name, std::chrono::duration<double>(timeout),
                                      crowded, cpus, cores},
                                     members))) {}

  void connect() const {
    in_order([](Transport& transport, WaitHooks& hooks) {
      static_cast<UcxTransport&>(transport).connect(hooks);
    });
  }

  std::pair<uint64_t, uint64_t> sent() const {
    SentCounts counts;
    with_core([&](Communicator& core, WaitHooks&) {
      counts = static_cast<UcxTransport&>(*core.transport).sent();
    });
    return {counts.frames, counts.bytes};
  }
};

}  // namespace

void bind(nb::module_& module) {
  module.attr("HAS_UCX") = true;
  module.attr("UCX_EAGER_BYTES") = kEagerBytes;

  nb::class_<Library>(module, "UcxLibrary")
      .def(nb::init<const std::string&, const std::string&>())
      .def_ro("path", &Library::path)
      .def_prop_ro("version", [](const Library& self) { return self.ucp_get_version_string(); });

  // It keeps the GIL, so that no Python thread's socket is taken for one of UCX's.
  nb::class_<PyWorker>(module, "UcxWorker")
      .def("__init__",
           [](PyWorker* self, const Library& library, const std::string& settings,
              const std::vector<int>& cpus) {
             new (self) PyWorker{Worker::shared(library, settings, cpus)};
           })
      .def_static("is_lost_to_fork", Worker::is_lost_to_fork)
      .def_prop_ro("contact", [](const PyWorker& self) {
        return nb::bytes(self.worker->contact().data(), self.worker->contact().size());
      });

  nb::class_<PyUcxGroup, PyGroup>(module, "UcxGroup")
      .def(nb::init<const PyWorker&, const std::vector<PyMember>&, int, std::vector<int>,
                    std::string, double, bool, std::vector<int>, double>())
      .def("connect", &PyUcxGroup::connect)
      .def("sent", &PyUcxGroup::sent);
}

}  // namespace commbackend::ucx

#else

namespace commbackend::ucx {
void bind(nb::module_& module) { module.attr("HAS_UCX") = false; }
}  // namespace commbackend::ucx

#endif
