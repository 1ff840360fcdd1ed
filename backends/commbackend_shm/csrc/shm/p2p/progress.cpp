// Who moves the transfers, and how they sleep and are woken.
//
// A rank that is awake polls its rings, so a peer makes a system call only for one that has counted
// itself in `p2p_sleepers`. The sleeper counts itself and then reads the rings; the peer writes its
// ring and then reads the count; with a fence on each side, one of the two sees the other.
//
// A program that keeps waiting moves its own transfers, and if the progress thread shares its core,
// each of the thread's ticks stalls both ends of a stream. So the thread then dozes: it ticks less
// often. If the program does leave a transfer unattended, the waiting peer wakes the thread. Dozing
// affects only speed.
#include <algorithm>
#include <future>
#include <utility>

#include "calls/mismatch.h"
#include "shm/p2p/messenger.h"

namespace commbackend::shm {
namespace {

constexpr std::chrono::microseconds kDoze = 8 * kProgressTick;

}  // namespace

ShmMessenger::ShmMessenger(const Segment& segment, ShmHealth& health, const Config& config,
                           const Kernels& kernels, std::shared_ptr<Heap> heap)
    : segment_(segment),
      health_(health),
      config_(config),
      own_(segment.control(config.rank)),
      heap_(std::move(heap)),
      copier_(kernels),
      pool_(own_, config.size() == 2),
      links_(config.size()) {
  const auto arrived = std::make_shared<std::promise<void>>();
  std::future<void> arrival = arrived->get_future();
  thread_ = start_thread("shm-p2p", config.cpus, [this, arrived] {
    health_.arrive();
    arrived->set_value();
    serve();
    health_.leave();
  });
  arrival.wait();
}

void ShmMessenger::close() {
  std::call_once(closed_, [&] {
    health_.close();
    stopping_.store(true);
    wake(config_.rank);
    thread_.join();
    const std::lock_guard lock(mutex_);  // a waiter may be in the middle of a copy
    fail_all();
  });
}

void ShmMessenger::serve() {
  constexpr std::chrono::hours kForever{1};
  BackgroundHooks hooks;

  int idle = kIdleTicks;
  uint32_t last_seen = 0;
  for (uint32_t seen = own_.doorbell.load(); !stopping_.load(); seen = own_.doorbell.load()) {
    // A program that keeps waiting moves its transfers itself, and the thread would only get in its
    // way. Someone who wakes the thread has need of it.
    const bool woken = std::exchange(last_seen, seen) != seen;
    const bool attended = attended_.exchange(false, std::memory_order_relaxed);
    if (idle < kIdleTicks && (waiters_.load(std::memory_order_relaxed) || (attended && !woken))) {
      idle = attended ? 0 : idle + 1;
      const bool dozes = attended && !woken && !has_spare_core_.load(std::memory_order_relaxed);
      own_.p2p_dozes.store(dozes, std::memory_order_relaxed);
      futex_wait(own_.doorbell, seen, dozes ? kDoze : kProgressTick);
      own_.p2p_dozes.store(false, std::memory_order_relaxed);
      continue;
    }
    std::unique_lock lock(mutex_);
    progress();
    idle = std::exchange(active_, false) ? 0 : std::min(idle + 1, kIdleTicks);
    const bool streams =
        std::ranges::any_of(peers_, [&](int peer) { return links_[peer]->streams(); });
    ticking_ = idle < kIdleTicks;
    const auto limit = ticking_ ? kProgressTick : kForever;
    if (streams && !waiters_.load()) {
      lock.unlock();
      const auto has_news = [&] { return waiters_.load() || try_progress(); };
      if (spin_until(has_news, hooks, config_.crowded)) continue;
      lock.lock();
      sleep(lock, seen, limit);
    } else if (!ticking_ && pending_count_) {
      sleep(lock, seen, limit);
    } else {
      lock.unlock();
      futex_wait(own_.doorbell, seen, limit);
    }
  }
}

bool ShmMessenger::try_progress() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && progress();
}

// Sleeps until a peer has news, unless there is some already. It releases the lock.
void ShmMessenger::sleep(std::unique_lock<std::mutex>& lock, uint32_t doorbell,
                         std::chrono::nanoseconds limit) {
  own_.p2p_sleepers.fetch_add(1);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const bool idle = !progress();
  lock.unlock();
  if (idle) futex_wait(own_.doorbell, doorbell, limit);
  own_.p2p_sleepers.fetch_sub(1);
}

void ShmMessenger::notify(int rank) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (segment_.control(rank).p2p_sleepers.load(std::memory_order_relaxed)) wake(rank);
}

