#pragma once

#include <functional>
#include <random>
#include <string>

#include "shm/transport.h"

namespace commbackend::shm::test {

inline constexpr DType kWord = DType::kUInt32;
inline const Call kBarrierCall;

[[noreturn]] void fail(const char* file, int line, const std::string& what);

#define CHECK(condition) \
  ((condition) ? void() : ::commbackend::shm::test::fail(__FILE__, __LINE__, #condition))

bool add_test(const char* name, void (*body)());

#define TEST(name)                                                                  \
  static void name();                                                               \
  static const bool name##_added = ::commbackend::shm::test::add_test(#name, name); \
  static void name()

std::shared_ptr<Mapping> new_memory(int regions, size_t region_bytes);

// Groups for every rank. They use one mapping, since the sanitizers know memory by its address.
// With `spins`, even three or more wait as if each had a core.
struct World {
  explicit World(int size, Tuning tuning = {}, double timeout = 60, bool spins = false);

  // Runs `body` for each rank on a thread of its own.
  void run(const std::function<void(ShmTransport& group, int rank, WaitHooks& hooks)>& body);

  std::shared_ptr<Mapping> memory;
  std::vector<std::shared_ptr<Heap>> heaps;
  std::vector<std::unique_ptr<ShmTransport>> groups;
};

template <class T>
Span span_of(T* data, size_t count) {
  return {reinterpret_cast<byte*>(data), count * sizeof(T)};
}

template <class T>
Span span_of(std::vector<T>& values) {
  return span_of(values.data(), values.size());
}

// The failure that `action` throws.
Failure failure_of(const std::function<void()>& action);

inline bool says(const Failure& failure, std::string_view words) {
  return std::string_view(failure.what()).find(words) != std::string_view::npos;
}

}  // namespace commbackend::shm::test
