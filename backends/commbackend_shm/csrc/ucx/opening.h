// How every collective starts: the ranks gather a block from each other, in Bruck's ⌈log₂ n⌉
// rounds.
//
// A block is a rank's signature of the call and, if the call is small, its input. The frames go the
// same ways whatever the call is, so ranks whose calls differ still meet, and each sees them all.
//
// In round k, a rank holds the blocks of the 2ᵏ ranks from itself upwards. It sends them to the
// rank 2ᵏ below, and is sent the next ones by the rank 2ᵏ above.
#pragma once

#include <deque>

#include "calls/mismatch.h"
#include "ucx/links.h"

namespace commbackend::ucx {

// Every method needs the worker's lock. It keeps no pointer to a caller's memory.
class Opening {
 public:
  Opening(Links& links, BufferPool& buffers, const GroupConfig& config);

  // The rank that the first round's frame goes to.
  int first_target() const { return rank_at(size_ - 1); }
  // Starts the next opening. The first round's frame also carries `piece`.
  void begin(const CallSignature& signature, std::span<const Span> payload, Span piece);
  // A peer can be one opening ahead.
  void receive(int sender, Span blocks);

  // Frees the frames that have come early.
  void discard() {
    for (Round& round : rounds_) round.early.clear();
  }

  uint64_t number() const { return number_; }
  bool is_complete() const { return held() == size_; }
  // Whether the network has taken all of its frames so far.
  bool has_left_host() const;
  // The ranks whose frames have yet to come, or to leave.
  std::vector<int> awaited() const;
  bool lacks(int rank) const { return hops_to(rank) >= held(); }

  // Of a rank that it does not lack.
  CallSignature signature(int rank) const { return front(rank).signature; }
  Span payload(int rank);

 private:
  struct BlockFront {
    CallSignature signature;
    uint64_t payload_bytes;
  };
  struct Round {
    int hops = 0;
    std::deque<Buffer> early = {};  // frames that have come before their turn
    uint64_t mark = 0;
  };

  int held() const { return static_cast<int>(ends_.size()) - 1; }
  int rank_at(int hops) const { return (rank_ + hops) % size_; }
  int hops_to(int rank) const { return rank - rank_ + (rank < rank_ ? size_ : 0); }
  int blocks_in(const Round& round) const { return std::min(round.hops, size_ - round.hops); }
  BlockFront front(int rank) const;
  void append(Span bytes) { blocks_.insert(blocks_.end(), bytes.data, bytes.data + bytes.size); }
  void finish_round(Span blocks);
  void continue_rounds(Span piece);

  Links& links_;
  BufferPool& buffers_;
  const int rank_, size_;
  std::vector<Round> rounds_;
  size_t round_;  // the one whose frame this rank has sent, and whose answer it waits for
  uint64_t number_ = 0;
  std::vector<byte> blocks_;
  std::vector<size_t> ends_;  // zero, and then where each block ends
};

}  // namespace commbackend::ucx
