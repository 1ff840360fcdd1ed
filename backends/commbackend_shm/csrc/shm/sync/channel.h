// One lane of a group: the ranks move in lock step, each with a flag and a staging buffer.
//
// In a step, a rank fills its buffer, publishes its flag, waits for everyone's, and reads theirs.
// Steps alternate between two sets of slots and buffers, and two are enough: a rank starts step
// t + 2 only after it has seen every flag of step t + 1, and a peer publishes that flag only after
// its last access in step t.
//
// Pairs: two ranks use one buffer each, and swap ("trade") them in every round of flags. A step of
// theirs can have two rounds. Between rounds a rank has a buffer to itself, so it puts its next
// data into the very cache lines that it is reading, and each line crosses between the cores once
// per use. Between dies, that halves the time of a 128 KiB collective.
//
// On AMD a rank also "claims" each line that it reads, by writing to it, since its next call may
// send less or nothing: a line that its holder has not written takes four times as long to move
// between the dies (Zen 4). On Intel, claiming makes a large send or broadcast a quarter slower.
//
// A step that uses no buffer trades none, so that a barrier or a tiny call leaves each rank with
// the lines that are in its cache. That saves up to a quarter when they alternate with large ones.
//
// Why a pair is safe. Number the rounds that trade 1, 2, ..., across steps and calls. After round
// k, and until it publishes round k + 1, rank r touches only buffer (r + k) mod 2, so in the same
// interval the two ranks touch different buffers. The buffer that r gets by round k is the one that
// its peer had before that round: the peer's last access to it precedes the peer's release store of
// flag k, and r's first follows its acquire load of that flag. The peer gets it back only by seeing
// flag k + 1, which r stores after its own last access. So all accesses to a buffer are ordered,
// provided that a lane flushes its pending copies before it publishes. Slots are not traded, and
// alternate by step as above.
//
// Domains: where ranks are grouped by the cache that they share, only a domain's first rank watches
// the flags of its members. It then publishes a summary of their slots, and every rank watches the
// summaries. Release and acquire are transitive, so a rank that has seen those has in effect seen
// every flag, and the argument for two buffers covers the summaries too.
//
// tests/native/model checks all three under weak memory ordering.
//
// One thread uses a channel at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "shm/sync/health.h"

namespace commbackend::shm {

class Channel {
 public:
  Channel(const Segment& segment, ShmHealth& health, const Config& config, int lane);

  struct Call : NumberedCall {
    bool lends = false;  // this rank's input lies in its heap: see collectives/loans.h
  };

  // Binds the channel to a call. With `announce`, its next round compares the ranks' headers.
  void open(const Call& call, WaitHooks& hooks, bool announce) {
    call_ = &call;
    hooks_ = &hooks;
    announcing_ = announce;
  }
  bool announcing() const { return announcing_; }

  // With `common_bytes`, every rank's outbox has that size.
  void next_step(size_t common_bytes = SIZE_MAX) {
    if (trades_) traded_ ^= stamp_ & 1;  // whether the last step had an odd number of rounds
    trades_ = common_bytes > kInlineBytes;
    ++step_;
    stamp_ = 2 * step_;
    summarized_bytes_ = !places_.empty() && common_bytes <= kSummarizedBytes ? common_bytes : 0;
  }

  // For a step that has turned out to use no buffer. Every rank must say so.
  void keep_buffers() { trades_ = false; }

  // Where `rank` puts `bytes` for this step.
  byte* outbox(int rank, size_t bytes) const {
    if (bytes > kInlineBytes) return buffer(rank);
    if (!summarized_bytes_ || rank == rank_) return slot(rank).payload;
    return summary(places_[rank].leader).payloads + places_[rank].index * summarized_bytes_;
  }
  byte* buffer(int rank) const {
    return is_pair() ? peers_[rank ^ traded_].buffers[0] : peers_[rank].buffers[step_ & 1];
  }
  // Not for a pair. Between the steps, this rank may begin to fill it.
  byte* next_buffer() const { return peers_[rank_].buffers[~step_ & 1]; }
  bool is_pair() const { return size_ == 2; }
  bool claims() const { return is_pair() && config_.tuning.claims; }
  // For a reducer to write to: the outbox of a pair's other rank, or else null.
  byte* claimable(size_t bytes) const {
    return claims() && bytes > kInlineBytes ? buffer(1 - rank_) : nullptr;
  }

  // What the ranks said, during the step that announced it.
  Header header(int rank) const { return slot(rank).header; }
  bool lends(int rank) const { return slot(rank).notes.lends; }
  bool anyone_lends() const { return anyone_lends_; }

  void write_probe() { peers_[rank_].control->probe.store(step_, std::memory_order_relaxed); }
  // A different peer's in each step.
  const Word& peer_probe() const {
    return peers_[(rank_ + 1 + step_ % std::max(size_ - 1, 1)) % size_].control->probe;
  }

  // The two halves of a round. Local work fits between them.
  void publish() {
    Slot& own = slot(rank_);
    if (announcing_) {
      own.header = call_->header;
      own.notes = {call_->skipped_calls & Announcement::kSkippedMask, call_->lends, false};
    }
    own.flag.store(stamp_, std::memory_order_release);
  }
  void await_peers();
  // For a long gap between the halves. It can miss a peer that is only just falling asleep, whom
  // `await_peers` then wakes.
  void wake_sleepers();
  // Between the halves: whether the second would not have to wait.
  bool poll();

  void sync() {
    publish();
    await_peers();
  }

 private:
  struct Peer {
    LaneControl* control;
    byte* buffers[2];
  };
  struct Place {
    int leader, index;
  };
  // A flag to wait for, in each of the two sets.
  struct Watched {
    int rank;
    Announcement* sets[2];
  };

  Slot& slot(int rank) const { return peers_[rank].control->slots[step_ & 1]; }
  Summary& summary(int leader) const { return peers_[leader].control->summaries[step_ & 1]; }
  Announcement& watched(size_t index) const { return *watched_[index].sets[step_ & 1]; }
  bool reached(uint32_t flag) const { return static_cast<int32_t>(flag - stamp_) >= 0; }
  bool arrived(const Announcement& theirs) const {
    return reached(theirs.flag.load(std::memory_order_acquire));
  }
  bool agrees(const Announcement& theirs) const;

  void form_domains(const std::vector<int>& domains);
  void summarize();
  void wait_slowly();
  void check_peers(Clock::time_point since, Waits::Listing& listing);
  void compare_headers();

  ShmHealth& health_;
  const Config& config_;
  const int rank_, size_;
  std::vector<Peer> peers_;
  std::vector<Place> places_;     // by rank, if there are domains
  std::vector<Watched> watched_;  // a leader's begin with its members
  size_t members_ = SIZE_MAX;     // how many those are, if it is a leader

  uint32_t step_ = 0, stamp_ = 0;  // they wrap around
  int traded_ = 0;
  bool trades_ = false;  // whether this step's rounds do
  size_t seen_ = 0;      // how many of `watched_` have arrived in this round
  size_t summarized_bytes_ = 0;
  bool summarized_ = false;
  const Call* call_ = nullptr;
  WaitHooks* hooks_ = nullptr;
  bool announcing_ = false, anyone_lends_ = false;
};

}  // namespace commbackend::shm
