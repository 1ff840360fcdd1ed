#include "python/ops.h"

#include <algorithm>

#include "kernels/kernels.h"

namespace commbackend {
namespace {

using enum Collective;

constexpr int64_t kLargestTag = INT32_MAX - 2;  // the same limit as in Python

std::optional<int64_t> integer(PyObject* object, int64_t largest) {
  if (!PyLong_CheckExact(object)) return {};
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return value >= 0 && value <= largest ? std::optional(value) : std::nullopt;
}

// The group rank, from whichever of a global rank and a group rank is not None.
std::optional<int> rank_of(const GroupConfig& config, PyObject* global, PyObject* relative,
                           bool zero_by_default = false) {
  if (relative != Py_None) {
    return global == Py_None ? integer(relative, config.size() - 1) : std::nullopt;
  }
  const auto wanted = global == Py_None && zero_by_default ? 0 : integer(global, INT32_MAX);
  const auto& ranks = config.global_ranks;
  const int rank = wanted ? std::ranges::find(ranks, *wanted) - ranks.begin() : config.size();
  return rank < config.size() ? std::optional(rank) : std::nullopt;
}

bool is_sequence(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

bool is_absent(PyObject* list) { return list == Py_None || (is_sequence(list) && !Py_SIZE(list)); }

// A flat tensor stands for any shape.
bool is_like(const Dense& a, const Dense& b) {
  return a.span.size == b.span.size &&
         (a.shape.empty() || b.shape.empty() || std::ranges::equal(a.shape, b.shape));
}

// Whether `whole` is a `part` per rank: joined on dim 0, stacked, or either of them flat.
bool is_whole_of(const Dense& whole, const Dense& part, int size) {
  if (whole.dtype != part.dtype || whole.span.size != part.span.size * size) return false;
  if (whole.shape.empty() || part.shape.empty()) return true;
  const auto rest = whole.shape.subspan(1);
  return (whole.shape[0] == size && std::ranges::equal(rest, part.shape)) ||
         (whole.shape[0] == size * part.shape[0] &&
          std::ranges::equal(rest, part.shape.subspan(1)));
}

// Whether no output overlaps another, or an input.
bool are_apart(std::span<const Span> outputs, std::span<const Span> inputs) {
  if (outputs.size() * (outputs.size() + inputs.size()) <= 32) {
    for (auto output = outputs.begin(); output != outputs.end(); ++output) {
      const auto touches = [&](Span other) { return output->overlaps(other); };
      if (std::any_of(outputs.begin(), output, touches) || std::ranges::any_of(inputs, touches)) {
        return false;
      }
    }
    return true;
  }
  std::vector<Span> sorted(outputs.begin(), outputs.end());
  std::erase_if(sorted, [](Span span) { return span.size == 0; });
  std::ranges::sort(sorted, {}, &Span::data);
  return std::ranges::adjacent_find(sorted, &Span::overlaps) == sorted.end() &&
         std::ranges::none_of(inputs, [&](Span input) {
           const auto next = std::ranges::partition_point(
               sorted, [&](Span output) { return output.data + output.size <= input.data; });
           return next != sorted.end() && next->overlaps(input);
         });
}

// The steps that the readers are made of. Each returns false to decline.
class Steps {
 public:
  enum Side { kOutput, kInput, kInPlace };

  Steps(const Reader& reader, Collective collective)
      : call(reader.call), rank(reader.config.rank), size(reader.config.size()), reader_(reader) {
    call.collective = collective;
  }

  bool root(PyObject* global, PyObject* relative, bool zero_by_default = false) {
    const auto found = rank_of(reader_.config, global, relative, zero_by_default);
    call.root = found.value_or(kEveryRank);
    return found.has_value();
  }
  bool is_root() const { return call.root == rank; }

  // A tensor must have been read first, since the op has to suit its dtype.
  bool reduce_op(PyObject* op) {
    const auto code = reduce_op_of(op);
    call.op = code.value_or(ReduceOp::kSum);
    return code && baseline_kernels.reducer(call.dtype, *code);
  }

  // Every tensor of a call has one dtype.
  Dense look_at(PyObject* tensor, bool shape_matters) {
    Dense dense = read(tensor, shape_matters);
    dense.is_valid = dense && (!has_dtype_ || dense.dtype == call.dtype);
    has_dtype_ = true;
    call.dtype = dense.dtype;
    return dense;
  }

  void hold(Side side, nb::handle operand) {
    (side == kInput ? reader_.operands.inputs : reader_.operands.outputs) = nb::borrow(operand);
  }
  void add(Side side, Span span) {
    if (side != kInput) call.outputs.push_back(span);
    if (side != kOutput) call.inputs.push_back(span);
  }

  Dense tensor(Side side, PyObject* tensor, bool shape_matters = true) {
    Dense dense = look_at(tensor, shape_matters);
    if (dense) {
      hold(side, tensor);
      add(side, dense.span);
    }
    return dense;
  }

  // A list of at least one tensor, of which `accepts(index, dense)` takes each.
  template <class Accepts>
  bool list(Side side, PyObject* list, Accepts accepts, bool shape_matters = true) {
    if (!is_sequence(list) || !Py_SIZE(list)) return false;
    const nb::tuple held{nb::handle(list)};  // the list may change while the GIL is free
    hold(side, held);
    for (int index = 0; const nb::handle tensor : held) {
      const Dense dense = look_at(tensor.ptr(), shape_matters);
      if (!dense || !accepts(index++, dense)) return false;
      add(side, dense.span);
    }
    return true;
  }

  // A tensor per rank, of which this rank's is like `own`; with `all_alike`, every one.
  bool per_rank(Side side, PyObject* tensors, const Dense& own, bool all_alike = false) {
    return is_sequence(tensors) && Py_SIZE(tensors) == size &&
           list(side, tensors, [&](int index, const Dense& dense) {
             return (index != rank && !all_alike) || is_like(dense, own);
           });
  }

  bool on_root_only(Side side, PyObject* tensors, const Dense& own) {
    return is_root() ? per_rank(side, tensors, own, /*all_alike=*/true) : is_absent(tensors);
  }

  // Whether `one` overlaps none of the parts, or else is this rank's own part, used in place.
  bool is_safe(const SpanList& parts, Side side, Span one) const {
    if (!parts.size()) return true;
    const Span own = parts.parts(size)[rank];
    if (own.data != one.data) return are_apart(call.outputs, call.inputs);
    if (side == kOutput) return are_apart(parts, {});
    const auto touches = [&](Span part) { return part.overlaps(one); };
    return std::ranges::count_if(parts, touches) <= 1;
  }

  Call& call;
  const int rank, size;

 private:
  const Reader& reader_;
  bool has_dtype_ = false;
};

using enum Steps::Side;

bool barrier(const Reader&, Arguments) { return true; }

bool all_reduce(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllReduce);
  return steps.tensor(kInPlace, args[0], false) && steps.reduce_op(args[1]);
}

bool any_tensor(int, const Dense&) { return true; }

bool all_reduce_coalesced(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllReduceCoalesced);
  return steps.list(kInPlace, args[0], any_tensor, false) && steps.reduce_op(args[1]) &&
         are_apart(steps.call.outputs, {});
}

bool reduce(const Reader& reader, Arguments args) {
  Steps steps(reader, kReduce);
  return steps.root(args[2], args[3]) &&
         steps.tensor(steps.is_root() ? kInPlace : kInput, args[0], false) &&
         steps.reduce_op(args[1]);
}

bool broadcast(const Reader& reader, Arguments args) {
  Steps steps(reader, kBroadcast);
  return steps.root(args[1], args[2]) &&
         steps.tensor(steps.is_root() ? kInput : kInPlace, args[0], false);
}

bool broadcast_coalesced(const Reader& reader, Arguments args) {
  Steps steps(reader, kBroadcastCoalesced);
  return steps.root(args[1], args[2]) &&
         steps.list(steps.is_root() ? kInput : kInPlace, args[0], any_tensor, false) &&
         are_apart(steps.call.outputs, {});
}

// Gather and scatter: `side` is that of the root's list.
template <Collective collective, Steps::Side side>
bool rooted(const Reader& reader, Arguments args) {
  Steps steps(reader, collective);
  const auto own = steps.tensor(side == kOutput ? kInput : kOutput, args[0]);
  return own && steps.root(args[2], args[3], /*zero_by_default=*/true) &&
         steps.on_root_only(side, args[1], own) &&
         steps.is_safe(side == kOutput ? steps.call.outputs : steps.call.inputs, side, own.span);
}

bool all_gather(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllGather);
  steps.call.is_list_form = true;
  const auto own = steps.tensor(kInput, args[1]);
  return own && steps.per_rank(kOutput, args[0], own) &&
         steps.is_safe(steps.call.outputs, kOutput, own.span);
}

