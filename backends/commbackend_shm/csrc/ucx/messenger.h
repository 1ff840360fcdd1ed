// Sends and receives, with matching at the receiver.
//
// A send starts with an offer. While the link's window has room, the offer carries the message's
// first piece, which for most messages is all of it. Otherwise, and for the rest, the sender waits
// until a receive has matched the offer and accepted it. It then streams the pieces, and they are
// copied straight into the tensor. So only first pieces are ever staged.
#pragma once

#include <deque>
#include <list>

#include "calls/messenger.h"
#include "ucx/links.h"

namespace commbackend::ucx {

class UcxMessenger final : public Messenger {
 public:
  UcxMessenger(Worker& worker, Links& links, UcxHealth& health, const Config& config)
      : worker_(worker), links_(links), health_(health), config_(config) {}

  std::shared_ptr<Transfer> start(const Message& message, WaitHooks& hooks, bool attended) override;
  bool wait(Transfer& transfer, WaitHooks& hooks, Deadline deadline) override;
  bool poll(Transfer& transfer) override;
  void wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) override;

  // These need the worker's lock.
  void receive(const Frame& frame);
  // Sends a piece to each rank that waits for one. Returns whether anything moved or ended.
  bool advance();
  // Ends every pending transfer as failed. Returns whether there was any.
  bool fail_all();

 private:
  struct Offer {
    uint64_t id, bytes;
    int32_t tag;
    uint16_t dtype;
    uint16_t has_first_piece;  // even if that is empty
  };
  struct UcxTransfer : Transfer {
    using Transfer::Transfer;
    std::atomic<uint64_t> moved = 0;  // bytes
    uint64_t mark = 0;                // of a send's last frame
  };
  using Pointer = std::shared_ptr<UcxTransfer>;
  struct Unmatched {
    int sender;
    Offer offer;
    Buffer first_piece;
  };
  // Accepted transfers, by peer. Each peer's are streamed one after the other.
  using Queues = std::map<int, std::deque<Pointer>>;

  void start_send(const Pointer& send);
  void start_receive(const Pointer& receive);
  void receive_offer(int sender, const Offer& offer, Span first_piece);
  void receive_accept(int sender, uint64_t id);
  void receive_piece(int sender, Span piece);
  void match(const Pointer& receive, int sender, const Offer& offer, Span first_piece);
  void finish_send(const Pointer& send);
  std::vector<Pointer> pending() const;
  void check_peers(Transfer& transfer);

  Worker& worker_;
  Links& links_;
  UcxHealth& health_;
  const Config& config_;

  uint64_t offers_made_ = 0;
  std::map<uint64_t, Pointer> offered_;
  Queues sending_, receiving_;
  std::vector<Pointer> leaving_;  // sends whose last frame the network has yet to take
  std::list<Pointer> posted_;
  std::list<Unmatched> unmatched_;
};

}  // namespace commbackend::ucx
