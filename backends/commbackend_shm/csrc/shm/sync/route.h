// Chooses whether a lane's staged data travels from cache to cache, or by way of main memory.
//
// Cores that share a last-level cache hand lines over quickly. Between the dies of an AMD processor
// that is slower than writing past the cache and letting the peer read main memory. The distance
// is measured in every large step, and each writer chooses for itself. For three or more ranks this
// is reasoned from two, where memory was up to three times faster than reading unclaimed lines.
//
// A pair's lines move quickly at any distance (see channel.h), which then only decides whether its
// reducers prefetch them. Going by memory would speed a pair's run of large broadcasts, but make
// broadcasts and all-reduces in turn take half as long again (Zen 4).
#pragma once

#include "shm/config.h"
#include "shm/sync/distance.h"

namespace commbackend::shm {

class RouteSelector {
 public:
  RouteSelector(Route route, bool is_pair)
      : route_(route), is_pair_(is_pair), measures_(route == Route::kAuto && has_dies()) {}

  bool via_memory(size_t bytes) const {
    return bytes >= kLeastBytes && (route_ == Route::kMemory || (!is_pair_ && is_far()));
  }
  // Whether the hardware's prefetcher fetches a peer's lines faster than a reducer's help would.
  bool keeps_up_unaided(size_t bytes) const { return measures_ && bytes >= kLongRun && !is_far(); }
  bool wants_sample(size_t bytes, bool reduces) const {
    return measures_ && (is_pair_ ? reduces && bytes >= kLongRun : bytes >= kLeastBytes);
  }

  void sample(const Word& peers_line) { distance_.sample(peers_line); }

 private:
  static constexpr size_t kLeastBytes = 32 << 10, kLongRun = 256 << 10;

  bool is_far() const { return distance_.is_far(); }

  Route route_;
  bool is_pair_, measures_;
  Distance distance_;
};

}  // namespace commbackend::shm
