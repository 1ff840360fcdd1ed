// The calls that sleep until a peer comes, for whoever asks where a rank is. Any thread may use it.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/system.h"

namespace shm {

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

  std::vector<Wait> list() const {
    const std::lock_guard lock(mutex_);
    std::vector<Wait> all;
    for (const auto& [listing, wait] : waits_) all.push_back(wait);
    return all;
  }

 private:
  mutable std::mutex mutex_;
  std::map<const Listing*, Wait> waits_;
};

}  // namespace shm
