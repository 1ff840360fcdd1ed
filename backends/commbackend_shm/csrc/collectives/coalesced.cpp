// Many tensors as one call. Small neighbours are packed together, in buckets that stay in cache.
#include <utility>

#include "collectives/group.h"

namespace shm {

// From here on, packing a tensor costs more than a round of flags does.
constexpr size_t kLargestPackedBytes = 16 << 10;

void Group::all_reduce_coalesced(std::span<const Span> tensors, DType dtype, ReduceOp op,
                                 WaitHooks& hooks) {
  const Reducer reduce = reducer(dtype, op);
  Header header{Collective::kAllReduceCoalesced, dtype, op};
  for (const Span& tensor : tensors) {
    header.count += tensor.size / size_of(dtype);
    header.sizes = mix(header.sizes, tensor.size);
  }
  const Scope scope(*this, header, hooks);

  // A pair moves no more bytes in one shot than in two, so it packs straight into its buffers.
  Channel& channel = lanes_[0].channel;
  const bool one_shot = channel.is_pair();
  const size_t capacity = one_shot ? chunk_bytes_ : kBucketBytes;
  while (!tensors.empty()) {
    size_t count = 0, bytes = 0;
    for (const Span& tensor : tensors) {
      if (tensor.size > kLargestPackedBytes || bytes + tensor.size > capacity) break;
      bytes += tensor.size;
      ++count;
    }
    const auto each_packed = [&](auto action) {
      size_t at = 0;
      for (const Span& tensor : tensors.first(count))
        action(tensor, std::exchange(at, at + tensor.size));
    };

    if (count == 0) {
      reduce_whole(tensors[0], reduce, kEveryRank);
    } else if (one_shot) {
      channel.next_step();
      each_packed([&](Span tensor, size_t at) {
        copy_now(channel.buffer(rank_) + at, tensor.data, tensor.size);
      });
      channel.sync();
      each_packed([&](Span tensor, size_t at) {
        byte* const theirs = channel.buffer(1 - rank_) + at;
        const byte* inputs[] = {tensor.data, tensor.data};
        inputs[1 - rank_] = theirs;
        reduce(tensor.data, theirs, inputs, 2, tensor.size, {});
      });
    } else {
      each_packed(
          [&](Span tensor, size_t at) { copy_now(bucket_.get() + at, tensor.data, tensor.size); });
      reduce_whole({bucket_.get(), bytes}, reduce, kEveryRank);
      each_packed(
          [&](Span tensor, size_t at) { copy_now(tensor.data, bucket_.get() + at, tensor.size); });
    }
    tensors = tensors.subspan(std::max<size_t>(count, 1));
  }
}

}  // namespace shm