bool reduce_scatter(const Reader& reader, Arguments args) {
  Steps steps(reader, kReduceScatter);
  steps.call.is_list_form = true;
  const auto own = steps.tensor(kOutput, args[0]);
  return own && steps.per_rank(kInput, args[1], own) && steps.reduce_op(args[2]) &&
         steps.is_safe(steps.call.inputs, kInput, own.span);
}

bool all_gather_single(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllGather);
  const auto whole = steps.tensor(kOutput, args[0]), part = steps.tensor(kInput, args[1]);
  return whole && part && is_whole_of(whole, part, steps.size) &&
         steps.is_safe(steps.call.outputs, kOutput, part.span);
}

bool reduce_scatter_single(const Reader& reader, Arguments args) {
  Steps steps(reader, kReduceScatter);
  const auto part = steps.tensor(kOutput, args[0]), whole = steps.tensor(kInput, args[1]);
  return whole && part && is_whole_of(whole, part, steps.size) && steps.reduce_op(args[2]) &&
         steps.is_safe(steps.call.inputs, kInput, part.span);
}

// Two lists, with a whole for each part. `side` is that of the wholes.
bool wholes_and_parts(Steps& steps, Steps::Side side, PyObject* wholes, PyObject* parts) {
  std::vector<Dense> seen;
  SpanList elsewhere;  // the parts that are not in place
  const auto keep = [&](int, const Dense& whole) { return seen.push_back(whole), true; };
  const auto fits = [&](size_t index, const Dense& part) {
    if (index >= seen.size() || !is_whole_of(seen[index], part, steps.size)) return false;
    if (Parts(seen[index].span, steps.size)[steps.rank].data != part.span.data) {
      elsewhere.push_back(part.span);
    }
    return true;
  };
  const Call& call = steps.call;
  if (!steps.list(side, wholes, keep) ||
      !steps.list(side == kOutput ? kInput : kOutput, parts, fits) ||
      call.outputs.size() != call.inputs.size()) {
    return false;
  }
  if (side == kOutput) return are_apart(call.outputs, elsewhere);
  if (elsewhere.size() == seen.size()) return are_apart(call.outputs, call.inputs);
  return are_apart(call.inputs, {}) && are_apart(elsewhere, call.inputs);
}

