// The ops of the native path, and how each reads its raw arguments.
//
// A reader accepts only arguments that would pass the checks in Python, and makes the same `Call`
// of them that the general path would. It declines anything else, without an error.
#pragma once

#include <string_view>

#include "calls/call.h"
#include "calls/config.h"
#include "calls/messenger.h"
#include "python/torch_abi.h"

namespace commbackend {

using Arguments = PyObject* const*;

// What a call's pointers lead into. Each is a tensor, a tuple of tensors, or null.
struct Operands {
  nb::object outputs, inputs;
};

struct Reader {
  const GroupConfig& config;
  Call& call;
  Operands& operands;
  bool off = false;
};

struct CollectiveOp {
  const char* name;
  int arity;  // without `async_op`, which comes last
  bool (*read)(const Reader& reader, Arguments arguments);
};

// Null if there is none of that name.
const CollectiveOp* find_collective(std::string_view name);

// Reads (tensor, tag, global peer, group peer) into a message whose `is_send` is set.
bool read_message(const GroupConfig& config, Arguments arguments, Message& message);

// One send or receive of a batch.
struct BatchItem {
  Message message;
  nb::object tensor;
};
// From a tuple of the op and its arguments. Returns false to decline.
bool read_transfer(const GroupConfig& config, nb::handle tuple, BatchItem& item);
// The same from a P2POp, if it names `group` or none.
bool read_p2p_op(const GroupConfig& config, nb::handle p2p_op, nb::handle group, BatchItem& item);

}  // namespace commbackend
