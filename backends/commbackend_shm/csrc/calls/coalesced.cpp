#include "calls/coalesced.h"

#include "kernels/copier.h"

namespace commbackend {

void Bucket::pack(byte* packed) const {
  each([&](size_t i, size_t at) { copy_now(packed + at, tensors[i].data, tensors[i].size); });
}

void Bucket::unpack(const byte* packed) const {
  each([&](size_t i, size_t at) { copy_now(tensors[i].data, packed + at, tensors[i].size); });
}

void Coalescer::run(const Call& call) {
  using enum Collective;
  const auto cover = [&](Collective single, const SpanList& tensors, size_t capacity, auto packed) {
    const auto alone = [&](size_t index) {
      const SpanList& outputs = call.outputs.size() ? call.outputs : call.inputs;
      run_single_(
          {single, call.dtype, call.op, false, call.root, outputs[index], call.inputs[index]});
    };
    in_buckets(tensors, capacity, alone,
               [&](const Bucket& bucket) { (this->*packed)(call, bucket); });
  };
  switch (call.collective) {
    case kAllReduceCoalesced:
      return cover(kAllReduce, call.inputs, kBucketBytes, &Coalescer::all_reduce);
    case kBroadcastCoalesced:
      return cover(kBroadcast, call.inputs, kBucketBytes, &Coalescer::broadcast);
    case kAllGatherCoalesced:
      return cover(kAllGather, call.inputs, kBucketBytes / size_, &Coalescer::all_gather);
    case kReduceScatterCoalesced:
      return cover(kReduceScatter, call.outputs, kBucketBytes / size_, &Coalescer::reduce_scatter);
    default:
      return run_single_(call);
  }
}

void Coalescer::all_reduce(const Call& call, const Bucket& bucket) {
  bucket.pack(packed_.get());
  run_single_(Call::all_reduce({packed_.get(), bucket.bytes}, call.dtype, call.op));
  bucket.unpack(packed_.get());
}

void Coalescer::broadcast(const Call& call, const Bucket& bucket) {
  if (rank_ == call.root) bucket.pack(packed_.get());
  run_single_(Call::broadcast({packed_.get(), bucket.bytes}, call.dtype, call.root));
  if (rank_ != call.root) bucket.unpack(packed_.get());
}

void Coalescer::all_gather(const Call& call, const Bucket& bucket) {
  const Parts rows({packed_.get(), size_ * bucket.bytes}, size_);
  bucket.pack(rows[rank_].data);
  run_single_(Call::all_gather(rows.whole(), rows[rank_], call.dtype));
  bucket.each([&](size_t index, size_t at) {
    const Parts parts(call.outputs[index], size_);
    for (int rank = 0; rank < size_; ++rank) {
      copy_now(parts[rank].data, rows[rank].data + at, parts[rank].size);
    }
  });
}

void Coalescer::reduce_scatter(const Call& call, const Bucket& bucket) {
  const Parts rows({packed_.get(), size_ * bucket.bytes}, size_);
  bucket.each([&](size_t index, size_t at) {
    const Parts parts(call.inputs[index], size_);
    for (int rank = 0; rank < size_; ++rank) {
      copy_now(rows[rank].data + at, parts[rank].data, parts[rank].size);
    }
  });
  run_single_(Call::reduce_scatter(rows[rank_], rows.whole(), call.dtype, call.op));
  bucket.unpack(rows[rank_].data);
}

}  // namespace commbackend
