// A group's first failure, its timeout, and what this rank is waiting for.
//
// This class words the failures and decides when a wait has to end. A transport derives from it to
// say where the first failure is kept and how the peers learn of it. Any thread may use it.
#pragma once

#include "base/error.h"
#include "calls/header.h"
#include "calls/waits.h"

namespace commbackend {

class Health {
 public:
  // A transport that is composed of others, as one of those parts sees it.
  class Owner {
   public:
    // The part has recorded its first failure. The caller may hold the part's locks.
    virtual void part_failed(const Failure& failure) = 0;
    // Stands in for the part's `check_collective`, since only the owner knows the user's call.
    virtual void check_part(Clock::time_point since, const std::vector<int>& awaited,
                            const std::vector<int>& gone, WaitHooks& hooks) = 0;

   protected:
    ~Owner() = default;
  };

  // `config` must outlive it.
  explicit Health(const GroupConfig& config) : config_(config), timeout_(config.timeout) {}

  // Whether any rank is known to have failed the group. Every call asks, so it must be quick.
  virtual bool has_failed() const = 0;
  // Whether the rank is known to have ended without closing the group. It does not block.
  virtual bool has_died(int rank) const = 0;

  // A transport that is composed of others overrides these four, so as to reach its parts too.
  // Closing fails this rank's calls only, since a rank that has finished is no fault.
  virtual void close() { closed_.store(true); }
  virtual void set_timeout(std::chrono::duration<double> timeout) { timeout_.store(timeout); }
  virtual std::vector<Waits::Wait> list_waits() const { return waits_.list(); }
  virtual Clock::duration time_waited() const { return waits_.total(); }

  bool healthy() const { return !has_failed() && !closed_.load(std::memory_order_relaxed); }
  void throw_if_failed() const {
    if (!healthy()) [[unlikely]]
      throw cause();
  }
  std::chrono::duration<double> timeout() const { return timeout_.load(); }
  Waits& waits() { return waits_; }
  // The owner must live until the transport is closed.
  void set_owner(Owner* owner) { owner_.store(owner); }

  // Each of these fails the group on every rank, and returns its first cause, which may be an
  // earlier one. Ranks are the group's own, and `what` describes the call that was waiting.
  Failure fail(const Failure& failure);
  // Says "rank N <deed> in group G".
  Failure blame_one(int rank, const std::string& deed);
  Failure lose(const std::string& what, const std::vector<int>& gone);
  Failure time_out(const std::string& what, const std::vector<int>& awaited);

  // If the hooks report an interrupt, it fails the group and throws `Interrupted`. The hooks may
  // run a signal handler that uses the group, so the caller must hold no lock.
  void throw_if_interrupted(const std::string& what, WaitHooks& hooks);

  // What a sleeping collective calls on each tick, with the ranks that hold it up, and those of
  // them that have died or left. It lists the wait, and throws if the wait has to end.
  void check_collective(const NumberedCall& call, Clock::time_point since,
                        const std::vector<int>& awaited, const std::vector<int>& gone,
                        Waits::Listing& listing, WaitHooks& hooks);

 protected:
  ~Health() = default;

  // Keeps the failure unless there is an earlier one, tells the peers, and wakes this rank's
  // sleeping waits. One thread calls it at a time, and it must not wait for a peer.
  virtual void record(const Failure& failure) = 0;
  // It is called only once `has_failed` is true.
  virtual Failure first_failure() const = 0;

  const GroupConfig& config_;

 private:
  Failure cause() const;
  Failure blame(Failure::Kind kind, const std::string& before, const std::vector<int>& ranks,
                const std::string& after) const;

  std::atomic<std::chrono::duration<double>> timeout_;
  std::atomic<bool> closed_ = false;
  std::atomic<Owner*> owner_ = nullptr;
  std::mutex record_mutex_;
  Waits waits_;
};

}  // namespace commbackend
