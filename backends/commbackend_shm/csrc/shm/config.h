#pragma once

#include "base/system.h"
#include "base/types.h"
#include "calls/config.h"

namespace commbackend::shm {

inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxLanes = 16;

// How staged data reaches a peer: see route.h.
enum class Route { kAuto, kCache, kMemory };

// Every member of a group must have the same tuning: it decides the layout and the protocol.
struct Tuning {
  size_t buffer_bytes = 1 << 20;  // each of a lane's two staging buffers
  size_t chunk_bytes =
      128 << 10;  // what a rank hands each peer in a step; twice that if all share it
  size_t one_shot_bytes = 16 << 10;  // the largest all-reduce that every rank computes whole
  size_t lane_bytes = 1 << 20;       // the least work that is worth another thread
  size_t stream_bytes = 8 << 20;     // a rank's share of the last-level cache
  int lanes = 1;
  std::string simd = "baseline";
  Route route = Route::kAuto;
  std::vector<int> domains = {};  // by rank, equal for those that share a cache; or none at all
  bool claims = has_dies();       // see "Pairs" in sync/channel.h
  bool string_copies = has_fast_strings();  // for a stream's fragments
};

struct Config : GroupConfig {
  Tuning tuning;
};

}  // namespace commbackend::shm
