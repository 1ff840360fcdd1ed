// A collective as a value, so that it can be queued, compared and fused.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "base/types.h"

namespace commbackend {

enum class Collective : uint8_t {
  kBarrier,
  kAllReduce,
  kAllReduceCoalesced,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kGather,
  kScatter,
  kAllToAll,
  kBroadcastCoalesced,
  kAllGatherCoalesced,
  kReduceScatterCoalesced,
};

inline constexpr int kEveryRank = -1;  // as a root

// Mixes `value` into a digest.
constexpr uint64_t mix(uint64_t digest, uint64_t value) {
  uint64_t bits = (digest ^ value) * 0x9e3779b97f4a7c15 + 1;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return bits ^ (bits >> 29);
}

// A span per rank: equal parts of one tensor, or a view of a list of separate tensors.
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

// A vector that needs no allocation while it is short.
class SpanList {
 public:
  SpanList() {}
  SpanList(Span one) { push_back(one); }
  SpanList(std::span<const Span> spans) {
    for (const Span& span : spans) push_back(span);
  }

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
  // As the side of a call that has a part for each of `ranks`.
  Parts parts(int ranks) const { return size_ == 1 ? Parts(few_[0], ranks) : Parts(*this); }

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
// Outputs overlap nothing, except that this rank's own part can be in place. Spans may be empty.
struct Call {
  Collective collective = Collective::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  bool is_list_form = false;  // of an all-gather or a reduce-scatter, which a block does not fuse
  int root = kEveryRank;
  SpanList outputs, inputs;

  static Call all_reduce(Span data, DType dtype, ReduceOp op) {
    return {Collective::kAllReduce, dtype, op, false, kEveryRank, data, data};
  }
  static Call broadcast(Span data, DType dtype, int root) {
    return {Collective::kBroadcast, dtype, {}, false, root, data, data};
  }
  static Call all_gather(SpanList outputs, Span input, DType dtype) {
    return {Collective::kAllGather, dtype, {}, false, kEveryRank, std::move(outputs), input};
  }
  static Call reduce_scatter(Span output, SpanList inputs, DType dtype, ReduceOp op) {
    return {Collective::kReduceScatter, dtype, op, false, kEveryRank, output, std::move(inputs)};
  }

  // What a run of such calls becomes in a block, unless they cannot be fused.
  std::optional<Collective> coalesced_form() const;
  bool is_coalesced() const { return coalesced_form() == collective; }
  // Fills the outputs from this rank's own inputs, which is all that a switched-off call does.
  void fill_locally(int rank, int size) const;
  // Whether it writes to `memory`, or reads it while someone else `writes`.
  bool conflicts_with(Span memory, bool writes) const;
  size_t bytes() const;
};

}  // namespace commbackend
