// Who is still in a group, and its first failure. Both lie in shared memory, for all ranks to see.
#pragma once

#include "calls/health.h"
#include "shm/sync/layout.h"

namespace commbackend::shm {

class ShmHealth final : public Health {
 public:
  ShmHealth(const Segment& segment, const Config& config);

  // One thread, which lives as long as the group does, calls both.
  void arrive();
  void leave();

  bool is_gone(int rank) const;
  bool has_died(int rank) const override;
  // Cheaper, but blind to a death that nobody has noticed yet.
  bool is_known_gone(int rank) const {
    return segment_.control(rank).presence.load(std::memory_order_relaxed) != RankControl::kPresent;
  }

  bool has_failed() const override { return first_failure_.load(std::memory_order_acquire); }
  Failure first_failure() const override;
  // `reserve_pages`, whose failure is the group's.
  void reserve(Span span, int ranks = 1);

 private:
  void record(const Failure& failure) override;
  void wake_sleepers();

  const Segment& segment_;
  const int lanes_;
  Word& first_failure_;
};

}  // namespace commbackend::shm
