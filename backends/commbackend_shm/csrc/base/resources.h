// What the host and the process's control groups leave it.
#pragma once

#include <optional>
#include <string>

#include "base/types.h"

namespace commbackend {

// `root` stands for "/", so that a test can make up its own /proc and /sys.

// The bytes that the process can take without waking an OOM killer.
size_t available_memory(const std::string& root = "");

struct CpuQuota {
  double cores;
  uint64_t cgroup;  // equal for processes that share the quota
};
// The tightest one, if there is any.
std::optional<CpuQuota> cpu_quota(const std::string& root = "");

}  // namespace commbackend
