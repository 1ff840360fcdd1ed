// The transport over shared memory. Each collective has a file in collectives/, which explains it.
#pragma once

#include "calls/coalesced.h"
#include "calls/transport.h"
#include "shm/collectives/lane.h"
#include "shm/collectives/lane_pool.h"
#include "shm/p2p/messenger.h"

namespace commbackend::shm {

class ShmTransport final : public Transport {
 public:
  // `memory` is zeroed, and has `Layout::region_bytes()` per rank. Either every rank has a `heap`,
  // or none has.
  ShmTransport(std::shared_ptr<Mapping> memory, Config config,
               std::shared_ptr<Heap> heap = nullptr);

  const char* name() const override { return "shm"; }
  const Config& config() const override { return config_; }
  ShmHealth& health() override { return health_; }
  ShmMessenger& messenger() override { return messenger_; }

  void execute(const Call& call, WaitHooks& hooks) override;
  void count_skipped_call() override;
  // It takes the calls that need one round of flags.
  Posted post(const Call& call) override;
  bool can_finish_at_once() override;
  void close() override { messenger_.close(); }

  // Lets collectives read tensors in `memory` where they lie. Every rank adds the same files in the
  // same order, in the place of a call. The transport does not keep the memory alive.
  void add_symmetric(const std::shared_ptr<Mapping>& memory);

  // Null if the group has none.
  const std::shared_ptr<Heap>& heap() const { return heap_; }

 private:
  struct Symmetric {
    uint64_t id;
    std::weak_ptr<Mapping> memory;
  };

  // Runs a call whose header is already in `call_`.
  void dispatch(const Call& call);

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

  void all_reduce(Span data, Reducer reduce, int root);
  void all_reduce_pair_coalesced(const Call& call);
  void reduce_scatter(Span output, Parts inputs, Reducer reduce);
  void broadcast(Span data, int root);
  void all_gather(Parts outputs, Span input);
  void gather(Parts outputs, Span input);
  void scatter(Span output, Parts inputs, int root);
  void all_to_all(Parts outputs, Parts inputs);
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
  const std::shared_ptr<Heap> heap_;
  Segment segment_;
  ShmHealth health_;
  Loans loans_;
  ShmMessenger messenger_;
  std::vector<Lane> lanes_;
  LanePool pool_;
  Coalescer coalescer_;

  bool staging_reserved_ = false;
  Channel::Call call_{};
  WaitHooks* hooks_ = nullptr;
  std::vector<Symmetric> symmetric_;
  uint64_t symmetric_count_ = 0;
  std::vector<byte*> peer_memory_;  // where each rank's `shared` lies, in a direct call
};

}  // namespace commbackend::shm
