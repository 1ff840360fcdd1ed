#include "base/resources.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <vector>

namespace commbackend {
namespace {

// The `index`-th word of a file, unless that is no count: "max" and -1 mean that there is no limit.
std::optional<uint64_t> number_in(const std::string& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = -1;
  while (index-- >= 0) file >> number;
  return file && number >= 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

std::optional<uint64_t> number_after(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  uint64_t number;
  for (std::string word; file >> word;) {
    if (word == key && file >> number) return number;
  }
  return {};
}

// The folders of the process's cgroup and of its ancestors, in version 2 and for `controller` in
// version 1. Some do not exist where a container has mounted only its own part of the tree.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == path.npos) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (unified ? "" : "/" + controller);
    for (; path.size() > 1 && path[0] == '/'; path.erase(path.rfind('/'))) {
      folders.push_back(mount + path + "/");
    }
    folders.push_back(mount + "/");
  }
  return folders;
}

}  // namespace

size_t available_memory(const std::string& root) {
  struct Files {
    const char *limit, *usage, *active_cache, *inactive_cache;
  };
  constexpr Files kVersions[] = {{"memory.max", "memory.current", "active_file", "inactive_file"},
                                 {"memory.limit_in_bytes", "memory.usage_in_bytes",
                                  "total_active_file", "total_inactive_file"}};
  const auto kib = number_after(root + "/proc/meminfo", "MemAvailable:");
  uint64_t least = kib ? *kib << 10 : SIZE_MAX;
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    for (const Files& files : kVersions) {
      const auto limit = number_in(folder + files.limit);
      if (!limit) continue;
      // The kernel drops cached files before it kills.
      const uint64_t room = *limit +
                            number_after(folder + "memory.stat", files.active_cache).value_or(0) +
                            number_after(folder + "memory.stat", files.inactive_cache).value_or(0);
      least = std::min(least, room - std::min(room, number_in(folder + files.usage).value_or(0)));
    }
  }
  return least;
}

std::optional<CpuQuota> cpu_quota(const std::string& root) {
  std::optional<CpuQuota> tightest;
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    auto quota = number_in(folder + "cpu.max"), period = number_in(folder + "cpu.max", 1);
    if (!quota) {
      quota = number_in(folder + "cpu.cfs_quota_us");
      period = number_in(folder + "cpu.cfs_period_us");
    }
    struct stat status;
    if (!quota || !period.value_or(0) || stat(folder.c_str(), &status) != 0) continue;
    const double cores = static_cast<double>(*quota) / *period;
    if (!tightest || cores <= tightest->cores) tightest = {cores, status.st_ino};
  }
  return tightest;
}

}  // namespace commbackend
