// Chooses whether a lane's staged data travels from cache to cache, or by way of main memory.
//
// Cores that share a last-level cache hand lines over quickly. Between the dies of an AMD processor
// that is slower than writing past the cache and letting the peer read main memory. A scheduler or
// a hypervisor can move a rank at any time, so the distance is measured in every large step, as the
// time to fetch a line that a peer has just written. Each writer chooses for itself.
//
// A pair's lines move quickly at any distance (see channel.h), which then only decides whether its
// reducers prefetch them.
#pragma once

#include <algorithm>

#include "base/config.h"
#include "base/system.h"

namespace shm {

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

  void sample(const Word& peers_line) {
    const auto start = Clock::now(), before = Clock::now();
    peers_line.load(std::memory_order_acquire);
    const bool far = (Clock::now() - before) - (before - start) > kFar;
    score_ = std::clamp(score_ + (far ? 1 : -1), 0, kSure);
  }

 private:
  static constexpr size_t kLeastBytes = 32 << 10, kLongRun = 256 << 10;
  static constexpr std::chrono::nanoseconds kFar{65};  // near is about 25, and far over 100
  static constexpr int kSure = 7;                      // so that one stray sample changes nothing

  bool is_far() const { return 2 * score_ > kSure; }

  Route route_;
  bool is_pair_, measures_;
  int score_ = 0;
};

}  // namespace shm
