// Limits, read from made-up /proc and /sys trees.
#include "base/resources.h"

#include <filesystem>
#include <fstream>

#include "harness.h"

namespace commbackend::shm::test {
namespace {

struct Tree {
  Tree(std::initializer_list<std::pair<const char*, const char*>> files) {
    CHECK(mkdtemp(root.data()));
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories(std::filesystem::path(root + name).parent_path());
      std::ofstream(root + name) << text << "\n";
    }
  }
  ~Tree() { std::filesystem::remove_all(root); }

  std::string root = std::filesystem::temp_directory_path() / "shm-limits-XXXXXX";
};

constexpr std::pair kMeminfo{"/proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 64 kB"};

TEST(without_a_limit_the_host_decides) {
  const Tree tree{kMeminfo,
                  {"/proc/self/cgroup", "0::/"},
                  {"/sys/fs/cgroup/memory.max", "max"},
                  {"/sys/fs/cgroup/cpu.max", "max 100000"}};
  CHECK(available_memory(tree.root) == 64 << 10 && !cpu_quota(tree.root));
}

TEST(the_tightest_ancestor_limits_a_cgroup) {
  const Tree tree{
      kMeminfo,
      {"/proc/self/cgroup", "0::/pod/rank"},
      {"/sys/fs/cgroup/pod/rank/memory.max", "9000"},
      {"/sys/fs/cgroup/pod/rank/cpu.max", "400000 100000"},
      {"/sys/fs/cgroup/pod/memory.max", "5000"},
      {"/sys/fs/cgroup/pod/memory.current", "4000"},
      {"/sys/fs/cgroup/pod/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100"},
      {"/sys/fs/cgroup/pod/cpu.max", "150000 100000"}};
  CHECK(available_memory(tree.root) == 1300 && cpu_quota(tree.root)->cores == 1.5);
}

TEST(a_version_1_container_sees_its_cgroup_at_the_mount) {
  const Tree tree{kMeminfo,
                  {"/proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"},
                  {"/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000"},
                  {"/sys/fs/cgroup/memory/memory.usage_in_bytes", "6000"},
                  {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000"},
                  {"/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}};
  CHECK(available_memory(tree.root) == 0 && cpu_quota(tree.root)->cores == 0.5);
}

}  // namespace
}  // namespace commbackend::shm::test
