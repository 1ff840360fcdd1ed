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
#include "group.h"

namespace shm {

void Group::all_reduce(Span data, DType dtype, ReduceOp op, Host& host) {
  const Reducer reduce = reducer(dtype, op);
  const Header header{Collective::kAllReduce, dtype, op, kEveryRank, data.size / size_of(dtype)};
  const Scope scope(*this, header, host);
  reduce_whole(data, reduce, kEveryRank);
}

void Group::reduce(Span data, DType dtype, ReduceOp op, int root, Host& host) {
  check_root(root);
  const Reducer reduce = reducer(dtype, op);
  const Scope scope(*this, {Collective::kReduce, dtype, op, root, data.size / size_of(dtype)},
                    host);
  reduce_whole(data, reduce, root);
}

void Group::reduce_whole(Span data, Reducer reduce, int root) {
  const bool keeps_result = root == kEveryRank || root == rank_;

  if (data.size <= config_.tuning.one_shot_bytes) {
    Channel& channel = lanes_[0].channel;
    std::vector<const byte*>& inputs = lanes_[0].inputs;
    channel.next_turn();
    if (root != rank_) copy_now(channel.outbox(rank_, data.size), data.data, data.size);
    channel.publish();
    for (int rank = 0; rank < size_; ++rank) inputs[rank] = channel.outbox(rank, data.size);
    inputs[rank_] = data.data;
    channel.await_peers();
    if (!keeps_result) return;
    return reduce(data.data, channel.claimable(data.size), inputs.data(), size_, data.size, {});
  }

  // The result goes where the input has just been read, so there is no read to save by streaming.
  const Reach reach{.cold = reach_of(data.size).cold, .past_cache = false};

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

      channel.next_turn();
      for (int step = 1; step < size_; ++step) {
        const int owner = peer_at(step);
        lane.stage(staged(rank_, owner), slice(owner), reach);
      }
      lane.meet(width, /*reduces=*/true);

      const Span own = slice(rank_);
      for (int rank = 0; rank < size_; ++rank) inputs[rank] = staged(rank, rank_);
      inputs[rank_] = own.data;
      byte* const for_peers = root == rank_ ? channel.claimable(own.size) : result(rank_);
      reduce(keeps_result ? own.data : for_peers, keeps_result ? for_peers : nullptr, inputs.data(),
             size_, own.size, {reach.cold, !lane.route.keeps_up_unaided(width)});
      channel.meet();

      for (int step = 1; keeps_result && step < size_; ++step) {
        const int owner = peer_at(step);
        lane.unstage(slice(owner), result(owner), reach, /*one_way=*/false);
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
             bytes, {reach.cold});
      for (int step = 2; shares && step < size_; ++step) {
        copy_now(peer_memory_[peer_at(step)] + at, out, bytes);
      }
    }
  };

  run(data.size, data, two_shot, direct);
}

}  // namespace shm
