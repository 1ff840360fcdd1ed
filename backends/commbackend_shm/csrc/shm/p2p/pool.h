// The blocks of a sender's region that carry its payloads, to whichever rank.
//
// The first ones hold eager messages, which can lie there unmatched for any time. The rest are cut
// into fragments, for matched messages only, so that those always get through. Whoever reads blocks
// last gives them back by setting their bits in their owner's `released_blocks`.
#pragma once

#include <bit>
#include <optional>

#include "shm/sync/layout.h"

namespace commbackend::shm {

inline constexpr size_t kEagerBytes = 128 << 10, kFragmentBytes = 64 << 10;

class BlockPool {
 public:
  // A pair needs fragments for one receiver only. The others make up for the blocks that it keeps.
  BlockPool(RankControl& own, bool is_pair)
      : released_(own.released_blocks),
        first_fragment_(is_pair ? kBlocks - kFragmentsPerReceiver * kFragmentBlocks : kBlocks / 2),
        eager_blocks_(mask(first_fragment_ * kBlockBytes)) {}

  // Each returns the first of a run of blocks.
  std::optional<int> take_eager(size_t bytes) {
    // Looking at what was released costs a cache miss, so it comes last.
    const auto first = take(bytes, eager_blocks_);
    return first || !collect() ? first : take(bytes, eager_blocks_);
  }

  std::optional<int> take_fragment(int receiver) {
    collect();
    int held = 0;
    for (size_t first = first_fragment_; first < kBlocks; first += kFragmentBlocks) {
      held += !(free_ >> first & 1) && receivers_[first] == receiver;
    }
    if (held >= kFragmentsPerReceiver) return {};
    const auto first = take(kFragmentBytes, ~eager_blocks_);
    if (first) receivers_[*first] = receiver;
    return first;
  }

  static void release(RankControl& sender, int first, size_t bytes) {
    sender.released_blocks.fetch_or(mask(bytes) << first, std::memory_order_release);
  }

  // Whether the payload that a peer's message names lies within the pool.
  static bool holds(size_t first, size_t bytes) {
    return first < kBlocks && bytes <= std::min(kEagerBytes, (kBlocks - first) * kBlockBytes);
  }

 private:
  static_assert(kBlocks == 64);
  static constexpr int kFragmentBlocks = kFragmentBytes / kBlockBytes;
  // A receiver that has stalled must leave fragments for the others.
  static constexpr int kFragmentsPerReceiver = 4;

  static uint64_t mask(size_t bytes) {
    return (uint64_t{1} << round_up(bytes, kBlockBytes) / kBlockBytes) - 1;
  }

  std::optional<int> take(size_t bytes, uint64_t among) {
    const uint64_t wanted = mask(bytes), usable = free_ & among;
    uint64_t starts = usable;
    for (int block = 1; wanted >> block; ++block) starts &= usable >> block;
    if (!starts) return {};
    const int first = std::countr_zero(starts);
    free_ &= ~(wanted << first);
    return first;
  }

  bool collect() {
    if (!released_.load(std::memory_order_relaxed)) return false;
    free_ |= released_.exchange(0, std::memory_order_acquire);
    return true;
  }

  std::atomic<uint64_t>& released_;
  const size_t first_fragment_;
  const uint64_t eager_blocks_;
  uint64_t free_ = ~uint64_t{0};
  int receivers_[kBlocks] = {};
};

}  // namespace commbackend::shm
