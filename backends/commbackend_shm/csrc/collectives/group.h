// One rank's view of a group, and its collectives.
//
// Every collective blocks. One thread makes them at a time: see queue.h. A call with a part per
// rank takes `Parts`, and outputs overlap nothing, except that this rank's own part can be in
// place. Each throws Failure or Interrupted, after which its outputs are undefined, unless the
// ranks' calls differed: that is found before anything is written.
#pragma once

#include <algorithm>
#include <span>

#include "collectives/call.h"
#include "collectives/lane.h"
#include "collectives/lane_pool.h"
#include "p2p/engine.h"

namespace shm {

// A span per rank: equal parts of one tensor, or separate tensors.
class Parts {
 public:
  Parts() = default;  // all empty
  Parts(Span whole, int size) : whole_(whole), part_bytes_(whole.size / size) {}
  Parts(std::span<const Span> list) : list_(list) {}

  Span operator[](int rank) const {
    return list_.empty() ? Span{whole_.data + rank * part_bytes_, part_bytes_} : list_[rank];
  }
  // Empty for separate tensors.
  Span whole() const { return whole_; }
  size_t longest() const {
    return list_.empty() ? part_bytes_ : std::ranges::max(list_, {}, &Span::size).size;
  }
  // Zero where the parts are equal.
  uint64_t digest() const;

 private:
  Span whole_;
  size_t part_bytes_ = 0;
  std::span<const Span> list_;
};

class Group {
 public:
  // `memory` is zeroed, and has `Layout::region_bytes()` per rank. No rank may make a call
  // before every rank has built its group. Every rank has a `heap`, or none has.
  Group(std::shared_ptr<Mapping> memory, Config config, std::shared_ptr<Heap> heap = nullptr);

  void barrier(WaitHooks& hooks);
  void all_reduce(Span data, DType dtype, ReduceOp op, WaitHooks& hooks);
  void all_reduce_coalesced(std::span<const Span> tensors, DType dtype, ReduceOp op,
                            WaitHooks& hooks);
  void reduce(Span data, DType dtype, ReduceOp op, int root, WaitHooks& hooks);
  void reduce_scatter(Span output, Parts inputs, DType dtype, ReduceOp op, WaitHooks& hooks);
  void broadcast(Span data, DType dtype, int root, WaitHooks& hooks);
  void all_gather(Parts outputs, Span input, DType dtype, WaitHooks& hooks);
  void gather(Parts outputs, Span input, DType dtype, int root, WaitHooks& hooks);
  void scatter(Span output, Parts inputs, DType dtype, int root, WaitHooks& hooks);
  void all_to_all(Parts outputs, Parts inputs, DType dtype, WaitHooks& hooks);
  void broadcast_coalesced(std::span<const Span> tensors, DType dtype, int root, WaitHooks& hooks);
  void all_gather_coalesced(std::span<const Span> outputs, std::span<const Span> inputs,
                            DType dtype, WaitHooks& hooks);
  void reduce_scatter_coalesced(std::span<const Span> outputs, std::span<const Span> inputs,
                                DType dtype, ReduceOp op, WaitHooks& hooks);

  void execute(const Call& call, WaitHooks& hooks);
  // The calls of a coalescing block, with the neighbours that allow it fused.
  void execute_block(std::span<const Call> calls, WaitHooks& hooks);

  // Publishes this rank's side of a call that takes one round, without waiting. Returns false for
  // any other. The next thing to be executed must be that call.
  bool post(const Call& call);
  // After `post`: whether executing the call would not have to wait.
  bool can_finish_at_once();

  // Counts a call that was switched off, so that a rank that skipped alone is found out.
  void skip();
  // The same, and fills its outputs from this rank's own inputs.
  void skip(const Call& call);

  // Lets collectives read tensors in `memory` where they lie. Every rank adds the same files in the
  // same order. The group does not keep the memory alive.
  void add_symmetric(const std::shared_ptr<Mapping>& memory);

  bool can_reduce(DType dtype, ReduceOp op) const { return kernels_.reducer(dtype, op); }
  Parts parts_of(const SpanList& list) const {
    return list.size() == 1 ? Parts(list[0], size_) : Parts(list);
  }
  const Config& config() const { return config_; }
  Membership& membership() { return membership_; }
  P2PEngine& p2p() { return p2p_; }

 private:
  static constexpr size_t kBucketBytes = 256 << 10;

