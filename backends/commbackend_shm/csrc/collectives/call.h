// A collective as a value, so that it can be queued, compared and fused.
#pragma once

#include <span>
#include <vector>

#include "sync/header.h"

namespace shm {

inline constexpr int kEveryRank = -1;  // as a root

// A vector that needs no allocation while it is short.
class SpanList {
 public:
  SpanList() {}

  void push_back(Span span) {
    if (size_ < kFew) {
      few_[size_] = span;
    } else {
      spill(span);
    }
    ++size_;
  }

  const Span* begin() const { return size_ <= kFew ? few_ : many_.data(); }
  const Span* end() const { return begin() + size_; }
  size_t size() const { return size_; }
  Span operator[](size_t index) const { return begin()[index]; }

 private:
  static constexpr size_t kFew = 2;

  void spill(Span span);

  union {
    Span few_[kFew];  // left uninitialised
  };
  std::vector<Span> many_;
  size_t size_ = 0;
};

// A side with a part per rank is either that many spans, or one that holds equal parts. A tensor
// that is updated in place is in both lists, and one that only the root has is in none elsewhere.
struct Call {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  bool is_list_form = false;  // of an all-gather or a reduce-scatter, which a block does not fuse
  int root = kEveryRank;
  SpanList outputs, inputs;

  // Whether it writes to `memory`, or reads it while someone else `writes`.
  bool conflicts_with(Span memory, bool writes) const;
  size_t bytes() const;
};

}  // namespace shm
