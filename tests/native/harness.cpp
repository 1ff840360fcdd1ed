#include "harness.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <numeric>

namespace commbackend::shm::test {
namespace {

constexpr size_t kHeapBytes = 16 << 20;

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

void fail(const char* file, int line, const std::string& what) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, what.c_str());
  _exit(1);  // the other ranks' threads may be waiting for this one
}

bool add_test(const char* name, void (*body)()) {
  tests().emplace_back(name, body);
  return true;
}

std::shared_ptr<Mapping> new_memory(int regions, size_t region_bytes) {
  const int fd = create_memory_file(regions * region_bytes);
  const auto memory = std::make_shared<Mapping>(fd, regions, region_bytes);
  close(fd);
  return memory;
}

World::World(int size, Tuning tuning, double timeout, bool spins)
    : memory(new_memory(size, Layout(size, tuning).region_bytes())) {
  tuning.claims = true;  // on any CPU, so that the sanitizers see those writes
  Config config{{0, std::vector<int>(size), "test", std::chrono::duration<double>(timeout),
                 size > 2 && !spins},
                tuning};
  std::iota(config.global_ranks.begin(), config.global_ranks.end(), 10);
  const int fd = create_memory_file(size * kHeapBytes);
  const auto heap_memory = std::make_shared<Mapping>(fd, size, kHeapBytes);
  for (; config.rank < size; ++config.rank) {
    heaps.push_back(std::make_shared<Heap>(heap_memory, config.rank));
    groups.push_back(std::make_unique<ShmTransport>(memory, config, heaps.back()));
  }
  close(fd);
}

void World::run(const std::function<void(ShmTransport&, int, WaitHooks&)>& body) {
  std::vector<std::jthread> threads;
  for (size_t rank = 0; rank < groups.size(); ++rank) {
    if (!groups[rank]) continue;
    threads.emplace_back([&, rank] {
      NoHooks hooks;
      body(*groups[rank], rank, hooks);
    });
  }
}

Failure failure_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& failure) {
    return failure;
  }
  fail(__FILE__, __LINE__, "the call did not throw");
}

}  // namespace commbackend::shm::test

// With an argument, it runs only the tests whose names contain that.
int main(int count, char** arguments) {
  std::erase_if(commbackend::shm::test::tests(), [&](const auto& test) {
    return count > 1 && !std::strstr(test.first, arguments[1]);
  });
  for (const auto& [name, body] : commbackend::shm::test::tests()) {
    std::printf("%s\n", name);
    std::fflush(stdout);
    body();
  }
  std::printf("%zu passed, 0 failed\n", commbackend::shm::test::tests().size());
}
