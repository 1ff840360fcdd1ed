// The threads that share a large message with its caller. Lane 0 is the caller's own.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "base/system.h"

namespace commbackend::shm {

class LanePool {
 public:
  explicit LanePool(std::span<const int> cpus) : cpus_(cpus) {}
  ~LanePool();

  // Runs `work` for each lane, and returns or rethrows once all have ended. While the caller waits
  // for the others it calls `on_tick`. Whatever throws must also make the other lanes end.
  void run(int lanes, const std::function<void(int lane)>& work,
           const std::function<void()>& on_tick);

 private:
  void serve(int lane, uint64_t round);

  const std::span<const int> cpus_;
  std::mutex mutex_;
  std::condition_variable started_, ended_;
  std::vector<std::thread> threads_;  // started on first use
  const std::function<void(int)>* work_ = nullptr;
  uint64_t round_ = 0;
  int lanes_ = 0, running_ = 0;
  bool stopping_ = false;
  std::exception_ptr error_;
};

}  // namespace commbackend::shm
