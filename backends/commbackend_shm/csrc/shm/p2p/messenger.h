// Sends and receives through shared memory.
//
// Eager, for small messages: the sender puts the payload into the pair's ring, or into blocks of
// its pool that the ring's message names, and is done. The receiver keeps the memory mapped, so the
// sender is free to go, even to exit. In a pair, the receiver keeps the blocks that it last read,
// and trades them back with its own next message if that needs as many. Between AMD's dies, that
// takes a quarter off a 16 KiB ping-pong.
//
// Rendezvous, for large ones and whenever too many eager ones lie unmatched: the sender offers the
// message, the receiver accepts once a receive matches it, and the sender streams it in fragments,
// filling one while the receiver empties another. A receiver that is streaming to the sender too
// refills the fragment as it empties it, and trades it back, as a pair does in sync/channel.h. That
// takes a quarter off an exchange of 1 MiB, and more off a larger one.
//
// Loan, for a large one that lies in the sender's heap: the offer says where, and the receiver
// copies it from there and then returns it.
//
// All three start in the one ring, which keeps their order.
//
// A caller that waits moves all of its rank's transfers. A thread does so when nobody waits.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "calls/messenger.h"
#include "kernels/copier.h"
#include "shm/memory/heap.h"
#include "shm/p2p/pool.h"
#include "shm/p2p/ring.h"
#include "shm/sync/distance.h"
#include "shm/sync/health.h"

namespace commbackend::shm {

struct ShmTransfer : Transfer {
  explicit ShmTransfer(const Message& message) : Transfer(message), capacity(message.data.size) {}

  const size_t capacity;  // `data` shrinks to the message that a receive matches
  uint64_t id = 0;        // the sender's, in a rendezvous
  size_t moved = 0;
  byte* lent = nullptr;  // where a receive copies from, in a loan
};

class ShmMessenger final : public Messenger {
 public:
  // Its thread also holds the mutex by which the peers see that this rank is alive.
  ShmMessenger(const Segment& segment, ShmHealth& health, const Config& config,
               const Kernels& kernels, std::shared_ptr<Heap> heap);
  ~ShmMessenger() { close(); }

  std::shared_ptr<Transfer> start(const Message& message, WaitHooks& hooks,
                                  bool attended = false) override;
  bool wait(Transfer& transfer, WaitHooks& hooks, Deadline deadline = {}) override;
  bool poll(Transfer& transfer) override;
  void wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) override;
  void set_cores(Cores cores) override {
    has_spare_core_.store(cores == Cores::kSpare, std::memory_order_relaxed);
  }
  void close();

  // For a caller that waits elsewhere. The first does nothing while another thread is at it.
  bool try_progress();
  void make_progress() {
    const std::lock_guard lock(mutex_);
    progress();
  }

 private:
  using Pointer = std::shared_ptr<ShmTransfer>;

  // A message that no receive has matched yet.
  struct Unexpected {
    int sender;
    ControlMessage message;
    byte payload[kRingPayloadBytes];
  };

  // The blocks of the last eager message that a pair's rank has read. They are in its cache.
  struct Spare {
    int owner, block;
    size_t bytes;
  };

  // All that concerns one peer. It is made at first contact.
  struct Link {
    std::optional<RingWriter> out;
    std::optional<RingReader> in;
    std::deque<Pointer> backlog;  // sends to announce and receives to answer, when there is room
    std::map<uint64_t, Pointer> offered;
    std::deque<Pointer> sending, receiving;  // in the order of their acceptance
    std::deque<Pointer> borrowing;
    bool asked_for_room = false;
    Distance distance;

    bool streams() const {
      return backlog.size() + sending.size() + receiving.size() + borrowing.size() > 0;
    }
  };

  // Waiting: progress.cpp.
  void serve();
  void sleep(std::unique_lock<std::mutex>& lock, uint32_t doorbell, std::chrono::nanoseconds limit);
  bool wait_slowly(ShmTransfer& transfer, WaitHooks& hooks, Deadline deadline);
  void check_peers(ShmTransfer& transfer);
  void notify(int rank);
  void wake(int rank);
  void rouse_peer(const ShmTransfer& transfer);

  // The protocol: protocol.cpp. These need `mutex_`, and `progress` says whether anything moved.
  bool progress();
  Link& link(int peer);
  void find_new_senders();
  bool read_ring(int sender);
  void handle(int sender, const RingSlot& slot);
  void match(const Pointer& receive, int sender, const ControlMessage& message,
             const byte* payload);
  void read_eager(ShmTransfer& receive, const ControlMessage& message);
  void release_spare();
  void read_fragment(int sender, const ControlMessage& message);
  bool trades_strings(Link& link, Span fragment);
  bool copy_loan(int sender);
  void copy_next(ShmTransfer& receive, byte* source, size_t bytes, Span refill = {});
  bool write_ring(int receiver);
  void announce(const Pointer& transfer, RingSlot& slot);
  bool write_eager(const ShmTransfer& send, ControlMessage& message);
  bool write_fragment(int receiver, RingSlot& slot);
  void publish_fragment(Link& link, RingSlot& slot, ControlMessage::Kind kind, int block);
  byte* own_block(int block);
  void end(ShmTransfer& transfer);
  std::vector<Pointer> pending() const;
  bool fail_all();
  [[noreturn]] void throw_corrupt(int sender);

  const Segment& segment_;
  ShmHealth& health_;
  const Config& config_;
  RankControl& own_;
  const std::shared_ptr<Heap> heap_;

  std::mutex mutex_;
  Copier copier_;
  BlockPool pool_;
  bool pool_reserved_ = false;
  std::optional<Spare> spare_;
  std::vector<std::unique_ptr<Link>> links_;  // by rank
  std::vector<int> peers_;                    // those that have one
  uint32_t known_senders_ = 0;
  std::deque<Pointer> posted_;  // receives that nothing has matched yet
  std::deque<Unexpected> unexpected_;
  size_t pending_count_ = 0;
  bool active_ = false;  // whether anything has started or moved since the thread last looked
  bool ticking_ = false;

  std::atomic<int> waiters_ = 0;
  std::atomic<bool> attended_ = false;  // whether anyone has waited since the thread last looked
  std::atomic<bool> has_spare_core_ = true;
  std::atomic<bool> stopping_ = false;
  std::once_flag closed_;
  std::thread thread_;
};

}  // namespace commbackend::shm