  struct Symmetric {
    uint64_t id;
    std::weak_ptr<Mapping> memory;
  };

  void begin(const Header& header, WaitHooks& hooks);

  // Covers `bytes` with `staged(lane, begin, end)`, which takes at least one step, or with
  // `direct(lane, begin, end)` if every rank's `shared` is symmetric memory: see `peer_memory_`.
  // `part_for(peer)` is the input that a peer reads.
  template <class PartFor, class Staged, class Direct>
  void run(size_t bytes, Span shared, PartFor part_for, Staged staged, Direct direct) {
    if (bytes <= config_.tuning.one_shot_bytes) return finish(lanes_[0], 0, bytes, staged);
    hooks_->will_block();
    if (bytes > lend_bytes_) {
      call_.lends = loans_.offer(part_for);
      lanes_[0].channel.open(call_, *hooks_, /*announce=*/true);  // again, in a coalesced call
    }
    const bool symmetric = symmetric_count_ && locate(shared);
    symmetric ? split(0, bytes, direct) : split(0, bytes, staged);
    release_tensors(symmetric);
  }

  // No rank's tensor is free until the peers that read it in place are done with it.
  void release_tensors(bool symmetric) {
    if (symmetric || loans_.any()) lanes_[0].barrier();
    loans_.clear();
    call_.lends = false;
  }
  // How much of what is `left` the next step covers. If all is lent, staging sets no limit.
  size_t step_bytes(size_t staged, size_t left) const {
    return loans_.all() ? left : std::min(staged, left);
  }

  template <class Work>
  void split(size_t begin, size_t end, Work work) {
    const size_t lanes = std::min<size_t>(lanes_.size(), (end - begin) / config_.tuning.lane_bytes);
    if (lanes <= 1) return finish(lanes_[0], begin, end, work);
    split_among(lanes, begin, end, work);
  }

  template <class Work>
  static void finish(Lane& lane, size_t begin, size_t end, const Work& work) {
    work(lane, begin, end);
    lane.copier.flush();
  }

  void split_among(int lanes, size_t begin, size_t end,
                   const std::function<void(Lane&, size_t, size_t)>& work);
  bool locate(Span shared);
  Reducer reducer(DType dtype, ReduceOp op) const;
  CachePolicy cache_policy(size_t touched_bytes) const {
    const bool outgrows_cache = touched_bytes >= config_.tuning.stream_bytes;
    return {.cold = outgrows_cache, .past_cache = outgrows_cache};
  }
  void check_root(int root) const;

  void execute_fused(std::span<const Call> calls, WaitHooks& hooks);

  void reduce_whole(Span data, Reducer reduce, int root);
  void reduce_parts(Span output, Parts inputs, Reducer reduce);
  void broadcast_whole(Span data, int root);
  void all_gather_parts(Parts outputs, Span input);
  template <class Output>
  void spread(Span offer, size_t longest, Span shared, CachePolicy policy, Output output);
  template <class Output, class Settle>
  void exchange(Parts inputs, CachePolicy policy, Output output, Settle settle);
  [[noreturn]] void throw_unequal_pair(const Parts& outputs, const Parts& inputs);

  // The place of `peer` in the order of `rank`'s peers, and the `hop`-th peer in this rank's. Each
  // rank starts with its right-hand neighbour, so that they do not all read the same rank at once.
  int place(int peer, int rank) const { return peer - rank - 1 + (peer > rank ? 0 : size_); }
  int peer_at(int hop) const { return rank_ + hop - (rank_ + hop < size_ ? 0 : size_); }

  const Config config_;
  const int rank_, size_;
  const Kernels& kernels_;
  const size_t chunk_bytes_;  // a step's worth where every peer reads the same bytes
  const size_t slice_bytes_;  // and where each peer reads its own
  const size_t lend_bytes_;   // up to here, staging costs less than a loan's barrier
  Segment segment_;
  Membership membership_;
  Loans loans_;
  P2PEngine p2p_;
  std::vector<Lane> lanes_;
  LanePool pool_;

  bool staging_reserved_ = false;
  Channel::Call call_{};
  WaitHooks* hooks_ = nullptr;
  std::vector<Symmetric> symmetric_;
  uint64_t symmetric_count_ = 0;
  std::vector<byte*> peer_memory_;  // where each rank's `shared` lies, in a direct call
  const std::unique_ptr<byte[]> bucket_{new byte[kBucketBytes]};  // untouched until it is used
};

}  // namespace shm
