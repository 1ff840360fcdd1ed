#include "calls/header.h"

namespace commbackend {
namespace {

uint64_t pair_digest(int from, int to, size_t bytes) {
  return mix(mix(0, static_cast<uint64_t>(from) << 32 | to), bytes);
}

}  // namespace

Header header_of(const Call& call, int rank, int size) {
  using enum Collective;
  const auto& [collective, dtype, op, is_list_form, root, outputs, inputs] = call;
  size_t bytes = 0;
  uint64_t sizes = 0;
  switch (collective) {
    case kBarrier:
      break;
    case kAllReduce:
    case kReduce:
    case kBroadcast:
    case kGather:
      bytes = inputs[0].size;
      break;
    case kScatter:
      bytes = outputs[0].size;
      break;
    case kAllGather:
    case kReduceScatter: {
      const Parts parts = (collective == kAllGather ? outputs : inputs).parts(size);
      bytes = parts.longest();
      sizes = parts.digest();
      break;
    }
    case kAllToAll: {
      const Parts sent = inputs.parts(size), expected = outputs.parts(size);
      bytes = sent.longest();
      for (int peer = 0; peer < size; ++peer) {
        if (peer == rank) continue;
        sizes += pair_digest(rank, peer, sent[peer].size);
        sizes -= pair_digest(peer, rank, expected[peer].size);
      }
      break;
    }
    case kAllReduceCoalesced:
    case kBroadcastCoalesced:
    case kAllGatherCoalesced:
    case kReduceScatterCoalesced:
      for (const Span& tensor : collective == kReduceScatterCoalesced ? outputs : inputs) {
        bytes += tensor.size;
        sizes = mix(sizes, tensor.size);
      }
  }
  return {collective, dtype, op, root, bytes / size_of(dtype), sizes};
}

}  // namespace commbackend
