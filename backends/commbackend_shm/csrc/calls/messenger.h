// Sends and receives. They are not ordered with the collectives, so a pending one blocks nothing.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "base/types.h"
#include "calls/health.h"
#include "calls/request.h"

namespace commbackend {

inline constexpr int kAnySource = -1;

struct Message;

// A composed transport's transfer, as one of its parts sees it. A receive from any source waits in
// several messengers at once, and the first that claims it carries it out.
class TransferOwner {
 public:
  // False if another part has been first. It can be called more than once.
  virtual bool claim() = 0;
  virtual bool is_claimed_by_another() const = 0;
  virtual void part_ended(const Message& part, bool succeeded) = 0;

 protected:
  ~TransferOwner() = default;
};

struct Message {
  bool is_send;
  Span data;
  DType dtype;
  int peer;  // a group rank, which may be this rank's own
  int tag;
  bool at_most = false;  // a receive that also takes fewer bytes, of any dtype
  std::shared_ptr<TransferOwner> owner = {};

  // Whether a receive can hold a message that it has matched. If not, the group fails.
  bool accepts(DType sent_dtype, size_t sent_bytes) const {
    return at_most ? sent_bytes <= data.size : sent_bytes == data.size && sent_dtype == dtype;
  }
};

// The ranks that a send or receive may be waiting for.
inline std::vector<int> awaited_peers(const Message& message, const GroupConfig& config) {
  if (message.peer != kAnySource) return {message.peer};
  std::vector<int> others;
  for (int rank = 0; rank < config.size(); ++rank) {
    if (rank != config.rank) others.push_back(rank);
  }
  return others;
}

// Those of the awaited ranks that are gone, if the transfer must fail for that. Otherwise none.
template <class IsGone>
std::vector<int> lost_peers(std::vector<int> awaited, const Health& health, IsGone is_gone) {
  const bool all_are_gone = !std::erase_if(awaited, std::not_fn(is_gone));
  // A rank that died could have been the sender. One that left had finished sending.
  const auto has_died = [&](int rank) { return health.has_died(rank); };
  return all_are_gone || std::ranges::any_of(awaited, has_died) ? awaited : std::vector<int>();
}

// A send or receive that has started. A transport derives from it to add its own state. Before a
// receive ends, `peer` becomes its sender and `data` shrinks to what was sent.
struct Transfer : Message, Request {
  explicit Transfer(const Message& message) : Message(message) {}

  // Whether this receive matches a message. If so, the messenger must give it that one.
  bool takes(int sender, int sent_tag) const {
    return tag == sent_tag && (peer == sender || peer == kAnySource) && (!owner || owner->claim());
  }
  // Whether it can never match, so that its messenger can forget it.
  bool is_obsolete() const { return owner && owner->is_claimed_by_another(); }

  void end(bool succeeded) {
    if (owner) owner->part_ended(*this, succeeded);
    Request::end(succeeded);
  }
};

// Any thread may call any method. Messages with the same sender, receiver and tag match in the
// order in which they were started. A transfer moves on even while nobody waits for it, and the
// messenger keeps it alive until it has ended. Once the group has failed, every transfer ends.
class Messenger {
 public:
  // It waits for no peer. The memory must stay valid until the transfer has ended. With `attended`
  // the caller promises to `wait` at once, so that no progress thread needs waking.
  virtual std::shared_ptr<Transfer> start(const Message& message, WaitHooks& hooks,
                                          bool attended = false) = 0;
  // Returns false if the deadline passed, and throws the group's failure if the transfer failed.
  // Without a deadline, the group's timeout or an interrupt fails the group, and the transfer has
  // ended before the exception leaves. With one, an interrupt only ends the wait.
  virtual bool wait(Transfer& transfer, WaitHooks& hooks, Deadline deadline = {}) = 0;
  // Whether it has ended, well or badly. It does not block, but it does notice a lost peer.
  virtual bool poll(Transfer& transfer) = 0;
  // Waits for the pending sends, so that closing the group does not lose them.
  virtual void wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) = 0;
  // Optional. Says, before an async transfer starts, whether a progress thread would find a core.
  virtual void set_cores(Cores) {}

 protected:
  ~Messenger() = default;

  void wait_for_sends_among(const auto& transfers, WaitHooks& hooks, Clock::time_point deadline) {
    for (const auto& transfer : transfers) {
      if (transfer->is_send) wait(*transfer, hooks, deadline);
    }
  }
};

}  // namespace commbackend
