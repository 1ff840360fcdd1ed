// Who is still in a group, and the first thing that went wrong in it. Any thread may use it.
#pragma once

#include <mutex>

#include "base/error.h"
#include "sync/layout.h"
#include "sync/waits.h"

namespace shm {

class Membership {
 public:
  Membership(const Segment& segment, const Config& config);

  // One thread, which lives as long as the group does, calls both.
  void arrive();
  void leave();

  bool is_gone(int rank) const;
  bool has_died(int rank) const;
  // Cheaper, but blind to a death that nobody has noticed yet.
  bool is_known_gone(int rank) const {
    return segment_.control(rank).presence.load(std::memory_order_relaxed) != RankControl::kPresent;
  }

  std::chrono::duration<double> timeout() const { return timeout_.load(); }
  void set_timeout(std::chrono::duration<double> timeout) { timeout_.store(timeout); }

  bool healthy() const {
    return !first_failure_.load(std::memory_order_acquire) &&
           !closed_.load(std::memory_order_relaxed);
  }
  void throw_if_failed() const {
    if (!healthy()) [[unlikely]]
      throw first_cause();
  }

  // Fails the group on every rank. Returns its first cause, which may be an earlier one.
  Failure fail(const Failure& cause);
  // The same, saying "rank N <deed> in group G".
  Failure blame_one(int rank, const std::string& deed);
  // `reserve_pages`, whose failure is the group's.
  void reserve(Span span, int ranks = 1);
  // Fails this rank's calls only: a rank that has finished is no fault.
  void close();

  // What a sleeping wait checks on each tick. `what` is the call, and `awaited` who holds it up.
  Failure lose(const std::string& what, const std::vector<int>& gone);
  Failure time_out(const std::string& what, const std::vector<int>& awaited);
  void throw_if_interrupted(const std::string& what, WaitHooks& hooks);
  Waits& waits() { return waits_; }

 private:
  Failure first_cause() const;
  Failure blame(Failure::Kind kind, const std::string& before, const std::vector<int>& ranks,
                const std::string& after) const;
  void wake_sleepers();

  const Segment& segment_;
  const Config& config_;
  Word& first_failure_;
  std::atomic<std::chrono::duration<double>> timeout_;
  std::atomic<bool> closed_ = false;
  std::mutex record_mutex_;
  Waits waits_;
};

}  // namespace shm
