#include "python/c10d.h"

#include <algorithm>

#include "python/c10d_options.h"
#include "python/handles.h"
#include "python/libtorch.h"
#include "python/native_path.h"
#include "python/spare_works.h"

namespace shm {
namespace {

// Where an entry's argument comes from.
struct Source {
  enum Kind : uint8_t {
    kNone,
    kGiven,
    kOnly,        // the one item of a list
    kOnlyOrNone,  // the same, where the list is empty but on the root
    kReduceOp,
    kRoot,
  } kind = kNone;
  uint8_t index = 0;
};
constexpr Source given(uint8_t index) { return {Source::kGiven, index}; }
constexpr Source only(uint8_t index) { return {Source::kOnly, index}; }
constexpr Source on_root(uint8_t index) { return {Source::kOnlyOrNone, index}; }
constexpr Source kNothing, kTheOp{Source::kReduceOp}, kTheRoot{Source::kRoot};

struct Signature {
  std::string_view method;
  const char* op;
  int arity;
  const char* options;  // the type of its last argument; a transfer has none, and is async
  Source sources[4];
};

// clang-format off
constexpr Signature kSignatures[] = {
    {"allreduce", "all_reduce", 2, "AllreduceOptions", {only(0), kTheOp}},
    {"allreduce_coalesced", "all_reduce_coalesced", 2, "AllreduceCoalescedOptions",
     {given(0), kTheOp}},
    {"reduce", "reduce", 2, "ReduceOptions", {only(0), kTheOp, kNothing, kTheRoot}},
    {"reduce_scatter", "reduce_scatter", 3, "ReduceScatterOptions", {only(0), only(1), kTheOp}},
    {"reduce_scatter_single", "reduce_scatter_single", 3, "ReduceScatterOptions",
     {given(0), given(1), kTheOp}},
    {"reduce_scatter_single_coalesced", "reduce_scatter_single", 3, "ReduceScatterOptions",
     {only(0), only(1), kTheOp}},
    {"broadcast", "broadcast", 2, "BroadcastOptions", {only(0), kNothing, kTheRoot}},
    {"allgather", "all_gather", 3, "AllgatherOptions", {only(0), only(1)}},
    {"all_gather_single", "all_gather_single", 3, "AllgatherOptions", {given(0), given(1)}},
    {"all_gather_single_coalesced", "all_gather_single", 3, "AllgatherOptions", {only(0), only(1)}},
    {"gather", "gather", 3, "GatherOptions", {only(1), on_root(0), kNothing, kTheRoot}},
    {"scatter", "scatter", 3, "ScatterOptions", {only(0), on_root(1), kNothing, kTheRoot}},
    {"alltoall", "all_to_all", 3, "AllToAllOptions", {given(0), given(1)}},
    {"all_to_all_single", "all_to_all_single", 5, "AllToAllOptions",
     {given(0), given(1), given(2), given(3)}},
    {"barrier", "barrier", 1, "BarrierOptions", {}},
    {"send", "send", 3, nullptr, {only(0), given(2), kNothing, given(1)}},
    {"recv", "recv_at_most", 3, nullptr, {only(0), given(2), kNothing, given(1)}},
    {"recv_anysource", "recv_at_most", 2, nullptr, {only(0), given(1)}},
};
// clang-format on

// Looked up once, and kept for the life of the process.
struct {
  bool (*is_profiling)(), (*graphs_take_pending_work)();
  PyObject *bridge, *gate, *batch, *keep_count, *opts;
} c10d_known;

// The `self` of a method's function.
struct C10dMethod {
  // A null object if it does not take the call.
  nb::object run(Arguments arguments) const;
  nb::object handle_for(const Entry& entry, nb::handle pending, nb::handle first) const;

