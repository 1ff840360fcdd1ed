// What a rank says about its call. It travels with the first flag, and every peer compares it.
#pragma once

#include <string>

#include "base/config.h"

namespace shm {

enum class Collective : uint8_t {
  kBarrier,
  kAllReduce,
  kAllReduceCoalesced,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kBroadcastCoalesced,
  kAllGatherCoalesced,
  kReduceScatterCoalesced,
};

struct Header {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int32_t root = -1;
  uint64_t count = 0;  // elements; where a call has a part per rank, those of the longest part
  uint64_t sizes = 0;  // a digest of the parts' sizes, where they can differ

  bool operator==(const Header&) const = default;

  // In an all-to-all each rank has sizes of its own, which all_to_all.cpp checks.
  bool agrees_with(const Header& other) const {
    if (collective != Collective::kAllToAll) return *this == other;
    return collective == other.collective && dtype == other.dtype;
  }
};

// As in "all_reduce(SUM, float32, 1024 elements)". The header can be corrupt.
std::string describe(const Header& header, const Config& config);

// Mixes `value` into a digest.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  uint64_t bits = (digest ^ value) * 0x9e3779b97f4a7c15 + 1;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return bits ^ (bits >> 29);
}

}  // namespace shm
