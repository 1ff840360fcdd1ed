// The calls that are asleep waiting for a peer, for `commbackend status`. Any thread may use it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/system.h"

namespace commbackend {

class Waits {
 public:
  struct Wait {
    std::string call;
    Clock::time_point since;
    std::vector<int> awaited;
  };

  // A wait is listed from its first `update` until its end, so a short one costs nothing.
  class Listing {
   public:
    explicit Listing(Waits& waits) : waits_(waits) {}
    Listing(const Listing&) = delete;
    ~Listing() {
      if (!listed_) return;
      const std::lock_guard lock(waits_.mutex_);
      waits_.waits_.erase(this);
    }

    void update(Wait wait) {
      const std::lock_guard lock(waits_.mutex_);
      waits_.waits_[this] = std::move(wait);
      listed_ = true;
    }

   private:
    Waits& waits_;
    bool listed_ = false;
  };

  // Adds its own lifetime to the time that collectives have waited, which shows a straggler.
  class Timer {
   public:
    explicit Timer(Waits& waits) : total_(waits.total_) {}
    Timer(const Timer&) = delete;
    ~Timer() { total_.fetch_add((Clock::now() - start_).count(), std::memory_order_relaxed); }

   private:
    std::atomic<Clock::rep>& total_;
    const Clock::time_point start_ = Clock::now();
  };

  Clock::duration total() const { return Clock::duration(total_.load(std::memory_order_relaxed)); }

  std::vector<Wait> list() const {
    const std::lock_guard lock(mutex_);
    std::vector<Wait> all;
    for (const auto& [listing, wait] : waits_) all.push_back(wait);
    return all;
  }

 private:
  mutable std::mutex mutex_;
  std::map<const Listing*, Wait> waits_;
  std::atomic<Clock::rep> total_ = 0;
};

}  // namespace commbackend
