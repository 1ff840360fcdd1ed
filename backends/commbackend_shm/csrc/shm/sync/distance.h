// Whether a peer's core is on another die, by the time to fetch a line that it has just written.
//
// A scheduler or a hypervisor can move a rank at any time, so its users sample as they go.
#pragma once

#include <algorithm>

#include "base/system.h"

namespace commbackend::shm {

class Distance {
 public:
  void sample(const Word& peers_line) {
    const auto start = Clock::now(), before = Clock::now();
    peers_line.load(std::memory_order_acquire);
    const bool far = (Clock::now() - before) - (before - start) > kFar;
    score_ = std::clamp(score_ + (far ? 1 : -1), 0, kSure);
  }

  bool is_far() const { return 2 * score_ > kSure; }

 private:
  static constexpr std::chrono::nanoseconds kFar{65};  // near is about 25, and far over 100
  static constexpr int kSure = 7;                      // so that one stray sample changes nothing

  int score_ = 0;
};

}  // namespace commbackend::shm
