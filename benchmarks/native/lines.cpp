// Counts the cache lines of other ranks' regions that a rank reads in one call. The ranks are
// threads, and the compiler has put a call before each of the core's loads: see CMakeLists.txt.
#include <set>
#include <utility>

#include "common.h"

namespace {

thread_local std::set<uintptr_t>* lines_read = nullptr;

void note(const void* address, size_t bytes) {
  if (!lines_read || !bytes) return;
  auto* const lines = std::exchange(lines_read, nullptr);  // the set's own code may be counted too
  const auto first = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t line = first / 64; line <= (first + bytes - 1) / 64; ++line) lines->insert(line);
  lines_read = lines;
}

}  // namespace

extern "C" {
#define ACCESS(bytes)                                                        \
  void __asan_load##bytes##_noabort(void* address) { note(address, bytes); } \
  void __asan_store##bytes##_noabort(void*) {}
ACCESS(1)
ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16) void __asan_loadN_noabort(void* address, size_t bytes) {
  note(address, bytes);
}
void __asan_storeN_noabort(void*, size_t) {}
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
void* __real_memcpy(void* out, const void* in, size_t bytes);
void* __wrap_memcpy(void* out, const void* in, size_t bytes) {
  note(in, bytes);
  return __real_memcpy(out, in, bytes);
}
}

namespace commbackend::shm::bench {
namespace {

// The most that any rank reads in an all-reduce: of the lines that carry flags, and in all.
std::pair<int, int> most_lines(int size, int per_domain, size_t bytes) {
  Tuning tuning{.buffer_bytes = 64 << 10};
  for (int rank = 0; per_domain && rank < size; ++rank) tuning.domains.push_back(rank / per_domain);
  const auto memory = new_memory(size, Layout(size, tuning).region_bytes());
  const Segment segment(memory, size, tuning);
  std::vector<std::unique_ptr<ShmTransport>> groups;
  Config config = config_of(size, tuning);
  config.crowded = true;
  for (; config.rank < size; ++config.rank)
    groups.push_back(std::make_unique<ShmTransport>(memory, config));

  // A rank that has waited for 10 ms looks at all its peers, so each takes the least of some calls.
  std::vector<int> flags(size, INT32_MAX), all(size, INT32_MAX);
  const auto run = [&](int rank) {
    NoHooks hooks;
    std::vector<byte> data(bytes);
    for (int call = 0; call < 20; ++call) {
      std::set<uintptr_t> lines;
      lines_read = &lines;
      groups[rank]->execute(Call::all_reduce({data.data(), bytes}, DType::kFloat32, ReduceOp::kSum),
                            hooks);
      lines_read = nullptr;
      const auto count = [&](const void* start, size_t length) {
        const uintptr_t first = reinterpret_cast<uintptr_t>(start) / 64;
        return std::distance(lines.lower_bound(first), lines.lower_bound(first + length / 64));
      };
      int flag_lines = 0, all_lines = 0;
      for (int peer = 0; peer < size; ++peer) {
        if (peer == rank) continue;
        const LaneControl& lane = segment.control(peer).lanes[0];
        for (const Slot& slot : lane.slots) flag_lines += count(&slot, 64);
        for (const Summary& summary : lane.summaries) flag_lines += count(&summary, 64);
        all_lines += count(memory->region(peer), memory->region_bytes());
      }
      flags[rank] = std::min(flags[rank], flag_lines);
      all[rank] = std::min(all[rank], all_lines);
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(run, rank);
  }
  return {std::ranges::max(flags), std::ranges::max(all)};
}

}  // namespace
}  // namespace commbackend::shm::bench

int main() {
  std::printf("ranks  per domain  bytes  flag lines  all lines\n");
  for (const int size : {2, 8, 16, 32, 64}) {
    for (const int per_domain : {0, 8}) {
      for (const size_t bytes : {8, 512}) {
        if (per_domain >= size) continue;
        const auto [flags, all] = commbackend::shm::bench::most_lines(size, per_domain, bytes);
        std::printf("%5d %11d %6zu %11d %10d\n", size, per_domain ? per_domain : size, bytes, flags,
                    all);
      }
    }
  }
}