  const Signature& signature;
  std::optional<OptionsType> options_type;
  nb::object op_name, general, bridge, state, handle_type, done;
};

// Null unless the source has what its kind needs.
nb::object fetch(Source source, Arguments arguments, const CallOptions& options) {
  if (source.kind == Source::kNone) return nb::none();
  if (source.kind == Source::kReduceOp) return nb::borrow(object_of(options.op));
  if (source.kind == Source::kRoot) return nb::int_(options.root);
  PyObject* const argument = arguments[source.index];
  if (source.kind == Source::kGiven) return nb::borrow(argument);
  if (!PyList_CheckExact(argument)) return {};
  if (Py_SIZE(argument) == 1) return nb::borrow(PyList_GET_ITEM(argument, 0));
  return !Py_SIZE(argument) && source.kind == Source::kOnlyOrNone ? nb::none() : nb::object();
}

// torch's object collectives are never off. They move lengths and bytes.
bool may_carry_objects(nb::handle argument) {
  const Dense dense = read(argument);
  return dense && (dense.dtype == DType::kInt64 || dense.dtype == DType::kUInt8);
}

nb::object C10dMethod::run(Arguments arguments) const {
  const auto& known = c10d_known;
  const auto options =
      options_type ? options_type->read(arguments[signature.arity - 1]) : CallOptions{};
  if (!options || known.is_profiling()) return {};
  if (options->async_op &&
      (known.graphs_take_pending_work() || !nb::getattr(bridge, known.batch).is_none())) {
    return {};
  }
  const nb::object function = nb::getattr(nb::getattr(state, known.gate), op_name);
  const Entry* const entry = Entry::behind(function);
  if (!entry) return {};

  nb::object held[4];
  PyObject* raw[4];
  for (int index = 0; index < entry->arity - 1; ++index) {
    held[index] = fetch(signature.sources[index], arguments, *options);
    if (!(raw[index] = held[index].ptr()) || (entry->off && may_carry_objects(raw[index])))
      return {};
  }
  const nb::object result = entry->run(raw, options->async_op);
  if (!result.is_valid()) return {};
  return options->async_op ? handle_for(*entry, result, held[0]) : done;
}

nb::object C10dMethod::handle_for(const Entry& entry, nb::handle pending, nb::handle first) const {
  if (entry.is_send && nb::inst_ptr<Pending>(pending)->has_succeeded()) return done;
  nb::object handle = with_pending(blank_work(handle_type), pending);
  nb::setattr(handle, nb::handle(c10d_known.bridge), bridge);
  if (signature.method == "allreduce") {
    if (const Dense dense = read(first); dense.span.size == size_of(dense.dtype)) {
      bridge.attr(c10d_known.keep_count)(first, handle);
    }
  }
  return handle;
}

PyObject* call_c10d_method(PyObject* self, Arguments arguments, Py_ssize_t count, PyObject* names) {
  return guarded([&] {
    const C10dMethod& method = *nb::inst_ptr<C10dMethod>(self);
    const bool names_opts =
        names && Py_SIZE(names) == 1 && PyTuple_GET_ITEM(names, 0) == c10d_known.opts;
    if ((!names || names_opts) && count + names_opts == method.signature.arity) [[likely]] {
      if (nb::object result = method.run(arguments); result.is_valid()) {
        return result.release().ptr();
      }
    }
    return PyObject_Vectorcall(method.general.ptr(), arguments, count, names);
  });
}

}  // namespace

nb::object make_c10d_method(std::string_view name, nb::callable general, nb::object bridge,
                            nb::type_object handle_type, nb::object done) {
  static PyMethodDef function = {
      "c10d_method", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_c10d_method)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  const Signature* const signature = std::ranges::find(kSignatures, name, &Signature::method);
  if (signature == std::end(kSignatures) || !c10d_known.is_profiling ||
      !c10d_known.graphs_take_pending_work) {
    return nb::none();
  }
  const auto type = signature->options ? OptionsType::find(signature->options) : std::nullopt;
  if (signature->options && !type) return nb::none();
  keep_spare_works(handle_type);
  C10dMethod method{*signature,  type,   nb::borrow(intern(signature->op)),
                    general,     bridge, bridge.attr("state"),
                    handle_type, done};
  return checked(PyCFunction_New(&function, nb::cast(std::move(method)).ptr()));
}

void bind_c10d(nb::module_& module) {
  auto& known = c10d_known;
  const nb::object torch = nb::module_::import_("torch");
  load_symbol(torch, known.is_profiling, "_ZN5torch8profiler4impl15profilerEnabledEv");
  load_symbol(torch, known.graphs_take_pending_work,
              "_ZN4c10d40allow_inflight_collective_as_graph_inputEv");
  known.bridge = intern("_bridge");
  known.gate = intern("gate");
  known.batch = intern("batch");
  known.keep_count = intern("keep_count");
  known.opts = intern("opts");
  using M = C10dMethod;
  nb::class_<M>(module, "_C10dMethod",
                nb::type_slots(kTraversed<M, &M::general, &M::bridge, &M::state, &M::handle_type>));
}

}  // namespace shm
