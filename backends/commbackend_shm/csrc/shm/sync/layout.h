// What lies in a rank's region of the shared segment. All zeros is the initial state.
//
// Peers are trusted to run this code, but not to be healthy: a size, index or offset that is read
// from here is copied and checked before it is used.
#pragma once

#include <pthread.h>

#include <memory>
#include <stdexcept>

#include "base/system.h"
#include "calls/header.h"
#include "shm/config.h"
#include "shm/memory/mapping.h"

namespace commbackend::shm {

// Hardware prefetchers fetch lines in pairs, so words with different writers stay this far apart.
inline constexpr size_t kApart = 2 * kLineBytes;
// The largest payload that a slot holds, and that a summary holds for each of its ranks.
inline constexpr size_t kInlineBytes = 96, kSummarizedBytes = 32;

// Beside a look at a slot's flag, so that the rest of its payload does not take a second trip.
inline void fetch_second_line(const void* slot) {
  __builtin_prefetch(static_cast<const byte*>(slot) + kLineBytes);
}

inline constexpr int kMostDomainRanks = 16;

// A step's flag, and in a call's first step what the call is.
struct Announcement {
  static constexpr uint32_t kSkippedMask = (1 << 30) - 1;

  Word flag;
  // Assign it whole: setting one field would first read a line that a peer has taken.
  struct Notes {
    uint32_t skipped_calls : 30;
    uint32_t lends : 1;
    uint32_t divided : 1;  // in a summary: the members' calls differ
  } notes;
  Header header;
};

// Its first cache line carries a rank's announcement and a tiny payload.
struct alignas(kApart) Slot : Announcement {
  byte payload[kInlineBytes];
};
static_assert(sizeof(Announcement) + kSummarizedBytes == kLineBytes && sizeof(Slot) == kApart);

// The slots of a domain's ranks, with their payloads side by side.
struct alignas(kApart) Summary : Announcement {
  byte payloads[kMostDomainRanks * kSummarizedBytes];
};

struct LaneControl {
  Slot slots[2];
  Summary summaries[2];
  alignas(kApart) Word sleepers;  // peers that sleep on one of the flags
  alignas(kApart) Word probe;     // written only so that the peers can time reading it
};

struct FailureRecord {
  uint32_t kind, rank_count;
  int32_t ranks[kMaxRanks];
  char text[4000];
};

// Sends and receives: see p2p/messenger.h.
struct ControlMessage {
  // What is traded lies in blocks of its receiver's.
  enum Kind : uint8_t {
    kInline,
    kEager,
    kEagerTraded,
    kOffer,
    kAccept,
    kFragment,
    kFragmentTraded,
    kFragmentUnclaimed,  // written with `copy_string`, so its reader need not claim its lines
    kLoan,
    kReturn
  } kind;
  DType dtype;
  uint16_t block;
  int32_t tag;
  uint64_t id, bytes;
};

inline constexpr size_t kRingPayloadBytes = 96;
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
  alignas(kApart) std::atomic<uint64_t> read;
  std::atomic<uint64_t> matched;
};
static_assert(sizeof(Ring) == 4 << 10);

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
  Word p2p_dozes;     // its thread looks only seldom, so a peer that is kept waiting should ring
  Word sender_count;
  std::atomic<bool> is_sender[kMaxRanks];  // whether that rank has opened its ring to this one
  alignas(kApart) std::atomic<uint64_t> released_blocks;

  alignas(kApart) uint64_t loans[kMaxRanks];  // see collectives/loans.h

  LaneControl lanes[kMaxLanes];
};

// A region is its control pages, which are reserved at set-up, and then the rings, the blocks and
// the staging buffers, each of which is reserved when it is first used.
class Layout {
 public:
  Layout(int size, const Tuning& tuning)
      : buffer_bytes_(round_up(tuning.buffer_bytes, kPageBytes)),
        staging_bytes_(2 * tuning.lanes * buffer_bytes_ + kSkewPeriod),
        blocks_(kControlBytes + size * sizeof(Ring)),
        buffers_(blocks_ + kBlocks * kBlockBytes),
        end_(round_up(buffers_ + staging_bytes_, kLargestPageBytes)) {}

  static constexpr size_t kControlBytes = round_up(sizeof(RankControl), alignof(Ring));

  size_t region_bytes() const { return end_; }
  size_t staging_bytes() const { return staging_bytes_; }

 protected:
  static constexpr size_t kPageBytes = 4 << 10, kLargestPageBytes = 64 << 10;

  size_t buffer_bytes_, staging_bytes_, blocks_, buffers_, end_;
};

class Segment : private Layout {
 public:
  Segment(std::shared_ptr<Mapping> memory, int size, const Tuning& tuning)
      : Layout(size, tuning), mapping_(std::move(memory)) {
    if (mapping_->regions() != size || mapping_->region_bytes() != region_bytes()) {
      throw std::invalid_argument("the memory does not have the group's layout");
    }
    mapping_->hide_from_children();
    mapping_->leave_out_of_dumps();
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
    return mapping_->region(rank) + buffers_ + skew_of(rank) + (2 * lane + parity) * buffer_bytes_;
  }

 private:
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace commbackend::shm
