#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "kernels/simd.h"
#include "shm/transport.h"

namespace commbackend::shm::bench {

inline std::shared_ptr<Mapping> new_memory(int regions, size_t region_bytes) {
  const int fd = create_memory_file(regions * region_bytes);
  const auto memory = std::make_shared<Mapping>(fd, regions, region_bytes);
  close(fd);
  return memory;
}

inline Config config_of(int size, const Tuning& tuning) {
  Config config{{0, std::vector<int>(size), "benchmark"}, tuning};
  std::iota(config.global_ranks.begin(), config.global_ranks.end(), 0);
  return config;
}

// The seconds that one `action` takes, as the mean over a few milliseconds.
template <class Action>
double seconds_of(Action action) {
  action();
  const auto start = Clock::now();
  for (int calls = 1;; ++calls) {
    action();
    const std::chrono::duration<double> spent = Clock::now() - start;
    if (spent.count() > 4e-3) return spent.count() / calls;
  }
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace commbackend::shm::bench
