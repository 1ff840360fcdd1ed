// One health over the components'. A failure of any becomes the failure of all, so it reaches the
// neighbours through shared memory and the other hosts along the network's links.
//
// A component knows only whom it waits for, and that rank may be waiting for another. So a rank
// that sleeps in a collective tells all others so, and a timeout blames those that are silent.
#pragma once

#include <list>

#include "hybrid/components.h"

namespace commbackend::hybrid {

class HybridHealth final : public Health {
 public:
  HybridHealth(Components& components, const Hosts& hosts, const GroupConfig& config);
  // From here on their threads call this object, until they are closed.
  void watch_components();

  // The host's shared memory keeps the first cause, so that neighbours agree on it.
  bool has_failed() const override { return components_.host.health().has_failed(); }
  bool has_died(int rank) const override;
  void close() override;
  void set_timeout(std::chrono::duration<double> timeout) override;
  std::vector<Waits::Wait> list_waits() const override;
  Clock::duration time_waited() const override;

  // For what a component has thrown. It tells the other hosts at once, since the process may be
  // about to exit, and returns the group's first cause.
  Failure adopt(const Failure& failure);

  // While it lives, the components' waits are on behalf of this call.
  struct Running {
    Running(HybridHealth& health, const NumberedCall& call) : call(call), listing(health.waits()) {
      health.running_ = this;
    }
    const NumberedCall& call;
    Waits::Listing listing;
    Deadline next_interrupt_check;
  };
  // Says whether this rank waits for every rank to come to the call, or only for some.
  void set_needs_everyone(bool needs) { needs_everyone_ = needs; }
  // For each step of a long call, whose waits may all be too short to look for an interrupt.
  void check_for_interrupt(WaitHooks& hooks);

 private:
  struct Part final : Owner {
    Part(HybridHealth& whole, Transport& transport, const std::vector<int>& group_ranks);

    void part_failed(const Failure& failure) override { whole.record(failure); }
    void check_part(Clock::time_point since, const std::vector<int>& awaited,
                    const std::vector<int>& gone, WaitHooks& hooks) override {
      whole.check(since, in_group(awaited), in_group(gone), hooks);
    }
    std::vector<int> in_group(std::vector<int> own_ranks) const;

    HybridHealth& whole;
    Health& health;
    std::vector<int> group_ranks;  // by its own rank
    std::vector<int> own_ranks;    // by the group's, with -1 for those that it lacks
  };

  void record(const Failure& failure) override;
  Failure first_failure() const override { return components_.host.health().first_failure(); }
  void check(Clock::time_point since, const std::vector<int>& awaited, std::vector<int> gone,
             WaitHooks& hooks);
  std::vector<int> silent_ranks(Clock::time_point since);

  Components& components_;
  std::list<Part> parts_;  // the host's is the first
  Running* running_ = nullptr;
  bool needs_everyone_ = false;
};

}  // namespace commbackend::hybrid
