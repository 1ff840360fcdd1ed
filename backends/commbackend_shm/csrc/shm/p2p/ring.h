// The two ends of the ring of control messages that one rank writes for another.
//
// A slot's stamp is its message's number, stored last and with release ordering, so the receiver
// polls the very line that holds the message. The sender reuses a slot only after an acquire load
// of `read` shows that the receiver has finished with it.
#pragma once

#include "shm/sync/layout.h"

namespace commbackend::shm {

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  // The slot to fill, or null while the ring is full.
  RingSlot* next() {
    if (written_ - read_ >= kRingSlots) read_ = ring_.read.load(std::memory_order_acquire);
    return written_ - read_ < kRingSlots ? &ring_.slots[written_ % kRingSlots] : nullptr;
  }
  void publish(RingSlot& slot) { slot.stamp.store(++written_, std::memory_order_release); }

  // The receiver keeps an inline payload until a receive matches it, so only so many may be out.
  bool take_inline_credit() {
    if (inlined_ - matched_ >= kInlineCredits) {
      matched_ = ring_.matched.load(std::memory_order_relaxed);
      if (inlined_ - matched_ >= kInlineCredits) return false;
    }
    ++inlined_;
    return true;
  }

  static constexpr uint64_t kInlineCredits = 256;

 private:
  Ring& ring_;
  uint64_t written_ = 0, inlined_ = 0;
  uint64_t read_ = 0, matched_ = 0;  // as last seen: looking costs a cache miss
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}

  // The oldest unread slot, or null.
  const RingSlot* next() const {
    const RingSlot& slot = ring_.slots[read_ % kRingSlots];
    fetch_second_line(&slot);
    return slot.stamp.load(std::memory_order_acquire) == read_ + 1 ? &slot : nullptr;
  }
  void release() { ring_.read.store(++read_, std::memory_order_release); }
  void return_inline_credit() { ring_.matched.store(++matched_, std::memory_order_relaxed); }

 private:
  Ring& ring_;
  uint64_t read_ = 0, matched_ = 0;
};

}  // namespace commbackend::shm
