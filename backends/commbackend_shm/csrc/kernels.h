// The loops over bytes, built once per instruction set.
#pragma once

#include "types.h"

namespace shm {

// Combines `bytes` of each of the `count` inputs, in their order, and writes the result to `out`
// and, unless it is null, to `also`. Either can be one of the inputs. Nothing need be aligned.
using Reducer = void (*)(byte* out, byte* also, const byte* const* inputs, int count, size_t bytes);

struct Copy {
  byte* out;
  const byte* in;
  size_t bytes;
  // For an output too large for the cache: the lines that it overwrites are not read first.
  bool past_cache;
};

struct Kernels {
  const char* name;
  // Null where the op has no meaning for the dtype.
  Reducer (*reducer)(DType dtype, ReduceOp op);
  // Makes the copies, each of a line or more, side by side. It changes the array.
  void (*copy_together)(Copy* copies, int count);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace shm
