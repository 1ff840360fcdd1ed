// Many tensors as one call. Small neighbours are packed into a bucket that stays in cache.
#include "group.h"

namespace shm {

// From here on, packing a tensor costs more than a round of flags does.
constexpr size_t kLargestPackedBytes = 16 << 10;

void Group::all_reduce_coalesced(std::span<const Span> tensors, DType dtype, ReduceOp op,
                                 Host& host) {
  const Reducer reduce = reducer(dtype, op);
  Header header{Collective::kAllReduceCoalesced, dtype, op};
  for (const Span& tensor : tensors) {
    header.count += tensor.size / size_of(dtype);
    header.sizes = mix(header.sizes, tensor.size);
  }
  const Scope scope(*this, header, host);

  while (!tensors.empty()) {
    size_t packed = 0, filled = 0;
    for (const Span& tensor : tensors) {
      if (tensor.size > kLargestPackedBytes || filled + tensor.size > kBucketBytes) break;
      copy_now(bucket_.get() + filled, tensor.data, tensor.size);
      filled += tensor.size;
      ++packed;
    }
    reduce_whole(packed ? Span{bucket_.get(), filled} : tensors[0], reduce, kEveryRank);
    const byte* result = bucket_.get();
    for (const Span& tensor : tensors.first(packed)) {
      copy_now(tensor.data, result, tensor.size);
      result += tensor.size;
    }
    tensors = tensors.subspan(std::max<size_t>(packed, 1));
  }
}

}  // namespace shm
