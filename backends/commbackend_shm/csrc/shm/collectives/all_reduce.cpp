// All-reduce and reduce. Elements are always combined in rank order, so the bits of a result do not
// depend on the tier, the chunks or the lanes.
//
// One-shot, for small tensors: each rank publishes its whole tensor, and reduces all of them. A
// tiny one rides in the flag's own cache line.
//
// Two-shot, a chunk at a time so that staging stays in cache: each rank owns a slice of the chunk.
// It publishes the slices that others own, reduces its own, and publishes the result. A pair
// needs two rounds of flags for that. More ranks publish a result with the next chunk's slices, and
// so need one.
//
// One-way, for a pair's reduce: the root would read as many bytes from its peer in two shots, so
// the peer just streams its tensor, and stages one chunk while the root reduces the last. At 1 MiB
// that takes a quarter less time (Zen 4).
//
// Direct, where every tensor is symmetric or lent: each rank reduces its slice straight from its
// peers' tensors.
#include <utility>

#include "shm/transport.h"

namespace commbackend::shm {
namespace {

struct Chunk {
  Chunk() = default;
  Chunk(Span data, int ranks)
      : data(data), width(round_up((data.size + ranks - 1) / ranks, kLineBytes)) {}

  Span slice(int owner) const { return data.clip(owner * width, width); }

