// Runs a `Call`: live, switched off, or as part of a coalescing block.
#include <algorithm>
#include <utility>

#include "collectives/group.h"

namespace shm {
namespace {

using enum Collective;

// What a run of such calls becomes, unless they cannot be fused.
std::optional<Collective> fused_form(Collective collective) {
  for (const auto& [single, coalesced] : {std::pair{kAllReduce, kAllReduceCoalesced},
                                          {kBroadcast, kBroadcastCoalesced},
                                          {kAllGather, kAllGatherCoalesced},
                                          {kReduceScatter, kReduceScatterCoalesced}}) {
    if (collective == single || collective == coalesced) return coalesced;
  }
  return {};
}

bool can_fuse(const Call& first, const Call& next) {
  const auto form = fused_form(first.collective);
  return form && form == fused_form(next.collective) && first.op == next.op &&
         first.root == next.root && !first.is_list_form && !next.is_list_form;
}

// For each call, the last earlier one that it conflicts with, or -1.
std::vector<int> latest_conflicts(std::span<const Call> calls) {
  struct Access {
    Span span;
    int call;
    bool writes;
  };
  std::vector<Access> accesses;
  accesses.reserve(2 * calls.size());
  for (int index = 0; const Call& call : calls) {
    for (const Span& span : call.outputs) accesses.push_back({span, index, true});
    const bool in_place = fused_form(call.collective) == kAllReduceCoalesced;
    for (const Span& span : call.inputs) {
      if (!in_place) accesses.push_back({span, index, false});
    }
    ++index;
  }
  std::ranges::sort(accesses, {}, [](const Access& access) { return access.span.data; });

  std::vector<int> latest(calls.size(), -1);
  for (auto first = accesses.begin(); first != accesses.end(); ++first) {
    const byte* const end = first->span.data + first->span.size;
    for (auto next = first + 1; next != accesses.end() && next->span.data < end; ++next) {
      if (first->call == next->call || !next->span.size || !(first->writes || next->writes))
        continue;
      const auto [earlier, later] = std::minmax(first->call, next->call);
      latest[later] = std::max(latest[later], earlier);
    }
  }
  return latest;
}

// Copies what fits, and zeroes the rest.
void fill(Span output, Span input) {
  const size_t copied = std::min(output.size, input.size);
  if (output.data != input.data) copy_now(output.data, input.data, copied);
  std::fill(output.data + copied, output.data + output.size, byte{});
}

}  // namespace

void SpanList::spill(Span span) {
  if (size_ == kFew) {
    many_.reserve(32);
    many_.assign(few_, few_ + kFew);
  }
  many_.push_back(span);
}

bool Call::conflicts_with(Span memory, bool writes) const {
  const auto touches = [&](Span span) { return span.overlaps(memory); };
  return std::ranges::any_of(outputs, touches) || (writes && std::ranges::any_of(inputs, touches));
}

size_t Call::bytes() const {
  size_t written = 0, read = 0;
  for (const Span& span : outputs) written += span.size;
  for (const Span& span : inputs) read += span.size;
  return std::max(written, read);
}

void Group::execute(const Call& call, WaitHooks& hooks) {
  const auto& [collective, dtype, op, is_list_form, root, outputs, inputs] = call;
  switch (collective) {
    case kBarrier:
      return barrier(hooks);
    case kAllReduce:
      return all_reduce(inputs[0], dtype, op, hooks);
    case kReduce:
      return reduce(inputs[0], dtype, op, root, hooks);
    case kReduceScatter:
      return reduce_scatter(outputs[0], parts_of(inputs), dtype, op, hooks);
    case kBroadcast:
      return broadcast(inputs[0], dtype, root, hooks);
    case kAllGather:
      return all_gather(parts_of(outputs), inputs[0], dtype, hooks);
    case kGather:
      return gather(parts_of(outputs), inputs[0], dtype, root, hooks);
    case kScatter:
      return scatter(outputs[0], parts_of(inputs), dtype, root, hooks);
    case kAllToAll:
      return all_to_all(parts_of(outputs), parts_of(inputs), dtype, hooks);
    case kAllReduceCoalesced:
      return all_reduce_coalesced(inputs, dtype, op, hooks);
    case kBroadcastCoalesced:
      return broadcast_coalesced(inputs, dtype, root, hooks);
    case kAllGatherCoalesced:
      return all_gather_coalesced(outputs, inputs, dtype, hooks);
    case kReduceScatterCoalesced:
      return reduce_scatter_coalesced(outputs, inputs, dtype, op, hooks);
  }
}

bool Group::post(const Call& call) {
  Lane& lane = lanes_[0];
  if (lane.phase == Lane::kResuming) return true;
  const bool exchanges = call.collective == kScatter || call.collective == kAllToAll;
  const bool whole = call.collective == kAllReduce || call.collective == kReduce;
  const size_t most = whole ? SIZE_MAX : slice_bytes_;
  if (fused_form(call.collective) == call.collective || (exchanges && symmetric_count_) ||
      call.bytes() > std::min(most, config_.tuning.one_shot_bytes)) {
    return false;
  }
  NoHooks hooks;
  lane.phase = Lane::kPosting;
  execute(call, hooks);
  return true;
}

bool Group::can_finish_at_once() {
  Channel& channel = lanes_[0].channel;
  if (!channel.poll()) return false;
  // Only in an all-to-all can a peer have more to send than this rank knew of.
  for (int rank = 0; call_.header.collective == kAllToAll && rank < size_; ++rank) {
    if (channel.header(rank).count > slice_bytes_ / size_of(call_.header.dtype)) return false;
  }
  return true;
}

void Group::skip(const Call& call) {
  skip();
  const SpanList &outputs = call.outputs, &inputs = call.inputs;
  const auto each_pair = [&](auto action) {
    for (size_t index = 0; index < outputs.size(); ++index) action(outputs[index], inputs[index]);
  };
  const auto fill_each = [&](Parts parts, Span input) {
    for (int rank = 0; rank < size_; ++rank) fill(parts[rank], input);
  };
  switch (call.collective) {
    case kAllGather:
    case kGather:
      return fill_each(parts_of(outputs), inputs[0]);
    case kAllGatherCoalesced:
      return each_pair([&](Span whole, Span part) { fill_each({whole, size_}, part); });
    case kReduceScatter:
    case kScatter:
      return fill(outputs[0], parts_of(inputs)[rank_]);
    case kReduceScatterCoalesced:
      return each_pair([&](Span part, Span whole) { fill(part, Parts(whole, size_)[rank_]); });
    case kAllToAll:
      return each_pair(fill);
    default:
      return;
  }
}

// A peer may be running the same block in the framework, so the exchanges are exactly its own.
void Group::execute_block(std::span<const Call> calls, WaitHooks& hooks) {
  while (!calls.empty()) {
    size_t length = 1;
    while (length < calls.size() && can_fuse(calls[0], calls[length])) ++length;
    const std::span run = calls.first(length);
    calls = calls.subspan(length);

    // A call that depends on an earlier one, on any rank, starts a new exchange.
    std::vector<uint8_t> cuts(length);
    if (length > 1) {
      int start = 0;
      for (int index = 0; const int needed : latest_conflicts(run)) {
        if (needed >= start) cuts[start = index] = 1;
        ++index;
      }
      all_reduce({reinterpret_cast<byte*>(cuts.data()), length}, DType::kUInt8, ReduceOp::kMax,
                 hooks);
    }
    for (size_t start = 0, end = 1; start < length; ++end) {
      if (end < length && !cuts[end]) continue;
      execute_fused(run.subspan(start, end - start), hooks);
      start = end;
    }
  }
}

// One coalesced call for each dtype, in the order of their first appearance.
void Group::execute_fused(std::span<const Call> calls, WaitHooks& hooks) {
  if (calls.size() == 1) return execute(calls[0], hooks);
  bool seen[kDTypeCount] = {};
  for (const Call& first : calls) {
    if (std::exchange(seen[static_cast<size_t>(first.dtype)], true)) continue;
    Call fused{*fused_form(first.collective), first.dtype, first.op, false, first.root, {}, {}};
    for (const Call& call : calls) {
      if (call.dtype != first.dtype) continue;
      for (const Span& span : call.outputs) fused.outputs.push_back(span);
      for (const Span& span : call.inputs) fused.inputs.push_back(span);
    }
    execute(fused, hooks);
  }
}

}  // namespace shm
