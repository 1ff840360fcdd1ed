#include "ucx/plan.h"

namespace commbackend::ucx {
namespace {

Span slice(Span data, int index, int count) {
  const size_t width = round_up((data.size + count - 1) / count, kLineBytes);
  return data.clip(index * width, width);
}

size_t total_bytes(const Parts& parts, int count) {
  size_t bytes = 0;
  for (int rank = 0; rank < count; ++rank) bytes += parts[rank].size;
  return bytes;
}

// Ranks whose calls agree give the same answer, except in an all-to-all, where each rank's payload
// says what it has chosen.
bool rides_in_opening(const Call& call, const Config& config) {
  using enum Collective;
  const int size = config.size();
  if (call.collective == kBarrier) return true;  // see `UcxTransport::barrier_payload`
  if (size <= 2) return false;
  const Tuning& tuning = config.tuning;
  // The last round carries up to half of the blocks, which should be no more than one segment.
  const size_t from_each = std::min(tuning.small_bytes, 2 * kEagerBytes / size);
  const size_t from_root = 4 * tuning.small_bytes;
  const Parts inputs = call.inputs.parts(size);
  switch (call.collective) {
    case kAllReduce:
    case kReduce:
    case kGather:
      return call.inputs[0].size <= from_each;
    case kAllGather:
      return call.outputs.parts(size).longest() <= from_each;
    case kReduceScatter:
      return total_bytes(inputs, size) <= from_each;
    case kAllToAll:
      return !inputs.digest() && inputs.longest() * size <= from_each;
    case kBroadcast:
      return call.inputs[0].size <= from_root;
    case kScatter:
      return call.outputs[0].size * size <= from_root;
    default:
      return false;
  }
}

}  // namespace

void Plan::make(const Call& call, const Config& config, const Kernels& kernels) {
  using enum Collective;
  const int rank = config.rank, size = config.size(), root = call.root;
  if (root < kEveryRank || root >= size)
    throw std::invalid_argument("the root is not in the group");
  const bool rides = rides_in_opening(call, config);
  is_sliced = size > 2 && !rides &&
              (call.collective == kAllReduce || call.collective == kReduce ||
               call.collective == kBroadcast);
  const Parts inputs = call.inputs.parts(size), outputs = call.outputs.parts(size);
  const auto is_target = [&](int peer) { return root == kEveryRank || root == peer; };
  const auto each_peer = [&](auto action) {
    for (int hops = 1; hops < size; ++hops) {
      const int peer = (rank + hops) % size;
      action(peer, flows[peer]);
    }
  };
  const auto combine = [&](Span own, Span into) {
    reduce = kernels.reducer(call.dtype, call.op);
    if (!reduce) throw std::invalid_argument("the reduce op has no meaning for the dtype");
    addend = own;
    sum = into;
  };

  flows.assign(size, {});
  relay_to.clear();
  addend = sum = local_in = local_out = {};
  payload_offset = 0;
  payloads_have_equal_parts = call.collective == kAllToAll || call.collective == kScatter;

  switch (call.collective) {
    case kAllReduce:
    case kReduce: {
      const Span data = call.inputs[0], own = is_sliced ? slice(data, rank, size) : data;
      combine(is_sliced || is_target(rank) ? own : Span{}, is_target(rank) ? own : Span{});
      each_peer([&](int peer, Flow& flow) {
        flow.out = is_sliced ? slice(data, peer, size) : is_target(peer) ? data : Span{};
        if (is_sliced && is_target(rank)) flow.result = flow.out;
        if (is_sliced && is_target(peer)) relay_to.push_back(peer);
      });
      break;
    }
    case kReduceScatter:
      combine(inputs[rank], call.outputs[0]);
      each_peer([&](int peer, Flow& flow) { flow.out = inputs[peer]; });
      payload_offset = total_bytes(inputs, rank);
      break;
    case kBroadcast: {
      const auto slice_of = [&, data = call.inputs[0]](int owner) {
        return is_sliced ? slice(data, owner - (owner > root), size - 1) : data;
      };
      each_peer([&](int peer, Flow& flow) {
        if (rank == root) {
          flow.out = slice_of(peer);
        } else if (peer == root) {
          flow.in = slice_of(rank);
        } else if (is_sliced) {
          flow.result = slice_of(peer);
          relay_to.push_back(peer);
        }
      });
      break;
    }
    case kAllGather:
    case kGather:
      each_peer([&](int peer, Flow& flow) {
        flow = {is_target(peer) ? call.inputs[0] : Span{}, outputs[peer], {}};
      });
      if (is_target(rank)) local_in = call.inputs[0], local_out = outputs[rank];
      break;
    case kScatter:
      each_peer([&](int peer, Flow& flow) {
        flow = {inputs[peer], peer == root ? call.outputs[0] : Span{}, {}};
      });
      if (rank == root) local_in = inputs[rank], local_out = call.outputs[0];
      break;
    case kAllToAll:
      each_peer([&](int peer, Flow& flow) { flow = {inputs[peer], outputs[peer], {}}; });
      local_in = inputs[rank], local_out = outputs[rank];
      break;
    default:
      break;
  }

  if (local_in.data == local_out.data) local_in = local_out = {};
  const bool contributes = rides && (call.collective != kBroadcast || rank == root);
  payload = contributes ? std::span<const Span>(call.inputs) : std::span<const Span>();
  if (rides) each_peer([](int, Flow& flow) { flow.out = {}; });
}

}  // namespace commbackend::ucx
