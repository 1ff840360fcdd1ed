// Reduce-scatter. In each step a rank publishes a slice of each peer's part, and reduces the slices
// that the peers published for it with its own, in rank order.
#include "shm/transport.h"

namespace commbackend::shm {

void ShmTransport::reduce_scatter(Span output, Parts inputs, Reducer reduce) {
  const size_t longest = inputs.longest();
  const CachePolicy policy = cache_policy(longest * (size_ + 1));

  const auto staged = [&](Lane& lane, size_t at, size_t end) {
    Channel& channel = lane.channel;
    do {
      const size_t width = step_bytes(slice_bytes_, end - at);
      const auto slice = [&](int from, int to) {
        return channel.outbox(from, (size_ - 1) * width) + place(to, from) * width;
      };
      const auto fill = [&] {
        for (int hop = 1; hop < size_ && !call_.lends; ++hop) {
          lane.stage(slice(rank_, peer_at(hop)), inputs[peer_at(hop)].clip(at, width), policy);
        }
      };
      if (!lane.step(width, /*reduces=*/true, fill, (size_ - 1) * width)) return;
      const Span own = output.clip(at, width);
      for (int hop = 1; hop < size_; ++hop) {
        const int peer = peer_at(hop);
        lane.inputs[peer] =
            loans_.from(peer) ? loans_.borrow(peer, at, own.size) : slice(peer, rank_);
      }
      lane.inputs[rank_] = inputs[rank_].clip(at, width).data;
      reduce(own.data, loans_.any() ? nullptr : channel.claimable(own.size), lane.inputs.data(),
             size_, own.size, {policy.cold, !lane.route.keeps_up_unaided(width)});
      at += width;
    } while (at < end);
  };

  const auto direct = [&](Lane& lane, size_t begin, size_t end) {
    for (int rank = 0; rank < size_; ++rank) {
      lane.inputs[rank] = peer_memory_[rank] + rank_ * longest + begin;
    }
    reduce(output.data + begin, nullptr, lane.inputs.data(), size_, end - begin, {policy.cold});
  };

  run(longest, inputs.whole(), [&](int peer) { return inputs[peer]; }, staged, direct);
}

}  // namespace commbackend::shm
