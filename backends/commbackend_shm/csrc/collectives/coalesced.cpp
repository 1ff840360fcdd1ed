// Many tensors as one call. Small neighbours are packed together, in buckets that stay in cache.
#include <utility>

#include "collectives/group.h"

namespace shm {
namespace {

using Spans = std::span<const Span>;

// From here on, packing a tensor costs more than a round of flags does.
constexpr size_t kLargestPackedBytes = 16 << 10;

Header header_of(Collective collective, Spans tensors, DType dtype, ReduceOp op, int root) {
  Header header{collective, dtype, op, root};
  for (const Span& tensor : tensors) {
    header.count += tensor.size / size_of(dtype);
    header.sizes = mix(header.sizes, tensor.size);
  }
  return header;
}

// Neighbouring tensors, and where each lies when they are packed.
struct Bucket {
  Spans tensors;
  size_t first, end, bytes;

  template <class Action>
  void each(Action action) const {
    for (size_t index = first, at = 0; index < end; at += tensors[index++].size) action(index, at);
  }
  void pack(byte* packed) const {
    each([&](size_t i, size_t at) { copy_now(packed + at, tensors[i].data, tensors[i].size); });
  }
  void unpack(const byte* packed) const {
    each([&](size_t i, size_t at) { copy_now(tensors[i].data, packed + at, tensors[i].size); });
  }
};

// Covers the tensors with `packed(bucket)`, and with `alone(index)` for those that fit in none.
template <class Alone, class Packed>
void in_buckets(Spans tensors, size_t capacity, Alone alone, Packed packed) {
  for (size_t first = 0; first < tensors.size();) {
    Bucket bucket{tensors, first, first, 0};
    for (const Span& tensor : tensors.subspan(first)) {
      if (tensor.size > kLargestPackedBytes || bucket.bytes + tensor.size > capacity) break;
      bucket.bytes += tensor.size;
      ++bucket.end;
    }
    bucket.end > first + 1 ? packed(bucket) : alone(first);
    first = std::max(bucket.end, first + 1);
  }
}

}  // namespace

void Group::all_reduce_coalesced(Spans tensors, DType dtype, ReduceOp op, WaitHooks& hooks) {
  const Reducer reduce = reducer(dtype, op);
  begin(header_of(Collective::kAllReduceCoalesced, tensors, dtype, op, kEveryRank), hooks);
  const auto alone = [&](size_t index) { reduce_whole(tensors[index], reduce, kEveryRank); };

  Channel& channel = lanes_[0].channel;
  const size_t capacity = channel.is_pair() ? std::min(chunk_bytes_, kBucketBytes) : kBucketBytes;
  in_buckets(tensors, capacity, alone, [&](const Bucket& bucket) {
    const bool tiny = bucket.bytes < 4 * kLineBytes * (bucket.end - bucket.first);
    if (!channel.is_pair() || tiny) {
      bucket.pack(bucket_.get());
      reduce_whole({bucket_.get(), bucket.bytes}, reduce, kEveryRank);
      return bucket.unpack(bucket_.get());
    }
    // A pair moves no more bytes in one shot than in two, so it packs straight into its buffers.
    channel.next_step();
    bucket.pack(channel.buffer(rank_));
    channel.sync();
    bucket.each([&](size_t index, size_t at) {
      const Span tensor = tensors[index];
      byte* const theirs = channel.buffer(1 - rank_) + at;
      const byte* inputs[] = {tensor.data, tensor.data};
      inputs[1 - rank_] = theirs;
      reduce(tensor.data, theirs, inputs, 2, tensor.size, {});
    });
  });
}

void Group::broadcast_coalesced(Spans tensors, DType dtype, int root, WaitHooks& hooks) {
  check_root(root);
  begin(header_of(Collective::kBroadcastCoalesced, tensors, dtype, {}, root), hooks);
  in_buckets(
      tensors, kBucketBytes, [&](size_t index) { broadcast_whole(tensors[index], root); },
      [&](const Bucket& bucket) {
        if (rank_ == root) bucket.pack(bucket_.get());
        broadcast_whole({bucket_.get(), bucket.bytes}, root);
        if (rank_ != root) bucket.unpack(bucket_.get());
      });
}

void Group::all_gather_coalesced(Spans outputs, Spans inputs, DType dtype, WaitHooks& hooks) {
  begin(header_of(Collective::kAllGatherCoalesced, inputs, dtype, {}, kEveryRank), hooks);
  in_buckets(
      inputs, kBucketBytes / size_,
      [&](size_t index) { all_gather_parts({outputs[index], size_}, inputs[index]); },
      [&](const Bucket& bucket) {
        const Parts rows({bucket_.get(), size_ * bucket.bytes}, size_);
        bucket.pack(rows[rank_].data);
        all_gather_parts(rows, rows[rank_]);
        bucket.each([&](size_t index, size_t at) {
          const Parts parts(outputs[index], size_);
          for (int rank = 0; rank < size_; ++rank) {
            copy_now(parts[rank].data, rows[rank].data + at, parts[rank].size);
          }
        });
      });
}

void Group::reduce_scatter_coalesced(Spans outputs, Spans inputs, DType dtype, ReduceOp op,
                                     WaitHooks& hooks) {
  const Reducer reduce = reducer(dtype, op);
  begin(header_of(Collective::kReduceScatterCoalesced, outputs, dtype, op, kEveryRank), hooks);
  in_buckets(
      outputs, kBucketBytes / size_,
      [&](size_t index) { reduce_parts(outputs[index], {inputs[index], size_}, reduce); },
      [&](const Bucket& bucket) {
        const Parts rows({bucket_.get(), size_ * bucket.bytes}, size_);
        bucket.each([&](size_t index, size_t at) {
          const Parts parts(inputs[index], size_);
          for (int rank = 0; rank < size_; ++rank) {
            copy_now(rows[rank].data + at, parts[rank].data, parts[rank].size);
          }
        });
        reduce_parts(rows[rank_], rows, reduce);
        bucket.unpack(rows[rank_].data);
      });
}

}  // namespace shm
