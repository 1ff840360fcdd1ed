#include "calls/queue.h"

#include <algorithm>
#include <utility>

#include "calls/block.h"

namespace commbackend {
namespace {

using namespace std::chrono_literals;

struct Pace {
  std::chrono::microseconds tick;
  size_t large_bytes;  // from here on, a call is worth waking the thread for
};
// Indexed by `Cores`. If no core is free, the thread may wait a time slice of about 2 ms for one.
constexpr Pace kPaces[] = {{kProgressTick, 128 << 10}, {2ms, 4 << 20}, {20ms, SIZE_MAX}};
// A program that waits this soon after a large call has no work to overlap with it.
constexpr auto kPrompt = 100us;
constexpr int kPromptWaitsToTrust = 3;

}  // namespace

void CallQueue::submit(const std::shared_ptr<Job>& job, Cores cores) {
  size_t bytes = 0;
  for (const Call& call : job->calls()) bytes += call.bytes();

  std::unique_lock lock(mutex_);
  health_.throw_if_failed();
  if (!thread_.joinable()) {
    const std::string name = std::string(transport_.name()) + "-async";
    thread_ = start_thread(name.c_str(), transport_.config().cpus, [this] { serve(); });
  }
  if (jobs_.empty() && job->block.empty() && try_acquire()) {
    const Release release{*this};
    job->published = transport_.post(job->call) == Transport::Posted::kAll;
    length_.store(1, std::memory_order_relaxed);  // before anyone else can have the transport
  }
  job->number = ++submitted_;
  jobs_.push_back(job);
  length_.store(jobs_.size(), std::memory_order_relaxed);

  const Pace pace = kPaces[static_cast<int>(job->published ? Cores::kTakenUntilWait : cores)];
  bool wakes = pace.tick < tick_;
  if (wakes || jobs_.size() == 1) tick_ = pace.tick;
  if (bytes >= pace.large_bytes) {
    // If the last large call has not been waited for yet, the program overlaps its calls.
    if (large_submitted_.exchange(Clock::now()) != Clock::time_point()) prompt_waits_ = 0;
    if (prompt_waits_ < kPromptWaitsToTrust) {
      due_ = submitted_;
      wakes = true;
    }
  }
  lock.unlock();
  if (wakes) woken_.notify_one();
}

bool CallQueue::wait(Job& job, WaitHooks& hooks, Deadline deadline) {
  if (large_submitted_.load(std::memory_order_relaxed) != Clock::time_point()) {
    const bool prompt = Clock::now() - large_submitted_.exchange({}) < kPrompt;
    prompt_waits_ = prompt ? std::min(prompt_waits_ + 1, kPromptWaitsToTrust) : 0;
  }
  if (!await(job, hooks, deadline)) return false;
  if (!job.succeeded()) health_.throw_if_failed();
  return true;
}

bool CallQueue::poll(Job& job) {
  NoHooks hooks;
  while (!job.ended() && advance(hooks, /*may_block=*/false)) {
  }
  return job.ended();
}

void CallQueue::hurry(const Job& job) {
  const std::lock_guard lock(mutex_);
  if (!job.published) hand_over(job);
}

void CallQueue::drain(WaitHooks& hooks) {
  if (empty()) return;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Job> last = jobs_.empty() ? nullptr : jobs_.back();
  lock.unlock();
  if (last) await(*last, hooks, {});
}

void CallQueue::settle(Span memory, bool writes, WaitHooks& hooks) {
  if (empty()) return;
  std::shared_ptr<Job> last;
  std::unique_lock lock(mutex_);
  for (const std::shared_ptr<Job>& job : jobs_) {
    for (const Call& call : job->calls()) {
      if (call.conflicts_with(memory, writes)) last = job;
    }
  }
  lock.unlock();
  if (last) await(*last, hooks, {});
}

void CallQueue::close() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  woken_.notify_one();
  if (thread.joinable()) thread.join();
  NoHooks hooks;
  while (advance(hooks, /*may_block=*/true)) {  // each one fails at once
  }
}

