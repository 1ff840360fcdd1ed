#include "python/group.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/pending.h"

namespace commbackend {

void PyGroup::throw_if_unusable() const {
  if (core()) return core()->health.throw_if_failed();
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
  if (!core() || !op.read({config_, call, operands, off}, arguments)) return false;
  off ? skip(call) : execute(call);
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

void run(const PyGroup& self, std::string_view name, nb::args arguments) {
  const CollectiveOp* const op = find_collective(name);
  if (!op || std::cmp_not_equal(arguments.size(), op->arity)) {
    throw nb::type_error("no such op, or the wrong number of arguments");
  }
  if (self.try_run(*op, PySequence_Fast_ITEMS(arguments.ptr()))) return;
  self.throw_if_unusable();
  throw nb::type_error("a native backend was given tensors that the framework has not staged");
}

Pending start(nb::handle self, bool is_send, nb::handle tensor, int peer, int tag, bool at_most) {
  const Dense dense = read(tensor);
  if (!dense)
    throw nb::type_error("a native backend needs a flat CPU tensor of a dtype that it carries");
  return Pending::start(self, {is_send, dense.span, dense.dtype, peer, tag, at_most}, tensor);
}

void skip(const PyGroup& self) try {
  self.in_order([](Transport& transport, WaitHooks&) { transport.count_skipped_call(); });
} catch (const Failure&) {  // the next call that is not skipped raises it
}

std::vector<int> dead_ranks(const PyGroup& self) {
  std::vector<int> ranks;
  for (int rank = 0; self.core() && rank < self.config().size(); ++rank) {
    if (rank != self.config().rank && self.core()->health.has_died(rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

}  // namespace

void bind_group(nb::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });

  nb::class_<PyGroup>(module, "BaseGroup")
      .def("run", run)
      .def("start", start)
      .def("skip", skip)
      .def("dead_ranks", dead_ranks)
      .def("set_timeout",
           [](const PyGroup& self, double seconds) {
             if (!self.core()) return;
             self.core()->health.set_timeout(std::chrono::duration<double>(seconds));
           })
      .def("abort",
           [](const PyGroup& self, nb::handle type, const std::string& text,
              std::vector<int> ranks) {
             if (self.core()) self.core()->health.fail({kind_of(type), text, ranks});
           })
      .def("close", &PyGroup::close);
}

}  // namespace commbackend
