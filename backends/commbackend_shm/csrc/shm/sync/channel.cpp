#include "shm/sync/channel.h"

#include <algorithm>
#include <cstring>

#include "calls/mismatch.h"

namespace commbackend::shm {

Channel::Channel(const Segment& segment, ShmHealth& health, const Config& config, int lane)
    : health_(health), config_(config), rank_(config.rank), size_(config.size()) {
  for (int rank = 0; rank < size_; ++rank) {
    peers_.push_back({&segment.control(rank).lanes[lane],
                      {segment.buffer(rank, lane, 0), segment.buffer(rank, lane, 1)}});
  }
  if (size_ > 2) form_domains(config.tuning.domains);

  // Each rank starts with its right-hand neighbour, so that they do not all poll the same line.
  const auto watch = [&](auto LaneControl::* sets, auto wanted) {
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = (rank_ + hop) % size_;
      auto& theirs = peers_[peer].control->*sets;
      if (wanted(peer)) watched_.push_back({peer, {&theirs[0], &theirs[1]}});
    }
  };
  watch(&LaneControl::slots,
        [&](int peer) { return places_.empty() || places_[peer].leader == rank_; });
  if (places_.empty()) return;
  if (places_[rank_].leader == rank_) members_ = watched_.size();
  watch(&LaneControl::summaries, [&](int peer) { return places_[peer].leader == peer; });
}

// A domain that has too many ranks for one summary becomes several.
void Channel::form_domains(const std::vector<int>& domains) {
  for (int rank = 0; rank < std::ssize(domains); ++rank) {
    int before = rank - 1;
    while (before >= 0 && domains[before] != domains[rank]) --before;
    const bool leads = before < 0 || places_[before].index + 1 == kMostDomainRanks;
    places_.push_back(leads ? Place{rank, 0}
                            : Place{places_[before].leader, places_[before].index + 1});
  }
}

bool Channel::poll() {
  for (;; ++seen_) {
    if (seen_ == members_ && !summarized_) summarize();
    if (seen_ == watched_.size()) return true;
    if (is_pair()) fetch_second_line(&watched(seen_));
    if (!arrived(watched(seen_))) return false;
  }
}

void Channel::summarize() {
  Summary& own = summary(rank_);
  std::memcpy(own.payloads, slot(rank_).payload, summarized_bytes_);
  bool same = true, lends = call_->lends;
  for (size_t index = 0; index < members_; ++index) {
    const int member = watched_[index].rank;
    std::memcpy(outbox(member, summarized_bytes_), slot(member).payload, summarized_bytes_);
    same &= !announcing_ || agrees(slot(member));
    lends |= announcing_ && slot(member).notes.lends;
  }
  own.header = call_->header;
  own.notes = {call_->skipped_calls & Announcement::kSkippedMask, lends, !same};
  own.flag.store(stamp_, std::memory_order_release);
  summarized_ = true;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (peers_[rank_].control->sleepers.load(std::memory_order_relaxed)) futex_wake_all(own.flag);
}

void Channel::await_peers() {
  bool all = poll();
  for (int polls = config_.crowded ? 0 : kQuickPolls; !all && polls > 0; --polls) {
    cpu_relax();
    all = poll();
  }

  // A sleeper counts itself and then reads the flag; this rank wrote the flag and now reads the
  // count, so one of the two sees the other. The fence is cheap here, with the flag long written.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers();

  if (!all) wait_slowly();
  if (announcing_) compare_headers();
  ++stamp_;
  seen_ = 0;
  summarized_ = false;
}

void Channel::wake_sleepers() {
  if (peers_[rank_].control->sleepers.load(std::memory_order_relaxed)) {
    futex_wake_all(slot(rank_).flag);
  }
}

void Channel::wait_slowly() {
  const Waits::Timer timer(health_.waits());
  if (spin_until([&] { return poll(); }, *hooks_, config_.crowded)) return;

  const auto since = Clock::now();
  Waits::Listing listing(health_.waits());
  for (auto next_check = since + kTick / 2; !poll();) {
    health_.throw_if_failed();
    if (Clock::now() >= next_check) {
      check_peers(since, listing);
      next_check = Clock::now() + kTick / 2;
    }
    Word& flag = watched(seen_).flag;
    Word& sleepers = peers_[watched_[seen_].rank].control->sleepers;
    sleepers.fetch_add(1);
    if (const uint32_t seen = flag.load(); !reached(seen)) futex_wait(flag, seen, kTick);
    sleepers.fetch_sub(1);
  }
}

void Channel::check_peers(Clock::time_point since, Waits::Listing& listing) {
  std::vector<int> awaited, gone;
  const auto look_at = [&](int rank, const Announcement& theirs) {
    if (arrived(theirs)) return;
    awaited.push_back(rank);
    // It may have arrived just before it left.
    if (health_.is_gone(rank) && !arrived(theirs)) gone.push_back(rank);
  };
  for (int rank = 0; rank < size_; ++rank) look_at(rank, slot(rank));
  // A leader is to blame for its summary only once all the members have come.
  if (awaited.empty()) look_at(watched_[seen_].rank, watched(seen_));
  if (!awaited.empty()) health_.check_collective(*call_, since, awaited, gone, listing, *hooks_);
}

bool Channel::agrees(const Announcement& theirs) const {
  return call_->header.agrees_with(theirs.header) && !theirs.notes.divided &&
         (call_->skipped_calls & Announcement::kSkippedMask) == theirs.notes.skipped_calls;
}

void Channel::compare_headers() {
  announcing_ = false;
  bool same = true;
  anyone_lends_ = call_->lends;
  for (size_t index = 0; index < watched_.size(); ++index) {
    same &= agrees(watched(index));
    anyone_lends_ |= watched(index).notes.lends;
  }
  if (same) [[likely]]
    return;

  std::vector<CallSignature> calls;
  for (int rank = 0; rank < size_; ++rank)
    calls.push_back({header(rank), slot(rank).notes.skipped_calls});
  throw health_.fail(mismatch(calls, call_->number, config_));
}

}  // namespace commbackend::shm
