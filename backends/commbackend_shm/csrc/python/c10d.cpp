#include "python/c10d.h"

#include <algorithm>

#include "python/handles.h"
#include "python/native_path.h"

namespace commbackend {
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
  PyObject *bridge, *gate, *batch, *opts;
} c10d_known;

// The `self` of a method's function.
struct C10dMethod {
  // A null object if it does not take the call.
  nb::object run(Arguments arguments) const;

  const Signature& signature;
  const OptionsClass* options_class;
  nb::object op_name, general, bridge, state, handle_type, finished_type;
};

// An entry's argument. It is null if a list does not have the length that the source expects.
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

// A switch must not skip torch's object collectives, which move lengths and bytes. Only Python can
// tell them from other calls on such tensors.
bool may_carry_objects(nb::handle argument) {
  const Dense dense = read(argument);
  return dense && (dense.dtype == DType::kInt64 || dense.dtype == DType::kUInt8);
}

// DDP's `join` counts the ranks with such a call, whose handle needs more: see `_c10d/work.py`.
bool may_count_ranks(nb::handle tensor) {
  const Dense dense = read(tensor);
  return dense && dense.span.size == size_of(dense.dtype) &&
         nb::cast<int>(tensor.attr("ndim")) == 1;
}

nb::object C10dMethod::run(Arguments arguments) const {
  const auto& known = c10d_known;
  const auto options = read_c10d_call(options_class, arguments[signature.arity - 1]);
  if (!options || (options->async_op && !nb::getattr(bridge, known.batch).is_none())) return {};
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
  if (options->async_op && signature.method == "allreduce" && may_count_ranks(raw[0])) return {};
  const nb::object result = entry->run(raw, options->async_op);
  if (!result.is_valid()) return {};
  if (!options->async_op) return finished_type();
  nb::object handle = with_pending(handle_type(), result);
  nb::setattr(handle, nb::handle(known.bridge), bridge);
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
                            nb::type_object handle_type, nb::type_object finished_type) {
  static PyMethodDef function = {
      "c10d_method", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_c10d_method)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  const Signature* const signature = std::ranges::find(kSignatures, name, &Signature::method);
  if (signature == std::end(kSignatures)) return nb::none();
  const OptionsClass* const type =
      signature->options ? options_class_named(signature->options) : nullptr;
  if (!can_read_c10d_calls(type)) return nb::none();
  C10dMethod method{*signature,  type,         nb::borrow(intern(signature->op)),
                    general,     bridge,       bridge.attr("state"),
                    handle_type, finished_type};
  return checked(PyCFunction_New(&function, nb::cast(std::move(method)).ptr()));
}

void bind_c10d(nb::module_& module) {
  auto& known = c10d_known;
  known.bridge = intern("_bridge");
  known.gate = intern("gate");
  known.batch = intern("batch");
  known.opts = intern("opts");
  using M = C10dMethod;
  nb::class_<M>(module, "_C10dMethod",
                nb::type_slots(kTraversed<M, &M::general, &M::bridge, &M::state, &M::handle_type>));
}

}  // namespace commbackend
