// Everything private of torch's that the C++ code uses: names, mangled symbols and struct layouts.
//
// Nothing links to torch, so that one build serves every release. Each use has a name and a probe,
// and it is made only after its probe has passed. Otherwise a fallback gives the same results more
// slowly. `kUses` in torch_abi.cpp lists them. Every function here needs the GIL.
#pragma once

#include <map>
#include <span>
#include <string_view>

#include "python/objects.h"

namespace commbackend {

// Turns the uses that serve only speed on or off, and returns whether each use is now made. They
// are off, and not even probed, until it is called with `speed`. It comes after `look_up_objects`,
// and before any other function here.
std::map<std::string, bool> choose_torch_abi(bool speed);

// A contiguous CPU tensor whose memory holds its values as they are.
struct Dense {
  Span span;
  DType dtype = {};
  std::span<const int64_t> shape;  // empty if it is flat, or has no dims
  bool is_valid = false;           // not an optional, whose copies would be a tenth of a small call

  explicit operator bool() const { return is_valid; }
};

// The result is invalid if `tensor` is anything else. With `shape_matters`, the fallback also
// refuses a tensor of several dims, which leaves its call to the general path.
Dense read(nb::handle tensor, bool shape_matters = false);

// Whether a torch dispatch mode is active on this thread, or torch.jit.trace is running. It is also
// true if this torch gives no way to tell.
bool is_traced();

// It is false if this torch gives no way to tell.
bool is_in_backward_pass();

// What the options of a torch.distributed call say. An op with no reduce op or root ignores those.
struct CallOptions {
  ReduceOp op = ReduceOp::kSum;
  int64_t root = 0;
  bool async_op = true;
};

// One of torch's classes of options.
struct OptionsClass;
// The name must be in torch_abi.cpp's table.
const OptionsClass* options_class_named(std::string_view name);

// Whether `read_c10d_call` can accept calls with such options. Sends and receives have none: null.
bool can_read_c10d_calls(const OptionsClass* options_class);

// It returns nothing for a call that Python has to handle: one that is profiled, one whose work a
// compiled graph may take over, or one whose options are of another class or ask for a timeout,
// devices or PREMUL_SUM.
std::optional<CallOptions> read_c10d_call(const OptionsClass* options_class, nb::handle options);

}  // namespace commbackend
