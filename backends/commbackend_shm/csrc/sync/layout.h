// What lies in a rank's region of the shared segment. All zeros is the initial state.
//
// Peers are trusted to run this code, but not to be healthy: a size, index or offset that is read
// from here is copied and checked before it is used.
#pragma once

#include <pthread.h>

#include <memory>
#include <stdexcept>

#include "base/config.h"
#include "base/mapping.h"
#include "base/system.h"
#include "sync/header.h"

namespace shm {

// Hardware prefetchers fetch lines in pairs, so words with different writers stay this far apart.
inline constexpr size_t kApart = 2 * kLineBytes;
inline constexpr size_t kInlineBytes = 32;

// One cache line carries a step's flag, the call's header and a tiny payload.
struct alignas(kApart) Slot {
  Word flag;
  uint32_t skipped_calls;
  Header header;
  byte payload[kInlineBytes];
};
static_assert(offsetof(Slot, payload) + kInlineBytes == kLineBytes);

struct LaneControl {
  Slot slots[2];
  alignas(kApart) Word sleepers;  // peers that sleep on one of the flags
  alignas(kApart) Word probe;     // written only so that the peers can time reading it
};

struct FailureRecord {
  uint32_t kind, rank_count;
  int32_t ranks[kMaxRanks];
  char text[4000];
};

// Sends and receives: see p2p/engine.h.
struct ControlMessage {
  enum Kind : uint8_t { kInline, kEager, kOffer, kAccept, kFragment } kind;
  DType dtype;
  uint16_t block;
  int32_t tag;
  uint64_t id, bytes;
};

inline constexpr size_t kRingPayloadBytes = 224;
inline constexpr uint64_t kRingSlots = 31;
inline constexpr size_t kBlocks = 64, kBlockBytes = 16 << 10;

// Its first cache line carries the flag, the message and 32 bytes of payload.
struct alignas(kApart) RingSlot {
  std::atomic<uint64_t> stamp;
  ControlMessage message;
  byte payload[kRingPayloadBytes];
};

// From one sender to one receiver.
struct alignas(4096) Ring {
  RingSlot slots[kRingSlots];
  alignas(kApart) std::atomic<uint64_t> read, matched;
};
static_assert(sizeof(Ring) == 8 << 10);

struct RankControl {
  enum Presence : uint32_t { kPresent, kLeft, kDied };

  // Only rank 0's is used: one more than the rank whose `failure` is the group's first.
  alignas(kApart) Word first_failure;

  // Locked for as long as the rank is in the group. It is robust: the kernel marks it when its
  // owner dies, even if a forked child lives on or the ranks are in different pid namespaces.
  alignas(kApart) pthread_mutex_t life;
  Word presence;
  FailureRecord failure;

  alignas(kApart) Word doorbell;
  Word p2p_sleepers;  // threads that sleep on the doorbell until a peer has news
  Word sender_count;
  std::atomic<bool> is_sender[kMaxRanks];  // whether that rank has opened its ring to this one
  alignas(kApart) std::atomic<uint64_t> released_blocks;

  LaneControl lanes[kMaxLanes];
};

// A region is its control pages, which are reserved at set-up, and then the rings, the blocks and
// the staging buffers, each of which is reserved when it is first used.
class Layout {
 public:
  Layout(int size, const Tuning& tuning)
      : buffer_bytes_(round_up(tuning.buffer_bytes, kPageBytes)),
        blocks_(kControlBytes + size * sizeof(Ring)),
        buffers_(blocks_ + kBlocks * kBlockBytes),
        end_(round_up(buffers_ + 2 * tuning.lanes * buffer_bytes_, kLargestPageBytes)) {}

  static constexpr size_t kControlBytes = round_up(sizeof(RankControl), alignof(Ring));

  size_t region_bytes() const { return end_; }
  size_t staging_bytes() const { return end_ - buffers_; }

 protected:
  static constexpr size_t kPageBytes = 4 << 10, kLargestPageBytes = 64 << 10;

  size_t buffer_bytes_, blocks_, buffers_, end_;
};

class Segment : private Layout {
 public:
  Segment(std::shared_ptr<Mapping> memory, int size, const Tuning& tuning)
      : Layout(size, tuning), mapping_(std::move(memory)) {
    if (mapping_->regions() != size || mapping_->region_bytes() != region_bytes()) {
      throw std::invalid_argument("the memory does not have the group's layout");
    }
    mapping_->hide_from_children();
  }

  RankControl& control(int rank) const {
    return *reinterpret_cast<RankControl*>(mapping_->region(rank));
  }
  Ring& ring(int from, int to) const {
    return reinterpret_cast<Ring*>(mapping_->region(to) + kControlBytes)[from];
  }
  byte* block(int rank, int index) const {
    return mapping_->region(rank) + blocks_ + index * kBlockBytes;
  }
  Span staging(int rank) const { return {mapping_->region(rank) + buffers_, staging_bytes()}; }
  byte* buffer(int rank, int lane, int parity) const {
    return mapping_->region(rank) + buffers_ + (2 * lane + parity) * buffer_bytes_;
  }

 private:
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace shm
