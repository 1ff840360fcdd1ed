// All-gather, gather and broadcast: a rank offers the same bytes to all, a chunk each step, and
// takes what it wants of the others' offers. While the peers read one chunk, it writes the next.
#include "shm/transport.h"

namespace commbackend::shm {

// `output(rank)` is where that rank's offer goes; it is empty if this rank does not want it.
template <class Output>
void ShmTransport::spread(Span offer, size_t longest, Span shared, CachePolicy policy,
                          Output output) {
  // No peer reads the offer of a gather's root.
  const bool sends =
      offer.size && !(call_.header.collective == Collective::kGather && call_.header.root == rank_);
  const auto staged = [&](Lane& lane, size_t at, size_t end) {
    Channel& channel = lane.channel;
    do {
      const size_t width = step_bytes(chunk_bytes_, end - at);
      const Span part = offer.clip(at, width);
      const auto keep_own = [&] { lane.copy(output(rank_).clip(at, width), part.data, policy); };
      // In the first step nothing is written before the ranks' calls are known to agree.
      const bool early = !channel.announcing();
      const auto fill = [&] {
        if (sends && !call_.lends) lane.stage(channel.outbox(rank_, width), part, policy);
        if (early) keep_own();
      };
      if (!lane.step(width, /*reduces=*/false, fill, width)) return;
      if (!early) keep_own();
      for (int hop = 1; hop < size_; ++hop) {
        const int peer = peer_at(hop);
        lane.receive(output(peer).clip(at, width), peer, at, channel.outbox(peer, width), policy);
      }
      at += width;
    } while (at < end);
  };

  const auto direct = [&](Lane& lane, size_t begin, size_t end) {
    for (int hop = 0; hop < size_; ++hop) {
      const int peer = peer_at(hop);
      lane.copy(output(peer).clip(begin, end - begin), peer_memory_[peer] + begin, policy);
    }
  };

  run(longest, shared, [&](int) { return offer; }, staged, direct);
}

void ShmTransport::all_gather(Parts outputs, Span input) {
  const size_t longest = outputs.longest();
  spread(input, longest, outputs.digest() ? Span{} : input, cache_policy(longest * (size_ + 1)),
         [&](int rank) { return outputs[rank]; });
}

void ShmTransport::gather(Parts outputs, Span input) {
  spread(input, input.size, input, cache_policy(input.size * (size_ + 1)),
         [&](int rank) { return outputs[rank]; });
}

void ShmTransport::broadcast(Span data, int root) {
  CachePolicy policy = cache_policy(data.size);
  // A single receiver has memory bandwidth to spare, so streaming pays only later.
  if (size_ == 2) policy.past_cache = cache_policy(data.size / 4).past_cache;
  spread(rank_ == root ? data : Span{}, data.size, data, policy,
         [&](int rank) { return rank == root ? data : Span{}; });
}

}  // namespace commbackend::shm