void CallQueue::acquire_idle(WaitHooks& hooks) {
  for (drain(hooks); !try_acquire_idle(); drain(hooks)) {
    refuse_reentry();
    hooks.will_block();
    std::this_thread::sleep_for(50us);
    health_.throw_if_failed();
  }
}

void CallQueue::refuse_reentry() const {
  if (owner_.load() == std::this_thread::get_id()) {
    throw std::logic_error("a signal handler called a collective within another");
  }
}

bool CallQueue::can_finish_at_once(const Job& job) {
  return job.block.empty() && transport_.post(job.call) != Transport::Posted::kNothing &&
         transport_.can_finish_at_once();
}

// Runs the first job to its end. It returns false instead if there is none, if another thread has
// the transport, or if the job would have to wait and `may_block` is false.
bool CallQueue::advance(WaitHooks& hooks, bool may_block) {
  if (!try_acquire()) return false;
  std::unique_lock lock(mutex_);
  const Job* const job = jobs_.empty() ? nullptr : jobs_.front().get();
  lock.unlock();
  try {
    health_.throw_if_failed();
    if (!job || !(may_block || can_finish_at_once(*job))) {
      release();
      return false;
    }
    execute_block(transport_, job->calls(), hooks);
  } catch (const Interrupted&) {
    end_first(false);
    throw;
  } catch (const std::exception& error) {
    if (!job) return release(), false;
    // This does nothing if the error is the group's own failure.
    health_.blame_one(transport_.config().rank, std::string("failed with ") + error.what());
    end_first(false);
    return true;
  }
  end_first(true);
  return true;
}

void CallQueue::end_first(bool succeeded) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  release();
  job->end(succeeded);
  length_.store(jobs_.size(), std::memory_order_release);
  if (sleepers_.load(std::memory_order_relaxed)) ended_.notify_all();
}

// It needs `mutex_`.
void CallQueue::hand_over(const Job& job) {
  if (due_ >= job.number) return;
  due_ = job.number;
  woken_.notify_one();
}

// A call cannot be left half way, so a wait with a deadline runs only those that are ready.
bool CallQueue::await(Job& job, WaitHooks& hooks, Deadline deadline) {
  for (Deadline sleep_from; !job.ended();) {
    if (advance(hooks, /*may_block=*/!deadline)) continue;
    refuse_reentry();
    hooks.will_block();
    const auto now = Clock::now();
    if (deadline && now >= *deadline) return job.ended();
    if (!sleep_from) sleep_from = now + 30us;
    if (now < *sleep_from) {
      std::this_thread::yield();
      continue;
    }
    std::unique_lock lock(mutex_);
    if (job.ended()) break;
    hand_over(job);
    ++sleepers_;
    ended_.wait_until(lock, std::min(deadline.value_or(now + kTick), now + kTick));
    --sleepers_;
    lock.unlock();
    if (!job.ended() && hooks.interrupted()) throw Interrupted();
  }
  return true;
}

void CallQueue::serve() {
  // While a caller sleeps until a job ends, its core is free, so this thread may spin for longer.
  struct Hooks final : WaitHooks {
    explicit Hooks(const std::atomic<int>& sleepers) : sleepers(sleepers) {}
    bool in_background() const override { return !sleepers.load(std::memory_order_relaxed); }
    const std::atomic<int>& sleepers;
  } hooks(sleepers_);

  std::unique_lock lock(mutex_);
  uint64_t seen = 0;
  for (int idle = 0; !stopping_;) {
    if (!jobs_.empty() && jobs_.front()->number <= due_) {
      lock.unlock();
      const bool ran = advance(hooks, /*may_block=*/true);
      lock.lock();
      if (ran || stopping_) continue;
    }
    idle = jobs_.empty() && seen == submitted_ ? idle + 1 : 0;
    seen = submitted_;
    if (idle >= kIdleTicks) tick_ = kAsleep;
    if (const auto tick = tick_; tick == kAsleep) {
      woken_.wait(lock);
    } else if (woken_.wait_for(lock, tick) == std::cv_status::timeout) {
      due_ = std::max(due_, seen);
    }
  }
}

}  // namespace commbackend
