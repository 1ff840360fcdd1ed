// The thin layer over Linux and the CPU.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <thread>

namespace commbackend {

using Clock = std::chrono::steady_clock;
using Word = std::atomic<uint32_t>;

// How often a sleeping wait looks at the peers, the deadline and the caller's signals.
inline constexpr std::chrono::milliseconds kTick{20};

// These polls take about 2 µs, which is enough for a peer that is in step. A wait makes them before
// it calls `WaitHooks::will_block`.
inline constexpr int kQuickPolls = 64;

// Sleeps while `word` holds `seen`, until it is woken or `limit` has passed.
void futex_wait(Word& word, uint32_t seen, std::chrono::nanoseconds limit);
void futex_wake_all(Word& word);

// A thread that takes no signals: they must reach the thread that can act on them.
std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body);

// Whether the cores may lie on several dies, between which cache lines are slow to move.
inline bool has_dies() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Whether `copy_string` takes a peer's lines as quickly as claiming them does: AMD, from Zen 5 on.
bool has_fast_strings();

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");  // `yield` does nothing on most cores
#endif
}

// What the embedding program does around a wait. One object serves one call.
class WaitHooks {
 public:
  // Says that the call is about to take a while. One call may say so more than once.
  virtual void will_block() {}
  virtual bool interrupted() { return false; }
  // Lets another transport make progress while this one spins. The caller holds no lock.
  virtual void while_spinning() {}
  // Whether the calling thread shares its core with the program's real work.
  virtual bool in_background() const { return false; }
  // Whether ranks that the waiting transport knows nothing of make its machine crowded.
  virtual bool is_crowded() const { return false; }

 protected:
  ~WaitHooks() = default;
};

struct NoHooks final : WaitHooks {};

struct BackgroundHooks final : WaitHooks {
  bool in_background() const override { return true; }
};

// The first part of a wait: polls until `ready`, and returns false once it is time to sleep.
// `crowded` says that the ranks outnumber the cores, so that spinning keeps a peer from running.
template <class Ready>
bool spin_until(Ready ready, WaitHooks& hooks, bool crowded) {
  using namespace std::chrono_literals;
  crowded = crowded || hooks.is_crowded();
  const bool background = hooks.in_background();
  const auto spin = crowded ? 0us : background ? 30us : 50us;
  // In a virtual machine an idle core is given away, and can take milliseconds to get back.
  const auto stay_awake = background ? spin : crowded ? 1000us : 8000us;
  hooks.will_block();
  for (const auto start = Clock::now(); !ready();) {
    const auto waited = Clock::now() - start;
    if (waited >= stay_awake) return false;
    hooks.while_spinning();
    if (waited < spin) {
      cpu_relax();
    } else {
      std::this_thread::yield();
    }
  }
  return true;
}

}  // namespace commbackend
