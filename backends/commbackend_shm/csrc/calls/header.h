// What a rank says about its call. It travels with the first data, and every peer compares it.
#pragma once

#include <string>

#include "calls/call.h"
#include "calls/config.h"

namespace commbackend {

struct Header {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int32_t root = kEveryRank;
  uint64_t count = 0;  // elements; where a call has a part per rank, those of the longest part
  uint64_t sizes = 0;  // a digest of the parts' sizes, where they can differ

  bool operator==(const Header&) const = default;

  // In an all-to-all each rank has sizes of its own, which `header_of` explains.
  bool agrees_with(const Header& other) const {
    if (collective != Collective::kAllToAll) return *this == other;
    return collective == other.collective && dtype == other.dtype;
  }
};

// In an all-to-all, `sizes` is the digests of what this rank sends, less those of what it expects.
// Over all ranks they add up to zero if, and in practice only if, every pair agrees.
Header header_of(const Call& call, int rank, int size);

// A call with its place in the group's order.
struct NumberedCall {
  Header header;
  uint64_t number = 0;         // from one, counting the skipped calls too
  uint32_t skipped_calls = 0;  // how many of the earlier ones were switched off
};

}  // namespace commbackend
