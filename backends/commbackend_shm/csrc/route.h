// Chooses whether a lane's staged data travels from cache to cache, or by way of main memory.
//
// Cores that share a last-level cache hand lines over quickly. Between the dies of an AMD processor
// that is slower than writing past the cache and letting the peer read main memory. A scheduler or
// a hypervisor can move a rank at any time, so the distance is measured in every large turn, as the
// time to fetch a line that a peer has just written. Each writer chooses for itself.
#pragma once

#include <algorithm>

#include "config.h"
#include "system.h"

namespace shm {

class RouteFinder {
 public:
  explicit RouteFinder(Route route)
      : measures_(route == Route::kAuto && has_dies()),
        score_(route == Route::kMemory ? kSure : 0) {}

  bool via_memory(size_t bytes) const { return bytes >= kLeastBytes && 2 * score_ > kSure; }
  bool wants_sample(size_t bytes) const { return measures_ && bytes >= kLeastBytes; }

  void sample(const Word& peers_line) {
    const auto start = Clock::now(), before = Clock::now();
    peers_line.load(std::memory_order_acquire);
    const bool far = (Clock::now() - before) - (before - start) > kFar;
    score_ = std::clamp(score_ + (far ? 1 : -1), 0, kSure);
  }

 private:
  static constexpr size_t kLeastBytes = 32 << 10;
  static constexpr std::chrono::nanoseconds kFar{65};  // near is about 25, and far over 100
  static constexpr int kSure = 7;                      // so that one stray sample changes nothing

  static bool has_dies() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
  }

  bool measures_;
  int score_;
};

}  // namespace shm
