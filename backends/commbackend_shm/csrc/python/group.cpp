#include "python/group.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/memory.h"
#include "python/pending.h"

namespace shm {

void PyGroup::throw_if_unusable() const {
  if (core()) return core()->group.membership().throw_if_failed();
  throw Failure(
      Failure::Kind::kOther,
      "group '" + config_.name +
          (is_inherited() ? "' belongs to the parent process, and a forked child cannot use it"
                          : "' has been destroyed"));
}

bool PyGroup::try_run(const CollectiveOp& op, Arguments arguments, bool off) const {
  const Use use(*this);
  Call call;
  Operands operands;
  if (!core() || !op.read({core_->group, call, operands, off}, arguments)) return false;
  in_order(
      [&](Group& group, WaitHooks& hooks) { off ? group.skip(call) : group.execute(call, hooks); });
  return true;
}

void PyGroup::close() {
  if (is_inherited()) return void(core_.release());
  if (!open_) return;
  const Use use(*this);
  open_ = false;
  {
    const nb::gil_scoped_release released;
    core_->close();
  }
  release_ended_operands();
}

namespace {

struct Name {
  constexpr Name(const char* text) { std::ranges::copy(std::string_view(text), letters); }
  char letters[24] = {};
};

// The plugin API's shortcuts, which leave the op's last arguments out. Each returns false if it
// declines, or if the group has failed.
template <Name name, int arity>
PyMethodDef shortcut() {
  return fast_method(name.letters, [](PyObject* self, Arguments given, Py_ssize_t count) {
    return guarded([&] {
      static const CollectiveOp& op = *find_collective(name.letters);
      if (count != arity) throw std::invalid_argument("wrong number of arguments");
      PyObject* arguments[] = {Py_None, Py_None, Py_None, Py_None};
      std::copy_n(given, arity, arguments);
      try {
        return PyBool_FromLong(nb::inst_ptr<PyGroup>(self)->try_run(op, arguments));
      } catch (const Failure&) {
        return PyBool_FromLong(false);
      }
    });
  });
}

void run(const PyGroup& self, std::string_view name, nb::args arguments) {
  const CollectiveOp* const op = find_collective(name);
  if (!op || std::cmp_not_equal(arguments.size(), op->arity)) {
    throw nb::type_error("no such op, or the wrong number of arguments");
  }
  if (self.try_run(*op, PySequence_Fast_ITEMS(arguments.ptr()))) return;
  self.throw_if_unusable();
  throw nb::type_error("shm was given tensors that the framework has not staged");
}

Pending start(nb::handle self, bool is_send, nb::handle tensor, int peer, int tag, bool at_most) {
  const Dense dense = read(tensor);
  if (!dense) throw nb::type_error("shm needs a flat CPU tensor of a dtype that it carries");
  return Pending::start(self, {is_send, dense.span, dense.dtype, peer, tag, at_most}, tensor);
}

void skip(const PyGroup& self) try {
  self.in_order([](Group& group, WaitHooks&) { group.skip(); });
} catch (const Failure&) {  // the next live call raises it
}

// After a failure a late peer may still write to a block, so none is handed out again.
std::optional<HeapBlock> allocate(const PyGroup& self, size_t bytes) {
  const Communicator* const core = self.healthy_core();
  byte* const data = core && core->heap ? core->heap->allocate(bytes) : nullptr;
  return data ? std::optional(HeapBlock(core->heap, {data, bytes})) : std::nullopt;
}

std::vector<int> dead_ranks(const PyGroup& self) {
  std::vector<int> ranks;
  for (int rank = 0; self.core() && rank < self.config().size(); ++rank) {
    if (rank != self.config().rank && self.core()->group.membership().has_died(rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

}  // namespace

void bind_group(nb::module_& module) {
  using namespace nb::literals;
  pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });

  static PyMethodDef shortcuts[] = {shortcut<"all_reduce", 2>(),
                                    shortcut<"all_reduce_coalesced", 2>(),
                                    shortcut<"broadcast", 2>(),
                                    shortcut<"all_gather_single", 2>(),
                                    shortcut<"reduce_scatter_single", 3>(),
                                    shortcut<"all_to_all_single", 2>(),
                                    {}};
  const PyType_Slot slots[] = {{Py_tp_methods, shortcuts}, {}};
  nb::class_<PyGroup>(module, "Group", nb::type_slots(slots))
      .def(
          "__init__",
          [](PyGroup* self, const PyMapping& mapping, int rank, std::vector<int> ranks,
             std::string name, double timeout, bool crowded, Tuning tuning, std::vector<int> cpus,
             double cores, std::optional<PyHeap> heap) {
            new (self) PyGroup(mapping.memory,
                               {rank, ranks, name, std::chrono::duration<double>(timeout), crowded,
                                tuning, cpus, cores},
                               heap ? heap->heap : nullptr);
          },
          "memory"_a, "rank"_a, "ranks"_a, "name"_a, "timeout"_a, "crowded"_a, "tuning"_a, "cpus"_a,
          "cores"_a, "heap"_a.none())
      .def("run", run)
      .def("start", start)
      .def("skip", skip)
      .def("allocate", allocate)
      .def("dead_ranks", dead_ranks)
      .def("add_symmetric",
           [](const PyGroup& self, const PyMapping& mapping) {
             self.in_order([&](Group& group, WaitHooks&) { group.add_symmetric(mapping.memory); });
           })
      .def("set_timeout",
           [](const PyGroup& self, double seconds) {
             if (!self.core()) return;
             self.core()->group.membership().set_timeout(std::chrono::duration<double>(seconds));
           })
      .def("abort",
           [](const PyGroup& self, nb::handle type, const std::string& text,
              std::vector<int> ranks) {
             if (self.core()) self.core()->group.membership().fail({kind_of(type), text, ranks});
           })
      .def("close", &PyGroup::close);
}

}  // namespace shm