bool all_gather_coalesced(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllGatherCoalesced);
  return wholes_and_parts(steps, kOutput, args[0], args[1]);
}

bool reduce_scatter_coalesced(const Reader& reader, Arguments args) {
  Steps steps(reader, kReduceScatterCoalesced);
  return wholes_and_parts(steps, kInput, args[1], args[0]) && steps.reduce_op(args[2]);
}

bool all_to_all(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllToAll);
  Dense own{};
  const auto keep_own = [&](int index, const Dense& dense) {
    if (index == steps.rank) own = dense;
    return true;
  };
  return steps.list(kInput, args[1], keep_own) &&
         std::cmp_equal(steps.call.inputs.size(), steps.size) &&
         steps.per_rank(kOutput, args[0], own) && are_apart(steps.call.outputs, steps.call.inputs);
}

// Cuts a tensor's rows into a part per rank.
bool split(const Dense& dense, PyObject* sizes, int size, SpanList& parts) {
  int64_t rows = dense.shape.empty() ? dense.span.size / size_of(dense.dtype) : dense.shape[0];
  if (is_absent(sizes)) return parts.push_back(dense.span), rows % size == 0;
  if (!is_sequence(sizes) || Py_SIZE(sizes) != size) return false;
  const size_t row_bytes = dense.span.size / std::max<int64_t>(rows, 1);
  byte* at = dense.span.data;
  for (int rank = 0; rank < size; ++rank) {
    const auto count = integer(PySequence_Fast_GET_ITEM(sizes, rank), rows);
    if (!count) return false;
    parts.push_back({at, *count * row_bytes});
    at += *count * row_bytes;
    rows -= *count;
  }
  return rows == 0;
}

