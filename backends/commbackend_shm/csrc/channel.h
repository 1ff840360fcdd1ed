// One lane of a group: the ranks take turns in lock step, each with a flag and a staging buffer.
//
// In a turn, a rank fills its buffer, publishes its flag, waits for everyone's, and reads theirs. A
// turn can have a second such round. Turns alternate between two sets of slots and buffers, and two
// are enough: a rank starts turn t + 2 only after it has seen every flag of turn t + 1, and a peer
// publishes that flag only after its last access in turn t.
//
// Pairs: two ranks use one buffer each, and trade them in every round. Between two rounds a rank
// has one to itself, so it puts its next data into the very lines that it is reading. It writes to
// each line that it reads even if it sends nothing back: a line that its holder has not written
// takes four times as long to move between the dies of an AMD processor.
//
// One thread uses a channel at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "roster.h"

namespace shm {

class Channel {
 public:
  Channel(const Segment& segment, Roster& roster, const Config& config, int lane);

  struct Call {
    Header header;
    uint64_t number;
    uint32_t skipped_calls;
  };

  // Binds the channel to a call. With `announce`, its first round compares the ranks' headers.
  void open(const Call& call, Host& host, bool announce) {
    call_ = &call;
    host_ = &host;
    announcing_ = announce;
  }
  bool announcing() const { return announcing_; }

  void next_turn() {
    traded_ ^= stamp_ & 1;  // whether the last turn had an odd number of rounds
    ++turn_;
    stamp_ = 2 * turn_;
  }

  // Where `rank` puts `bytes` for this turn.
  byte* outbox(int rank, size_t bytes) const {
    return bytes <= kInlineBytes ? slot(rank).payload : buffer(rank);
  }
  byte* buffer(int rank) const {
    return is_pair() ? peers_[rank ^ traded_].buffers[0] : peers_[rank].buffers[turn_ & 1];
  }
  bool is_pair() const { return size_ == 2; }
  // For a reducer to write to: the outbox of a pair's other rank, or else null.
  byte* claimable(size_t bytes) const {
    return is_pair() && bytes > kInlineBytes ? buffer(1 - rank_) : nullptr;
  }
  // A rank's header, during the turn that announced it.
  Header header(int rank) const { return slot(rank).header; }

  void light_beacon() { peers_[rank_].control->beacon.store(turn_, std::memory_order_relaxed); }
  // A different peer's in each turn.
  const Word& some_beacon() const {
    return peers_[(rank_ + 1 + turn_ % std::max(size_ - 1, 1)) % size_].control->beacon;
  }

  // The two halves of a round. Local work fits between them.
  void publish() {
    Slot& own = slot(rank_);
    if (announcing_) {
      own.header = call_->header;
      own.skipped_calls = call_->skipped_calls;
    }
    own.flag.store(stamp_, std::memory_order_release);
  }
  void await_peers();

  void meet() {
    publish();
    await_peers();
  }
  // A turn without data.
  void barrier() {
    next_turn();
    meet();
  }

 private:
  struct Peer {
    LaneControl* control;
    byte* buffers[2];
  };

  Slot& slot(int rank) const { return peers_[rank].control->slots[turn_ & 1]; }
  bool reached(uint32_t flag) const { return static_cast<int32_t>(flag - stamp_) >= 0; }
  bool arrived(int rank) const {
    return rank == rank_ || reached(slot(rank).flag.load(std::memory_order_acquire));
  }

  void wait_slowly(int first_missing);
  void check_on(int first_missing, Clock::time_point since);
  void compare_headers();

  Roster& roster_;
  const Config& config_;
  const int rank_, size_;
  std::vector<Peer> peers_;
  uint32_t turn_ = 0, stamp_ = 0;  // they wrap around
  int traded_ = 0;
  const Call* call_ = nullptr;
  Host* host_ = nullptr;
  bool announcing_ = false;
};

}  // namespace shm
