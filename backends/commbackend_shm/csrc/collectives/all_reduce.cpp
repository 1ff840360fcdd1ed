// All-reduce and reduce. Elements are always combined in rank order, so the bits of a result do not
// depend on the tier, the chunks or the lanes.
//
// One-shot, for small tensors: each rank publishes its whole tensor, and reduces all of them. A
// tiny one rides in the flag's own cache line.
//
// Two-shot, a chunk at a time so that staging stays in cache: each rank owns a slice of the chunk.
// It publishes the slices that others own, reduces its own, and publishes the result.
//
// Direct, for symmetric memory: each rank reduces its slice straight from its peers' tensors.
#include "collectives/group.h"

namespace shm {

void Group::all_reduce(Span data, DType dtype, ReduceOp op, WaitHooks& hooks) {
  const Reducer reduce = reducer(dtype, op);
  const Header header{Collective::kAllReduce, dtype, op, kEveryRank, data.size / size_of(dtype)};
  begin(header, hooks);
  reduce_whole(data, reduce, kEveryRank);
}

void Group::reduce(Span data, DType dtype, ReduceOp op, int root, WaitHooks& hooks) {
  check_root(root);
  const Reducer reduce = reducer(dtype, op);
  begin({Collective::kReduce, dtype, op, root, data.size / size_of(dtype)}, hooks);
  reduce_whole(data, reduce, root);
}

void Group::reduce_whole(Span data, Reducer reduce, int root) {
  const bool keeps_result = root == kEveryRank || root == rank_;

  if (data.size <= config_.tuning.one_shot_bytes) {
    Channel& channel = lanes_[0].channel;
    std::vector<const byte*>& inputs = lanes_[0].inputs;
    const auto fill = [&] {
      if (root != rank_) copy_now(channel.outbox(rank_, data.size), data.data, data.size);
    };
    if (!lanes_[0].step(0, /*reduces=*/true, fill) || !keeps_result) return;
    for (int rank = 0; rank < size_; ++rank) inputs[rank] = channel.outbox(rank, data.size);
    inputs[rank_] = data.data;
    return reduce(data.data, channel.claimable(data.size), inputs.data(), size_, data.size, {});
  }

  // The result goes where the input has just been read, so there is no read to save by streaming.
  const CachePolicy policy{.cold = cache_policy(data.size).cold, .past_cache = false};

  const auto two_shot = [&](Lane& lane, size_t begin, size_t end) {
    Channel& channel = lane.channel;
    std::vector<const byte*>& inputs = lane.inputs;
    for (size_t at = begin; at < end; at += size_ * slice_bytes_) {
      const Span chunk = data.clip(at, std::min(size_ * slice_bytes_, end - at));
      const size_t width = round_up((chunk.size + size_ - 1) / size_, kLineBytes);
      const auto slice = [&](int owner) { return chunk.clip(owner * width, width); };
      const auto staged = [&](int rank, int owner) {
        return channel.buffer(rank) + place(owner, rank) * width;
      };
      // In a pair, the result goes back in the lines that its input came in.
      const auto result = [&](int owner) {
        return staged(channel.is_pair() ? 1 - owner : owner, owner);
      };

      channel.next_step();
      for (int hop = 1; hop < size_; ++hop) {
        const int owner = peer_at(hop);
        lane.stage(staged(rank_, owner), slice(owner), policy);
      }
      lane.sync(width, /*reduces=*/true);

      const Span own = slice(rank_);
      for (int rank = 0; rank < size_; ++rank) inputs[rank] = staged(rank, rank_);
      inputs[rank_] = own.data;
      byte* const for_peers = root == rank_ ? channel.claimable(own.size) : result(rank_);
      reduce(keeps_result ? own.data : for_peers, keeps_result ? for_peers : nullptr, inputs.data(),
             size_, own.size, {policy.cold, !lane.route.keeps_up_unaided(width)});
      channel.sync();

      for (int hop = 1; keeps_result && hop < size_; ++hop) {
        const int owner = peer_at(hop);
        lane.unstage(slice(owner), result(owner), policy, /*one_way=*/false);
      }
    }
  };

  const auto direct = [&](Lane& lane, size_t begin, size_t end) {
    const size_t width = round_up((end - begin + size_ - 1) / size_, kLineBytes);
    const size_t stop = std::min(end, begin + (rank_ + 1) * width);
    // In chunks, so that a result is still in cache while it is copied to the other ranks.
    for (size_t at = begin + rank_ * width; at < stop; at += chunk_bytes_) {
      const size_t bytes = std::min(chunk_bytes_, stop - at);
      for (int rank = 0; rank < size_; ++rank) lane.inputs[rank] = peer_memory_[rank] + at;
      byte* const out = peer_memory_[root == kEveryRank ? rank_ : root] + at;
      const bool shares = root == kEveryRank && size_ > 1;
      reduce(out, shares ? peer_memory_[peer_at(1)] + at : nullptr, lane.inputs.data(), size_,
             bytes, {policy.cold});
      for (int hop = 2; shares && hop < size_; ++hop) {
        copy_now(peer_memory_[peer_at(hop)] + at, out, bytes);
      }
    }
  };

  run(data.size, data, two_shot, direct);
}

}  // namespace shm