  Span data;
  size_t width = 0;
};

}  // namespace

// A pair moves no more bytes in one shot than in two, so it packs straight into its buffers.
void ShmTransport::all_reduce_pair_coalesced(const Call& call) {
  const Reducer reduce = reducer(call.dtype, call.op);
  const auto alone = [&](size_t index) { all_reduce(call.inputs[index], reduce, kEveryRank); };
  Channel& channel = lanes_[0].channel;
  in_buckets(call.inputs, std::min(chunk_bytes_, kBucketBytes), alone, [&](const Bucket& bucket) {
    const bool tiny = bucket.bytes < 4 * kLineBytes * (bucket.end - bucket.first);
    if (tiny) return coalescer_.all_reduce(call, bucket);
    channel.next_step();
    bucket.pack(channel.buffer(rank_));
    channel.sync();
    bucket.each([&](size_t index, size_t at) {
      const Span tensor = bucket.tensors[index];
      byte* const theirs = channel.buffer(1 - rank_) + at;
      const byte* inputs[] = {tensor.data, tensor.data};
      inputs[1 - rank_] = theirs;
      reduce(tensor.data, theirs, inputs, 2, tensor.size, {});
    });
  });
}

// With a `root` other than `kEveryRank`, it is a reduce.
void ShmTransport::all_reduce(Span data, Reducer reduce, int root) {
  const bool keeps_result = root == kEveryRank || root == rank_;

  if (data.size <= config_.tuning.one_shot_bytes) {
    Channel& channel = lanes_[0].channel;
    std::vector<const byte*>& inputs = lanes_[0].inputs;
    const auto fill = [&] {
      if (root != rank_) copy_now(channel.outbox(rank_, data.size), data.data, data.size);
    };
    if (!lanes_[0].step(0, /*reduces=*/true, fill, data.size) || !keeps_result) return;
    for (int rank = 0; rank < size_; ++rank) inputs[rank] = channel.outbox(rank, data.size);
    inputs[rank_] = data.data;
    return reduce(data.data, channel.claimable(data.size), inputs.data(), size_, data.size, {});
  }

  // The result goes where the input has just been read, so there is no read to save by streaming.
  const CachePolicy policy{.cold = cache_policy(data.size).cold, .past_cache = false};

  // `tensor_of(rank)` is where that rank's tensor lies.
  const auto direct = [&](Lane& lane, size_t begin, size_t end, auto tensor_of) {
    const size_t width = round_up((end - begin + size_ - 1) / size_, kLineBytes);
    const size_t stop = std::min(end, begin + (rank_ + 1) * width);
    // In chunks, so that a result is still in cache while it is copied to the other ranks.
    for (size_t at = begin + rank_ * width; at < stop; at += chunk_bytes_) {
      const size_t bytes = std::min(chunk_bytes_, stop - at);
      for (int rank = 0; rank < size_; ++rank) lane.inputs[rank] = tensor_of(rank) + at;
      byte* const out = tensor_of(root == kEveryRank ? rank_ : root) + at;
      const bool shares = root == kEveryRank && size_ > 1;
      reduce(out, shares ? tensor_of(peer_at(1)) + at : nullptr, lane.inputs.data(), size_, bytes,
             {policy.cold});
      for (int hop = 2; shares && hop < size_; ++hop)
        copy_now(tensor_of(peer_at(hop)) + at, out, bytes);
    }
  };

  const auto from_loans = [&](Lane& lane, size_t begin, size_t end) {
    direct(lane, begin, end, [&](int rank) { return loans_.borrow(rank, 0, data.size); });
  };

  const auto one_way = [&](Lane& lane, size_t begin, size_t end) {
    Channel& channel = lane.channel;
    const int peer = 1 - rank_;
    for (size_t at = begin; at < end; at += chunk_bytes_) {
      const Span own = data.clip(at, std::min(chunk_bytes_, end - at));
      channel.next_step();
      if (!keeps_result && !call_.lends) lane.stage(channel.buffer(rank_), own, policy);
      lane.sync(own.size, /*reduces=*/true);
      if (loans_.all()) return from_loans(lane, begin, end);
      if (!keeps_result) continue;

      const bool lent = loans_.from(peer);
      lane.inputs[rank_] = own.data;
      lane.inputs[peer] = lent ? loans_.borrow(peer, at, own.size) : channel.buffer(peer);
      reduce(own.data, lent ? nullptr : channel.claimable(own.size), lane.inputs.data(), size_,
             own.size, {policy.cold, !lane.route.keeps_up_unaided(own.size)});
    }
  };

  const auto two_shot = [&](Lane& lane, size_t begin, size_t end) {
    Channel& channel = lane.channel;
    const auto staged = [&](const Chunk& chunk, int rank, int owner) {
      return channel.buffer(rank) + place(owner, rank) * chunk.width;
    };
    // In a pair, a result goes back in the lines that its input came in. Else it follows the
    // slices.
    const size_t result_at = channel.is_pair() ? 0 : (size_ - 1) * slice_bytes_;
    const auto take_results = [&](const Chunk& chunk) {
      for (int hop = 1; keeps_result && hop < size_; ++hop) {
        const int owner = peer_at(hop);
        lane.unstage(chunk.slice(owner),
                     channel.buffer(channel.is_pair() ? rank_ : owner) + result_at, policy);
      }
    };

    Chunk previous;
    for (size_t at = begin; at < end; at += size_ * slice_bytes_) {
      const Chunk chunk(data.clip(at, std::min(size_ * slice_bytes_, end - at)), size_);
      channel.next_step();
      for (int hop = 1; hop < size_ && !call_.lends; ++hop) {
        lane.stage(staged(chunk, rank_, peer_at(hop)), chunk.slice(peer_at(hop)), policy);
      }
      lane.sync(chunk.width, /*reduces=*/true);
      if (loans_.all()) return from_loans(lane, begin, end);

      const Span own = chunk.slice(rank_);
      for (int hop = 1; hop < size_; ++hop) {
        const int peer = peer_at(hop);
        lane.inputs[peer] = loans_.from(peer)
                                ? loans_.borrow(peer, at + rank_ * chunk.width, own.size)
                                : staged(chunk, peer, rank_);
      }
      lane.inputs[rank_] = own.data;
      byte* const for_peers = channel.is_pair() ? channel.buffer(1 - rank_)
                              : root == rank_   ? nullptr
                                                : channel.next_buffer() + result_at;
      reduce(keeps_result ? own.data : for_peers, keeps_result ? for_peers : nullptr,
             lane.inputs.data(), size_, own.size,
             {policy.cold, !lane.route.keeps_up_unaided(chunk.width)});

      if (channel.is_pair()) channel.sync();
      take_results(channel.is_pair() ? chunk : std::exchange(previous, chunk));
    }
    if (channel.is_pair()) return;
    lane.barrier();
    take_results(previous);
  };

  run(
      data.size, data, [&](int) { return data; },
      [&](Lane& lane, size_t begin, size_t end) {
        size_ == 2 && root != kEveryRank ? one_way(lane, begin, end) : two_shot(lane, begin, end);
      },
      [&](Lane& lane, size_t begin, size_t end) {
        direct(lane, begin, end, [&](int rank) { return peer_memory_[rank]; });
      });
}

}  // namespace commbackend::shm
