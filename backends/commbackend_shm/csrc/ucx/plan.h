// What one rank sends, receives and combines in a collective. This is where the algorithms are.
//
// Small calls: every rank's input rides in the opening, and each rank computes its own outputs.
// That takes ⌈log₂ n⌉ frames. A pair needs no such rule, since its one frame carries the first
// piece.
//
// All-reduce and reduce: each rank owns a slice. The others stream their parts of it to the owner,
// which combines them in rank order, a piece at a time, and relays each result at once. So a rank
// sends 2(n-1)/n of the tensor. A pair swaps whole tensors, which is as many bytes in one hop.
//
// Broadcast: the root streams a slice to each of the others, which relay it to each other. Each
// rank sends about one tensor's worth.
//
// The rest: each part is streamed straight to the rank that needs it.
#pragma once

#include "calls/call.h"
#include "kernels/kernels.h"
#include "ucx/config.h"

namespace commbackend::ucx {

// The spans shrink from the front as the call goes on.
struct Plan {
  struct Flow {
    Span out;     // streamed to the peer
    Span in;      // filled by the peer's stream, unless the streams are combined
    Span result;  // filled by what the peer relays
  };

  // It throws std::invalid_argument for a root or a reduce op that makes no sense.
  void make(const Call& call, const Config& config, const Kernels& kernels);

  std::vector<Flow> flows;  // by rank; this rank's own is empty

  // If `addend` is not empty, every peer streams as many bytes, and all are combined into `sum`.
  // That is empty where the result is only relayed.
  Reducer reduce = nullptr;
  Span addend, sum;
  // The ranks that are sent each piece that this one has combined or received.
  std::vector<int> relay_to;
  bool is_sliced = false;  // any rank relays

  // This rank's own part, which is only copied.
  Span local_in, local_out;

  // What goes into this rank's block, in place of `Flow::out`.
  std::span<const Span> payload;
  // Where this rank's part starts in a peer's payload. In an all-to-all it depends on the peer.
  size_t payload_offset = 0;
  bool payloads_have_equal_parts = false;
};

}  // namespace commbackend::ucx
