// Sends and receives, apart from the collectives, so that a pending one blocks nothing.
//
// The sender offers a message with a note in the receiver's ring. Once a receive matches it, the
// receiver accepts, and the sender streams the data through a few fragments of its own. Only
// matched messages take fragments, so any number can be pending in bounded shared memory. A thread
// per rank keeps all this moving, and a caller that waits lends a hand.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>

#include "sync/membership.h"

namespace shm {

inline constexpr int kAnySource = -1;

struct Transfer {
  bool is_send;
  Span data;
  DType dtype;
  int peer;  // a receive from any source learns it when it is matched
  int tag;
  uint64_t id = 0;
  size_t moved = 0;
  std::atomic<bool> done = false;
};

// Any thread may use it.
class P2PEngine {
 public:
  // Its thread is also the one whose life stands for the rank's in the membership.
  P2PEngine(const Segment& segment, Membership& membership, const Config& config);
  ~P2PEngine() { close(); }

  // The memory must stay valid until the transfer is done or the engine is closed.
  std::shared_ptr<Transfer> start(bool is_send, Span data, DType dtype, int peer, int tag);
  void wait(Transfer& transfer, WaitHooks& hooks);
  // Whether `wait` would return or throw without sleeping.
  bool poll(Transfer& transfer);
  void close();

 private:
  using Pointer = std::shared_ptr<Transfer>;
  struct Offer {
    int sender;
    ControlMessage note;
  };

  void serve();
  void ring_doorbell(int rank);
  std::vector<int> lost_peers(const Transfer& transfer) const;
  std::string describe(const Transfer& transfer) const;

  // These need `mutex_`.
  void progress();
  void read_notes(int sender);
  void handle(int sender, const ControlMessage& note);
  void accept(const Pointer& receive, const Offer& offer);
  void write_notes(int receiver);
  bool write_data(int receiver, ControlMessage& note);
  void finish(Transfer& transfer);
  [[noreturn]] void throw_corrupt(int sender);

  struct Outgoing {
    std::deque<ControlMessage> notes;  // those that the ring had no room for yet
    std::deque<Pointer> sends;         // accepted, the first of them under way
  };

  const Segment& segment_;
  Membership& membership_;
  const Config& config_;
  RankControl& own_;

  std::mutex mutex_;
  std::condition_variable finished_;
  uint64_t next_id_ = 0;
  std::map<uint64_t, Pointer> offered_;
  std::map<int, Outgoing> outgoing_;
  std::list<Pointer> unmatched_receives_;
  std::list<Offer> unmatched_offers_;
  std::map<std::pair<int, uint64_t>, Pointer> receiving_;
  int fragment_users_[kFragments] = {};

  std::atomic<bool> stopping_ = false;
  std::once_flag closed_;
  std::thread thread_;
};

}  // namespace shm
