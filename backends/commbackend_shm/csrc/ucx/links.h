// One rank's links to the other members of a group: their frames' order, flow control, and who has
// failed, died or left.
//
// A link opens with a hello, which the peer answers, and ends with a goodbye. So if its connection
// breaks in between, the peer has died. If it breaks before the peer has said anything, the peer is
// gone, but only others can know why.
//
// A failure or a death is passed on along every open link, once by each rank. The group's first
// opening links all of its members, directly or through others.
#pragma once

#include "calls/health.h"
#include "ucx/config.h"
#include "ucx/worker.h"

namespace commbackend::ucx {

class UcxHealth final : public Health {
 public:
  UcxHealth(Worker& worker, const GroupConfig& config)
      : Health(config), worker_(worker), died_(config.size()) {}

  bool has_failed() const override { return failed_.load(std::memory_order_acquire); }
  bool has_died(int rank) const override { return died_[rank].load(); }
  // Returns whether that is news.
  bool note_death(int rank) { return !died_[rank].exchange(true); }
  Failure first_failure() const override { return *failure_; }

 private:
  // The caller may hold the worker's lock, so it is left to `Links::advance` to tell the peers.
  void record(const Failure& failure) override {
    failure_ = failure;
    failed_.store(true, std::memory_order_release);
    worker_.hurry();
  }

  Worker& worker_;
  std::vector<std::atomic<bool>> died_;
  std::optional<Failure> failure_;
  std::atomic<bool> failed_ = false;
};

// What one rank has sent in a group, with all headers of ours.
struct SentCounts {
  uint64_t frames = 0, bytes = 0;
};

// Every method needs the worker's lock.
class Links {
 public:
  // Each offer that is sent with data counts as this much more, which bounds the number of them.
  static constexpr size_t kOfferOverhead = 256;
  static constexpr size_t kOfferWindowBytes = 4 * (kEagerBytes + kOfferOverhead);

  Links(Worker& worker, UcxHealth& health, const Config& config);

  // Returns a mark for `has_left_host`.
  uint64_t send(int rank, Kind kind, Span head, Span body = {});
  // Whether the network has taken the frames up to the mark, so that they need no more progress.
  bool has_left_host(int rank, uint64_t mark) const {
    return links_[rank].peer->frames_out >= mark;
  }
  // Whether a broken connection has taken that frame instead.
  bool was_dropped(int rank, uint64_t mark) const {
    return links_[rank].peer->first_dropped <= mark;
  }
  // Whether the rank is there, and the frames for it do not pile up here.
  bool can_send(int rank) const;
  // Whether there is any reason to think that it is not there.
  bool seems_gone(int rank) const;

  // Flow control. The sender reserves room for what the receiver may have to stage, and the
  // receiver frees it once that is consumed.
  bool try_reserve(int rank, Traffic traffic, size_t bytes);
  void free(int rank, Traffic traffic, size_t bytes);

  // Reads every frame's envelope, and handles the kinds that belong to the link itself.
  void receive(const Frame& frame);
  void peer_broke(const Peer& peer);
  // Tells the peers of a new failure, and returns whether there was one.
  bool advance();

  // Whether it has died or left. It opens the link, so that later answers can be right.
  bool is_gone(int rank);
  bool left_before(int rank, uint64_t opening) const;

  // Tells every rank that this one is asleep in a collective, so that none blames it. It does so
  // only now and then, however often it is called.
  void say_waiting(uint64_t opening, Clock::time_point since);
  bool is_waiting(int rank, uint64_t opening) const;

  // Returns the peers that have been sent one.
  std::vector<Peer*> say_goodbye(uint64_t last_opening);

  SentCounts sent() const { return sent_; }

 private:
  // Counts of bytes, which wrap around.
  struct Window {
    uint32_t reserved = 0, repaid = 0;  // of what this rank sends
    uint32_t freed = 0, reported = 0;   // of what it receives
  };
  struct Link {
    Peer* peer;
    uint64_t token;
    uint64_t frames_sent = 0, frames_received = 0;
    Window windows[kTrafficCount] = {};
    bool has_left = false;
    uint64_t opening = 0;  // the one that it last said it was waiting in, or left after
    Clock::time_point said_waiting = {};
  };

  size_t window_bytes(Traffic traffic) const {
    return traffic == kStreams ? config_.tuning.window_bytes : kOfferWindowBytes;
  }
  Clock::duration waiting_period() const;
  void greet(int rank);
  void send_failure(int rank);
  void receive_failure(const Frame& frame);
  void spread_death(int rank);
  std::vector<int> open_links() const;

  Worker& worker_;
  UcxHealth& health_;
  const Config& config_;
  std::vector<Link> links_;
  bool has_spread_failure_ = false;
  Clock::time_point said_waiting_;
  SentCounts sent_;
};

}  // namespace commbackend::ucx
