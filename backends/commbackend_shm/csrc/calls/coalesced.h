// Many tensors as one call. Small neighbours are packed together, in buckets that stay in cache.
#pragma once

#include <functional>
#include <memory>

#include "calls/call.h"
#include "calls/config.h"

namespace commbackend {

inline constexpr size_t kBucketBytes = 256 << 10;

// Neighbouring tensors, and where each lies when they are packed.
struct Bucket {
  // From here on, packing a tensor costs more than an exchange of its own does.
  static constexpr size_t kLargestPackedBytes = 16 << 10;

  std::span<const Span> tensors;
  size_t first, end, bytes;

  // Calls `action(index of the tensor, its offset in the bucket)`.
  template <class Action>
  void each(Action action) const {
    for (size_t index = first, at = 0; index < end; at += tensors[index++].size) action(index, at);
  }
  void pack(byte* packed) const;
  void unpack(const byte* packed) const;
};

// Covers the tensors with `packed(bucket)`, and with `alone(index)` for those that fit in none.
template <class Alone, class Packed>
void in_buckets(std::span<const Span> tensors, size_t capacity, Alone alone, Packed packed) {
  for (size_t first = 0; first < tensors.size();) {
    Bucket bucket{tensors, first, first, 0};
    for (const Span& tensor : tensors.subspan(first)) {
      if (tensor.size > Bucket::kLargestPackedBytes || bucket.bytes + tensor.size > capacity) break;
      bucket.bytes += tensor.size;
      ++bucket.end;
    }
    bucket.end > first + 1 ? packed(bucket) : alone(first);
    first = std::max(bucket.end, first + 1);
  }
}

// Makes a coalesced call out of single ones. One thread uses it at a time.
class Coalescer {
 public:
  // `run_single` runs one of the single calls to its end. Ranks whose coalesced calls have equal
  // headers make the same single calls, so the header of the whole is the only one to compare.
  Coalescer(const GroupConfig& config, std::function<void(const Call&)> run_single)
      : rank_(config.rank), size_(config.size()), run_single_(std::move(run_single)) {}

  void run(const Call& call);
  // One bucket of a coalesced all-reduce.
  void all_reduce(const Call& call, const Bucket& bucket);

 private:
  void broadcast(const Call& call, const Bucket& bucket);
  void all_gather(const Call& call, const Bucket& bucket);
  void reduce_scatter(const Call& call, const Bucket& bucket);

  const int rank_, size_;
  const std::function<void(const Call&)> run_single_;
  const std::unique_ptr<byte[]> packed_{new byte[kBucketBytes]};  // untouched until it is used
};

}  // namespace commbackend