void ShmMessenger::wake(int rank) {
  Word& doorbell = segment_.control(rank).doorbell;
  doorbell.fetch_add(1);
  futex_wake_all(doorbell);
}

// Wakes the peer's progress thread if it is dozing. It needs `mutex_`.
void ShmMessenger::rouse_peer(const ShmTransfer& transfer) {
  if (transfer.peer == kAnySource || transfer.peer == config_.rank) return;
  Word& dozes = segment_.control(transfer.peer).p2p_dozes;
  if (dozes.load(std::memory_order_relaxed) && dozes.exchange(false)) wake(transfer.peer);
}

bool ShmMessenger::wait(Transfer& started, WaitHooks& hooks, Deadline deadline) {
  auto& transfer = static_cast<ShmTransfer&>(started);
  if (!transfer.ended()) {
    struct Attending {
      std::atomic<int>& waiters;
      ~Attending() { --waiters; }
    } attending{(++waiters_, waiters_)};
    attended_.store(true, std::memory_order_relaxed);
    const auto is_late = [&] { return deadline && Clock::now() >= *deadline; };
    const auto has_news = [&] { return try_progress() || transfer.ended() || is_late(); };

    const bool brief = !config_.crowded && transfer.capacity <= kEagerBytes;
    for (int polls = brief ? kQuickPolls : 0; polls > 0 && !has_news(); --polls) cpu_relax();
    if (!transfer.ended() && !wait_slowly(transfer, hooks, deadline)) return false;
  }
  if (!transfer.succeeded()) health_.throw_if_failed();
  return true;
}

bool ShmMessenger::wait_slowly(ShmTransfer& transfer, WaitHooks& hooks, Deadline deadline) {
  auto since = Clock::now(), next_check = since + kTick / 2;
  auto now = since;
  size_t moved = 0;
  Waits::Listing listing(health_.waits());
  unsigned polls = 0;
  const auto has_news = [&] {
    if (try_progress() || transfer.ended()) return true;
    if (++polls % 64 == 0 && Clock::now() - now > kProgressTick) {
      if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) rouse_peer(transfer);
    }
    return deadline && Clock::now() >= *deadline;
  };
  for (bool awake = true; !transfer.ended(); now = Clock::now()) {
    if (deadline && now >= *deadline) return false;
    if (now >= next_check) {
      next_check = now + kTick / 2;
      std::unique_lock lock(mutex_);
      check_peers(transfer);
      if (transfer.ended()) break;
      if (std::exchange(moved, transfer.moved) != transfer.moved) since = now;
      const std::string what = describe(transfer);
      listing.update({what, since, awaited_peers(transfer, config_)});
      if (!deadline && now - since > health_.timeout()) {
        health_.time_out(what, awaited_peers(transfer, config_));
        fail_all();
        break;
      }
      lock.unlock();  // the hooks may run a signal handler that uses the group
      try {
        if (!deadline) health_.throw_if_interrupted(what, hooks);
      } catch (const Interrupted&) {
        lock.lock();
        fail_all();  // the caller is about to let go of its memory
        throw;
      }
      if (deadline && hooks.interrupted()) throw Interrupted();
    }
    if (awake && (awake = spin_until(has_news, hooks, config_.crowded))) continue;
    const uint32_t doorbell = own_.doorbell.load();
    std::unique_lock lock(mutex_);
    if (transfer.ended()) break;
    sleep(lock, doorbell,
          deadline ? std::clamp<Clock::duration>(*deadline - now, {}, kTick) : kTick);
    awake = own_.doorbell.load() != doorbell;
  }
  return true;
}

bool ShmMessenger::poll(Transfer& started) {
  auto& transfer = static_cast<ShmTransfer&>(started);
  if (transfer.ended()) return true;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    check_peers(transfer);
    if (!transfer.ended()) rouse_peer(transfer);
  }
  return transfer.ended();
}

void ShmMessenger::wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) {
  hooks.will_block();
  std::unique_lock lock(mutex_);
  const std::vector<Pointer> transfers = pending();
  lock.unlock();
  wait_for_sends_among(transfers, hooks, deadline);
}

// Fails the group if the transfer needs a rank that is gone.
void ShmMessenger::check_peers(ShmTransfer& transfer) {
  const auto is_gone = [&](int rank) { return health_.is_gone(rank); };
  const std::vector<int> lost = lost_peers(awaited_peers(transfer, config_), health_, is_gone);
  const int peer = transfer.peer;
  progress();  // a peer may have left its last messages behind
  if (lost.empty() || transfer.ended() || transfer.peer != peer) return;
  health_.lose(describe(transfer), lost);
  fail_all();
}

}  // namespace commbackend::shm
