// Runs a group's collectives one at a time and in call order, whichever threads make them.
//
// An async call is not handed to another thread. If it is small and first in line, its caller
// posts it on the spot, and whoever waits for it finishes it. A progress thread takes over the
// calls that nobody has come for within a tick or two, and large ones at once. Running that thread
// on a busy core costs tens of microseconds, so its tick is longer when no core is free.
#pragma once

#include <condition_variable>
#include <deque>

#include "calls/transport.h"

namespace commbackend {

// An async call, or the calls of a coalescing block.
struct Job : Request {
  Call call;
  std::vector<Call> block;
  uint64_t number = 0;
  bool published = false;  // the peers need nothing more of it from this rank

  std::span<const Call> calls() const { return block.empty() ? std::span(&call, 1) : block; }
};

// Any thread may use it. A thread that is interrupted in a call that it runs fails the group.
class CallQueue {
 public:
  explicit CallQueue(Transport& transport) : transport_(transport), health_(transport.health()) {}
  ~CallQueue() { close(); }

  // Finishes the queue, and then runs `action(transport)` as the transport's only user.
  template <class Action>
  void run(WaitHooks& hooks, Action action) {
    if (!try_acquire_idle()) [[unlikely]]
      acquire_idle(hooks);
    const Release release{*this};
    action(transport_);
  }

  // It does not block. The memory must stay valid until the job has ended.
  void submit(const std::shared_ptr<Job>& job, Cores cores = Cores::kSpare);
  // False if the deadline passed, and the job goes on.
  bool wait(Job& job, WaitHooks& hooks, Deadline deadline = {});
  // Whether it has ended, well or badly. It does not block.
  bool poll(Job& job);
  // Has the progress thread run the job now, for a caller that may never wait for it.
  void hurry(const Job& job);

  bool empty() const { return !length_.load(std::memory_order_acquire); }
  // Whether `drain` would return, or refuse this thread, at once.
  bool is_idle() const { return empty() || owner_.load() == std::this_thread::get_id(); }
  // Waits until every job has ended, and does not throw if one failed.
  void drain(WaitHooks& hooks);
  // The same, but only up to the last job that conflicts with this use of the memory.
  void settle(Span memory, bool writes, WaitHooks& hooks);

  // Fails the queued jobs and stops the thread. The `Health` must have been closed first.
  void close();

 private:
  static constexpr auto kAsleep = std::chrono::microseconds::max();

  struct Release {
    CallQueue& queue;
    ~Release() { queue.release(); }
  };

  bool try_acquire() {
    std::thread::id nobody;
    return owner_.compare_exchange_strong(nobody, std::this_thread::get_id());
  }
  bool try_acquire_idle() {
    if (!try_acquire()) return false;
    if (empty()) return true;
    release();
    return false;
  }
  void release() { owner_.store({}, std::memory_order_release); }
  void acquire_idle(WaitHooks& hooks);
  void refuse_reentry() const;

  bool can_finish_at_once(const Job& job);
  bool advance(WaitHooks& hooks, bool may_block);
  void end_first(bool succeeded);
  void hand_over(const Job& job);
  bool await(Job& job, WaitHooks& hooks, Deadline deadline);
  void serve();

  Transport& transport_;
  Health& health_;
  std::atomic<std::thread::id> owner_;  // the thread that is using the transport
  std::atomic<size_t> length_ = 0;
  std::atomic<int> sleepers_ = 0;

  std::mutex mutex_;
  std::condition_variable ended_, woken_;
  std::deque<std::shared_ptr<Job>> jobs_;
  uint64_t submitted_ = 0;
  uint64_t due_ = 0;                          // the progress thread runs the jobs up to this number
  std::chrono::microseconds tick_ = kAsleep;  // how often it looks for more
  bool stopping_ = false;
  std::thread thread_;  // started on first use

  // Waking the thread only slows a program that waits for each call as soon as it has made it.
  std::atomic<Clock::time_point> large_submitted_{};
  std::atomic<int> prompt_waits_ = 0;
};

}  // namespace commbackend
