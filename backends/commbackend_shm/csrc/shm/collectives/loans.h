// Inputs that the peers read where they lie, in their rank's heap, instead of from staging.
//
// Each rank decides for itself whether to lend, and says so with its header. A table in its control
// pages tells each peer where its part lies. A call in which any rank lends ends with a barrier,
// after which the input is its owner's again, and the table is free for the next call.
#pragma once

#include "shm/memory/heap.h"
#include "shm/sync/channel.h"

namespace commbackend::shm {

class Loans {
 public:
  Loans(std::shared_ptr<Heap> heap, const Segment& segment, ShmHealth& health, const Config& config)
      : heap_(std::move(heap)),
        segment_(segment),
        health_(health),
        rank_(config.rank),
        borrowed_(config.size()) {}

  // Whether this rank can lend: each `part_for(peer)` that is not empty lies in its heap.
  template <class PartFor>
  bool offer(PartFor part_for) {
    bool any = false;
    for (int peer = 0; heap_ && peer < std::ssize(borrowed_); ++peer) {
      const Span part = part_for(peer);
      const auto offset = part.size ? heap_->offset_of(part) : 0;
      if (!offset) return false;
      segment_.control(rank_).loans[peer] = *offset;
      any |= part.size && peer != rank_;
    }
    return any;
  }

  // After the round that announced the call.
  void collect(const Channel& channel) {
    any_ = all_ = channel.anyone_lends();
    for (int rank = 0; any_ && rank < std::ssize(borrowed_); ++rank) {
      borrowed_[rank] = {};
      if (!channel.lends(rank)) {
        all_ = false;
      } else if (!heap_ ||
                 !(borrowed_[rank] = heap_->at(rank, segment_.control(rank).loans[rank_])).size) {
        throw_corrupt(rank);
      }
    }
  }
  void clear() { any_ = all_ = false; }

  bool any() const { return any_; }
  bool all() const { return all_; }
  bool from(int rank) const { return any_ && borrowed_[rank].size; }
  // The `bytes` from `at` on, of the part that `rank` has lent this one.
  byte* borrow(int rank, size_t at, size_t bytes) const {
    const Span part = borrowed_[rank].clip(at, bytes);
    if (part.size != bytes) throw_corrupt(rank);
    return part.data;
  }

 private:
  [[noreturn]] void throw_corrupt(int rank) const {
    throw health_.blame_one(rank, "named memory outside its heap");
  }

  const std::shared_ptr<Heap> heap_;
  const Segment& segment_;
  ShmHealth& health_;
  const int rank_;
  std::vector<Span> borrowed_;  // by rank, up to the end of its region
  bool any_ = false, all_ = false;
};

}  // namespace commbackend::shm
