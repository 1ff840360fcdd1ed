// All-to-all and scatter: in each step a rank publishes a slice for each peer, and takes the slice
// that each peer published for it.
//
// In an all-to-all no rank knows the others' sizes. Each header gives the rank's longest part,
// which tells how its first slices lie and how many steps there are. The headers also show whether
// every pair agrees (see `header_of`), so no rank reads the whole table of sizes unless they do
// not.
#include <cstring>

#include "calls/mismatch.h"
#include "shm/transport.h"

namespace commbackend::shm {

// `output(rank)` is where that rank's part goes. `settle()` runs in the step that announced the
// headers, and gives the longest part of any rank.
template <class Output, class Settle>
void ShmTransport::exchange(Parts inputs, CachePolicy policy, Output output, Settle settle) {
  const auto slice = [&](Lane& lane, int from, int to, size_t width) {
    if (loans_.all()) return static_cast<byte*>(nullptr);
    return lane.channel.outbox(from, (size_ - 1) * width) + place(to, from) * width;
  };
  const auto give = [&](Lane& lane, size_t at, size_t width) {
    return lane.step(width, /*reduces=*/false, [&] {
      for (int hop = 1; hop < size_ && !call_.lends; ++hop) {
        const Span part = inputs[peer_at(hop)].clip(at, width);
        lane.stage(slice(lane, rank_, peer_at(hop), width), part, policy);
      }
    });
  };
  const auto take = [&](Lane& lane, int peer, size_t at, size_t width) {
    lane.receive(output(peer).clip(at, width), peer, at, slice(lane, peer, rank_, width), policy);
  };
  const auto keep_own = [&](Lane& lane, size_t at, size_t width) {
    lane.copy(output(rank_).clip(at, width), inputs[rank_].clip(at, width).data, policy);
  };

  call_.lends =
      inputs.longest() > lend_bytes_ && loans_.offer([&](int peer) { return inputs[peer]; });
  Lane& first = lanes_[0];
  size_t done = 0, longest;
  if (symmetric_count_) {
    const bool direct = locate(inputs.whole());
    longest = settle();
    if (direct && longest == inputs.longest()) {
      hooks_->will_block();
      split(0, longest, [&](Lane& lane, size_t begin, size_t end) {
        for (int hop = 0; hop < size_; ++hop) {
          const int peer = peer_at(hop);
          lane.copy(output(peer).clip(begin, end - begin),
                    peer_memory_[peer] + rank_ * longest + begin, policy);
        }
      });
      return release_tensors(/*symmetric=*/true);
    }
  } else {
    const size_t element_bytes = size_of(call_.header.dtype);
    const auto first_width = [&](const Header& header) {
      return std::min<uint64_t>(slice_bytes_ / element_bytes, header.count) * element_bytes;
    };
    if (!give(first, 0, first_width(call_.header))) return;
    longest = settle();
    if (longest <= kInlineBytes) first.channel.keep_buffers();
    keep_own(first, 0, slice_bytes_);
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = peer_at(hop);
      take(first, peer, 0, first_width(first.channel.header(peer)));
    }
    done = slice_bytes_;
  }
  if (done < longest) {
    hooks_->will_block();
    split(done, longest, [&](Lane& lane, size_t begin, size_t end) {
      for (size_t at = begin, width; at < end; at += width) {
        width = step_bytes(slice_bytes_, end - at);
        give(lane, at, width);
        keep_own(lane, at, width);
        for (int hop = 1; hop < size_; ++hop) take(lane, peer_at(hop), at, width);
      }
    });
  }
  first.copier.flush();
  release_tensors(/*symmetric=*/false);
}

void ShmTransport::scatter(Span output, Parts inputs, int root) {
  exchange(
      inputs, cache_policy(output.size), [&](int rank) { return rank == root ? output : Span{}; },
      [&] { return output.size; });
}

void ShmTransport::all_to_all(Parts outputs, Parts inputs) {
  const Header& header = call_.header;
  size_t touched = 0;
  for (int rank = 0; rank < size_; ++rank) touched += inputs[rank].size + outputs[rank].size;
  exchange(
      inputs, cache_policy(touched), [&](int rank) { return outputs[rank]; },
      [&] {
        uint64_t balance = header.sizes, longest = header.count;
        for (int hop = 1; hop < size_; ++hop) {
          const Header theirs = lanes_[0].channel.header(peer_at(hop));
          balance += theirs.sizes;
          longest = std::max(longest, theirs.count);
        }
        if (balance) throw_unequal_pair(outputs, inputs);
        return longest * size_of(header.dtype);
      });
}

// Every rank is here. They publish what they send and expect, and each looks for the first pair.
void ShmTransport::throw_unequal_pair(const Parts& outputs, const Parts& inputs) {
  Channel& channel = lanes_[0].channel;
  const auto entry = [&](int rank, int peer) {
    return channel.buffer(rank) + peer * sizeof(PairCounts);
  };
  const auto counts = [&](int rank, int peer) {
    PairCounts counts;
    std::memcpy(&counts, entry(rank, peer), sizeof(counts));
    return counts;
  };
  const size_t element_bytes = size_of(call_.header.dtype);
  channel.next_step();
  for (int peer = 0; peer < size_; ++peer) {
    const PairCounts own{inputs[peer].size / element_bytes, outputs[peer].size / element_bytes};
    std::memcpy(entry(rank_, peer), &own, sizeof(own));
  }
  lanes_[0].sync(0);
  throw health_.fail(mismatch(counts, call_.number, config_));
}

}  // namespace commbackend::shm
