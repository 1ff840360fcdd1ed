#include "python/c10d_options.h"

#include <algorithm>
#include <string_view>

namespace shm {
namespace {

// The leading fields of the structs in c10d/Types.hpp.
namespace c10d {

struct ReduceOp {
  const void* vtable;
  uint64_t reference_counts;
  uint8_t code;
  const void* supplement;
};
struct Tail {
  int64_t timeout;  // negative unless it was set
  bool async_op;
};
struct Reducing {
  ReduceOp op;
  Tail tail;
};
struct Reduce {
  ReduceOp op;
  int64_t root, root_tensor;
  Tail tail;
};
struct Broadcast {
  int64_t root, root_tensor;
  Tail tail;
};
struct Rooted {
  int64_t root;
  Tail tail;
};
struct Plain {
  Tail tail;
};
struct Barrier {
  const int64_t *first_device, *devices_end, *devices_capacity;
  struct {
    int64_t timeout;
    uint8_t device[3];
    bool async_op;
  } tail;
};

using enum shm::ReduceOp;
constexpr shm::ReduceOp kOpByCode[] = {kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor};

}  // namespace c10d

template <class Fields>
std::optional<CallOptions> read_fields(const void* address) {
  const Fields& fields = *static_cast<const Fields*>(address);
  if (fields.tail.timeout > 0) return {};
  CallOptions options{.async_op = fields.tail.async_op};
  if constexpr (requires { fields.op; }) {
    if (fields.op.code >= std::size(c10d::kOpByCode)) return {};
    options.op = c10d::kOpByCode[fields.op.code];
  }
  if constexpr (requires { fields.root; }) options.root = fields.root;
  if constexpr (requires { fields.first_device; }) {
    if (fields.first_device != fields.devices_end) return {};
  }
  return options;
}

struct OptionsLayout {
  std::string_view name;
  std::optional<CallOptions> (*read)(const void*);
};
constexpr OptionsLayout kOptionsLayouts[] = {
    {"AllreduceOptions", read_fields<c10d::Reducing>},
    {"AllreduceCoalescedOptions", read_fields<c10d::Reducing>},
    {"ReduceScatterOptions", read_fields<c10d::Reducing>},
    {"ReduceOptions", read_fields<c10d::Reduce>},
    {"BroadcastOptions", read_fields<c10d::Broadcast>},
    {"GatherOptions", read_fields<c10d::Rooted>},
    {"ScatterOptions", read_fields<c10d::Rooted>},
    {"AllgatherOptions", read_fields<c10d::Plain>},
    {"AllToAllOptions", read_fields<c10d::Plain>},
    {"BarrierOptions", read_fields<c10d::Barrier>},
};

// A pybind11 instance of a class with one C++ base begins with the address of its value.
const void* value_of(nb::handle object) {
  return *reinterpret_cast<const void* const*>(object.ptr() + 1);
}

}  // namespace

std::optional<OptionsType> OptionsType::find(const char* name) try {
  const nb::object type = nb::module_::import_("torch._C._distributed_c10d").attr(name);
  const auto* layout = std::ranges::find(kOptionsLayouts, name, &OptionsLayout::name);
  const PyTypeObject* const base = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_base;
  if (layout == std::end(kOptionsLayouts) ||
      !std::string_view(base->tp_name).ends_with("pybind11_object")) {
    return {};
  }
  const OptionsType found(type.inc_ref(), layout->read);
  return found.reads_samples() ? std::optional(found) : std::nullopt;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_AttributeError)) throw;
  return {};
}

std::optional<CallOptions> OptionsType::read(nb::handle object) const {
  const void* const fields = object.type().is(type_) ? value_of(object) : nullptr;
  return fields ? reader_(fields) : std::nullopt;
}

bool OptionsType::reads_samples() const {
  // Whether options with this one value set are read as `is_right` expects.
  const auto reads = [&](const char* field, nb::handle value, auto is_right) {
    if (!nb::hasattr(type_, field)) return true;
    const nb::object sample = type_();
    sample.attr(field) = value;
    return is_right(read(sample));
  };
  const auto is_declined = [](auto options) { return !options; };
  const nb::object their_ops = nb::module_::import_("torch.distributed").attr("ReduceOp");
  bool right =
      nb::hasattr(type_, "asyncOp") &&
      reads("timeout", nb::module_::import_("datetime").attr("timedelta")(1), is_declined) &&
      reads("device_ids", nb::make_tuple(0), is_declined) &&
      reads("rootRank", nb::int_(617), [](auto got) { return got && got->root == 617; });
  for (const bool async_op : {false, true}) {
    right = right && reads("asyncOp", nb::bool_(async_op),
                           [&](auto got) { return got && got->async_op == async_op; });
  }
  for (size_t code = 0; code < kReduceOpCount; ++code) {
    right = right && reads("reduceOp", nb::object(their_ops.attr(kReduceOpNames[code])),
                           [&](auto got) { return got && got->op == ReduceOp(code); });
  }
  return right;
}

}  // namespace shm
