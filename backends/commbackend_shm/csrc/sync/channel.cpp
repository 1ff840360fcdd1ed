#include "sync/channel.h"

#include <algorithm>

#include "sync/mismatch.h"

namespace shm {

Channel::Channel(const Segment& segment, Membership& membership, const Config& config, int lane)
    : membership_(membership), config_(config), rank_(config.rank), size_(config.size()) {
  for (int rank = 0; rank < size_; ++rank) {
    peers_.push_back({&segment.control(rank).lanes[lane],
                      {segment.buffer(rank, lane, 0), segment.buffer(rank, lane, 1)}});
  }
}

void Channel::await_peers() {
  int missing = 0;
  for (int polls = config_.crowded ? 0 : kQuickPolls; missing < size_;) {
    if (arrived(missing)) {
      ++missing;
    } else if (polls-- > 0) {
      cpu_relax();
    } else {
      break;
    }
  }

  // A sleeper counts itself and then reads the flag; this rank wrote the flag and now reads the
  // count, so one of the two sees the other. The fence is cheap here, with the flag long written.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers();

  if (missing < size_) wait_slowly(missing);
  if (announcing_) compare_headers();
  ++stamp_;
}

void Channel::wake_sleepers() {
  if (peers_[rank_].control->sleepers.load(std::memory_order_relaxed)) {
    futex_wake_all(slot(rank_).flag);
  }
}

bool Channel::all_arrived() const {
  int rank = 0;
  while (rank < size_ && arrived(rank)) ++rank;
  return rank == size_;
}

void Channel::wait_slowly(int missing) {
  const auto all_arrived = [&] {
    while (missing < size_ && arrived(missing)) ++missing;
    return missing == size_;
  };
  if (spin_until(all_arrived, *hooks_, config_.crowded)) return;

  const auto since = Clock::now();
  for (auto next_check = since + kTick / 2; !all_arrived();) {
    membership_.throw_if_failed();
    if (Clock::now() >= next_check) {
      check_on(missing, since);
      next_check = Clock::now() + kTick / 2;
    }
    Word& flag = slot(missing).flag;
    Word& sleepers = peers_[missing].control->sleepers;
    sleepers.fetch_add(1);
    if (const uint32_t seen = flag.load(); !reached(seen)) futex_wait(flag, seen, kTick);
    sleepers.fetch_sub(1);
  }
}

void Channel::check_on(int first_missing, Clock::time_point since) {
  std::vector<int> awaited, gone;
  for (int rank = first_missing; rank < size_; ++rank) {
    if (arrived(rank)) continue;
    awaited.push_back(rank);
    // It may have arrived just before it left.
    if (membership_.is_gone(rank) && !arrived(rank)) gone.push_back(rank);
  }
  if (awaited.empty()) return;
  const std::string what =
      "call " + std::to_string(call_->number) + ", " + describe(call_->header, config_) + ",";
  membership_.throw_if_interrupted(what, *hooks_);
  if (!gone.empty()) throw membership_.lose(what, gone);
  if (Clock::now() - since > membership_.timeout()) throw membership_.time_out(what, awaited);
}

void Channel::compare_headers() {
  announcing_ = false;
  bool same = true;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const Slot& theirs = slot(rank);
    same &=
        call_->header.agrees_with(theirs.header) && call_->skipped_calls == theirs.skipped_calls;
  }
  if (same) [[likely]]
    return;

  std::vector<CallSignature> calls;
  for (int rank = 0; rank < size_; ++rank)
    calls.push_back({header(rank), slot(rank).skipped_calls});
  throw membership_.fail(mismatch(calls, call_->number, config_));
}

}  // namespace shm
