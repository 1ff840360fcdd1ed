// Calls and their differences, in words. Ranks are the group's own.
#pragma once

#include <span>

#include "base/error.h"
#include "calls/header.h"
#include "calls/messenger.h"

namespace commbackend {

// As in "all_reduce(SUM, float32, 1024 elements)". The header may be corrupt.
std::string describe(const Header& header, const GroupConfig& config);
// As in "recv(float32, 1024 elements, tag 0)".
std::string describe(const Message& message);

struct CallSignature {
  Header header;
  uint32_t skipped_calls;

  bool operator==(const CallSignature&) const = default;
};

// The error that shows each rank's call.
Failure mismatch(std::span<const CallSignature> calls, uint64_t call_number,
                 const GroupConfig& config);

// For an all-to-all whose sizes do not add up. It names the first pair that disagrees, going by
// `counts(rank, peer)`: the elements that `rank` sends to `peer`, and those that it expects of it.
struct PairCounts {
  uint64_t sends, expects;
};
Failure mismatch(const std::function<PairCounts(int rank, int peer)>& counts, uint64_t call_number,
                 const GroupConfig& config);

// For a receive of this rank's that cannot accept what `sender` has sent.
Failure mismatch(const Message& receive, int sender, DType sent_dtype, size_t sent_bytes,
                 const GroupConfig& config);

}  // namespace commbackend
