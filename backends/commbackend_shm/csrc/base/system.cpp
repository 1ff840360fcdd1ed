#include "base/system.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace commbackend {

static_assert(sizeof(Word) == sizeof(uint32_t) && Word::is_always_lock_free);

void futex_wait(Word& word, uint32_t seen, std::chrono::nanoseconds limit) {
  const timespec time{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &time, nullptr, 0);
}

void futex_wake_all(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body) {
  struct BlockedSignals {  // a new thread inherits the mask
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } blocked;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  // An OpenMP runtime may have bound the starter to one core.
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  if (!cpus.empty()) pthread_setaffinity_np(thread.native_handle(), sizeof(set), &set);
  return thread;
}

bool has_fast_strings() {
#if defined(__x86_64__)
  constexpr unsigned kZen5 = 0x1a;
  unsigned signature, ebx, ecx, edx;
  __cpuid(1, signature, ebx, ecx, edx);
  return has_dies() && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) >= kZen5;
#else
  return false;
#endif
}

}  // namespace commbackend