bool all_to_all_single(const Reader& reader, Arguments args) {
  Steps steps(reader, kAllToAll);
  Call& call = steps.call;
  const auto out = steps.look_at(args[0], true), in = steps.look_at(args[1], true);
  if (!out || !in || out.span.overlaps(in.span) || !split(out, args[2], steps.size, call.outputs) ||
      !split(in, args[3], steps.size, call.inputs) ||
      call.outputs.parts(steps.size)[steps.rank].size !=
          call.inputs.parts(steps.size)[steps.rank].size) {
    return false;
  }
  steps.hold(kOutput, args[0]);
  steps.hold(kInput, args[1]);
  if (reader.off) {  // a skipped call copies what fits of the whole input, ignoring the splits
    call.outputs = call.inputs = {};
    steps.add(kOutput, out.span);
    steps.add(kInput, in.span);
  }
  return true;
}

constexpr CollectiveOp kCollectives[] = {
    {"all_reduce", 2, all_reduce},
    {"all_reduce_coalesced", 2, all_reduce_coalesced},
    {"reduce", 4, reduce},
    {"broadcast", 3, broadcast},
    {"broadcast_coalesced", 3, broadcast_coalesced},
    {"gather", 4, rooted<kGather, kOutput>},
    {"scatter", 4, rooted<kScatter, kInput>},
    {"all_gather", 2, all_gather},
    {"all_gather_single", 2, all_gather_single},
    {"all_gather_coalesced", 2, all_gather_coalesced},
    {"reduce_scatter", 3, reduce_scatter},
    {"reduce_scatter_single", 3, reduce_scatter_single},
    {"reduce_scatter_coalesced", 3, reduce_scatter_coalesced},
    {"all_to_all", 2, all_to_all},
    {"all_to_all_single", 4, all_to_all_single},
    {"barrier", 0, barrier},
};

}  // namespace

const CollectiveOp* find_collective(std::string_view name) {
  const auto* op = std::ranges::find(kCollectives, name, &CollectiveOp::name);
  return op == std::end(kCollectives) ? nullptr : op;
}

bool read_message(const GroupConfig& config, Arguments args, Message& message) {
  const auto dense = read(args[0]);
  const auto tag = integer(args[1], kLargestTag);
  const bool any = !message.is_send && args[2] == Py_None && args[3] == Py_None;
  const auto peer = any ? kAnySource : rank_of(config, args[2], args[3]);
  // A rank sends to itself only in a batch, which is the framework's business.
  if (!dense || !tag || !peer || *peer == config.rank || config.size() == 1) return false;
  message.data = dense.span;
  message.dtype = dense.dtype;
  message.peer = *peer;
  message.tag = *tag;
  return true;
}

bool read_transfer(const GroupConfig& config, nb::handle tuple, BatchItem& item) {
  if (!PyTuple_CheckExact(tuple.ptr()) || Py_SIZE(tuple.ptr()) != 5) return false;
  const Arguments fields = PySequence_Fast_ITEMS(tuple.ptr());
  const auto op = nb::cast<std::string_view>(nb::handle(fields[0]));
  item = {{op == "send", {}, {}, 0, 0, op == "recv_at_most"}, nb::borrow(fields[1])};
  return read_message(config, fields + 1, item.message);
}

bool read_p2p_op(const GroupConfig& config, nb::handle p2p_op, nb::handle group, BatchItem& item) {
  static PyObject *const op = intern("op"), *const name = intern("__name__"),
                         *const group_key = intern("group");
  static PyObject* const keys[] = {intern("tensor"), intern("tag"), intern("peer"),
                                   intern("group_peer")};
  if (!is_p2p_op(p2p_op)) return false;
  const nb::object named = nb::getattr(p2p_op, group_key, Py_None);
  const nb::object verb = nb::getattr(nb::getattr(p2p_op, op, Py_None), name, Py_None);
  if (!(named.is_none() || named.is(group)) || !PyUnicode_CheckExact(verb.ptr())) return false;
  nb::object held[4];
  PyObject* fields[4];
  for (int index = 0; index < 4; ++index) {
    held[index] = nb::getattr(p2p_op, keys[index], nb::handle());
    if (!(fields[index] = held[index].ptr())) return false;
  }
  item = {{!PyUnicode_CompareWithASCIIString(verb.ptr(), "isend"), {}, {}, 0, 0}, held[0]};
  return read_message(config, fields, item.message);
}

}  // namespace commbackend
