// The loops over bytes, built once per instruction set.
#pragma once

#include "base/types.h"

namespace commbackend {

// The lines that a reducer asks for ahead of its loop.
struct Prefetch {
  bool cold = false;  // those of the tensors, as in `Copy`
  bool also = true;   // those of `also`, which a peer holds
};

// Combines `bytes` of each of the `count` inputs, in their order, and writes the result to `out`
// and, unless it is null, to `also`. Either can be one of the inputs. Nothing need be aligned.
using Reducer = void (*)(byte* out, byte* also, const byte* const* inputs, int count, size_t bytes,
                         Prefetch prefetch);

struct Copy {
  byte* out;
  byte* in;
  size_t bytes;
  // The data is far from the core, so it is fetched ahead. The hardware's own prefetcher stops at
  // the end of each page.
  bool cold = false;
  // The lines that it overwrites are neither read first nor kept.
  bool past_cache = false;
  // Scribbles on each line of `in` once it is read: see "Pairs" in shm/sync/channel.h.
  bool claims = false;
};

struct Kernels {
  const char* name;
  // Null where the op has no meaning for the dtype.
  Reducer (*reducer)(DType dtype, ReduceOp op);
  // Makes the copies side by side. One can overwrite the `in` of an earlier one, if both start at
  // the same address, on a line's boundary; no others may overlap.
  void (*copy_together)(const Copy* copies, int count);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace commbackend
