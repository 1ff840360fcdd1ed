// What Python needs to compose a group from one on shared memory and one on UCX.
#include "python/group.h"

#ifdef COMMBACKEND_HAS_UCX

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "hybrid/transport.h"
#include "python/shm.h"

namespace commbackend::hybrid {
namespace {

using Members = std::vector<std::vector<int>>;

// Keeps another group's transport alive, even once Python has closed that group.
template <class Kind>
struct Borrowed {
  explicit Borrowed(nb::handle group) : object(nb::borrow(group)), use(nb::cast<PyGroup&>(group)) {
    if (!use.group.core()) use.group.throw_if_unusable();
  }
  Kind& transport() const { return dynamic_cast<Kind&>(*use.group.core()->transport); }

  nb::object object;
  PyGroup::Use use;
};

struct Lenders {
  Borrowed<shm::ShmTransport> host;
  Borrowed<ucx::UcxTransport> network;
};

// The lenders come first, so that they are the last to be destroyed.
struct BorrowingTransport final : private Lenders, HybridTransport {
  BorrowingTransport(nb::handle host_group, nb::handle network_group, const shm::PyMapping& board,
                     const Hosts& hosts, bool reproducible)
      : Lenders{Borrowed<shm::ShmTransport>(host_group),
                Borrowed<ucx::UcxTransport>(network_group)},
        HybridTransport(host.transport(), network.transport(), board.memory, hosts,
                        Tuning::for_hosts(hosts, reproducible)) {}
};

struct PyHybridGroup : PyGroup {
  PyHybridGroup(nb::handle host, nb::handle network, const shm::PyMapping& board,
                const Members& members, int rank, bool reproducible)
      : PyGroup(std::make_unique<BorrowingTransport>(host, network, board, Hosts(members, rank),
                                                     reproducible)) {}
};

std::pair<size_t, size_t> board_bytes(const Members& members) {
  const Hosts hosts(members, 0);
  const BoardLayout layout(hosts, Tuning::for_hosts(hosts, /*reproducible=*/false));
  return {layout.region_bytes(), layout.front_bytes()};
}

}  // namespace

void bind(nb::module_& module) {
  nb::class_<PyHybridGroup, PyGroup>(module, "HybridGroup")
      .def(nb::init<nb::handle, nb::handle, const shm::PyMapping&, const Members&, int, bool>())
      .def_static("board_bytes", board_bytes);
}

}  // namespace commbackend::hybrid

#else

namespace commbackend::hybrid {
void bind(nb::module_&) {}
}  // namespace commbackend::hybrid

#endif
