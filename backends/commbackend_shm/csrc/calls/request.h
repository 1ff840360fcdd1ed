#pragma once

#include <algorithm>
#include <optional>

#include "base/system.h"

namespace commbackend {

// Without a deadline, a wait lasts until the group's timeout fails the group.
using Deadline = std::optional<Clock::time_point>;

inline Clock::time_point deadline_in(double seconds) {
  const std::chrono::duration<double> bounded(seconds > 0 ? std::min(seconds, 1e9) : 0);
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(bounded);
}

// Something that goes on after the call that started it: an async collective, or a transfer.
// Once it has ended, the core no longer touches its memory.
class Request {
 public:
  bool ended() const { return state_.load(std::memory_order_acquire) != kPending; }
  bool succeeded() const { return state_.load(std::memory_order_acquire) == kSucceeded; }

  void end(bool succeeded) {
    state_.store(succeeded ? kSucceeded : kFailed);
    if (const auto callback = on_end_.load()) callback();
  }
  // The callback runs on the thread that ends the request, unless it has ended already.
  void on_end(void (*callback)()) { on_end_.store(callback); }

 private:
  enum State : uint8_t { kPending, kSucceeded, kFailed };

  std::atomic<State> state_ = kPending;
  std::atomic<void (*)()> on_end_ = nullptr;
};

// Whether the program's own threads leave a core free for a progress thread.
enum class Cores {
  kSpare,
  kTaken,
  kTakenUntilWait,  // the program computes without a pause, and only then waits for its calls
};

// A progress thread looks this often for requests that nobody waits for, so that starting one needs
// no system call. Each look costs about as much as a wake-up, so it sleeps after a few idle ones.
inline constexpr std::chrono::microseconds kProgressTick{500};
inline constexpr int kIdleTicks = 4;

}  // namespace commbackend
