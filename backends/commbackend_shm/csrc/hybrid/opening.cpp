#include "hybrid/opening.h"

namespace commbackend::hybrid {
namespace {

size_t total_bytes(const SpanList& spans) {
  size_t bytes = 0;
  for (const Span& span : spans) bytes += span.size;
  return bytes;
}

}  // namespace

Opening::Opening(Components& components, HybridHealth& health, const Board& board,
                 const Hosts& hosts, const GroupConfig& config, const Tuning& tuning)
    : components_(components),
      health_(health),
      board_(board),
      hosts_(hosts),
      config_(config),
      small_bytes_(tuning.small_bytes),
      addends_(config.size()) {}

bool Opening::is_small(const Call& call) const {
  using enum Collective;
  const int size = config_.size();
  switch (call.collective) {
    case kBroadcast:
      return call.inputs[0].size <= small_bytes_;
    case kAllGather:
      return total_bytes(call.outputs) <= small_bytes_;
    case kScatter:
      return call.outputs[0].size * size <= small_bytes_;
    case kAllToAll:  // a receiver finds its part only if all are equal
      if (call.inputs.parts(size).digest()) return false;
      [[fallthrough]];
    default:
      return total_bytes(call.inputs) * size <= small_bytes_;
  }
}

bool Opening::run(const NumberedCall& numbered, const Call* small, WaitHooks& hooks) {
  const Call barrier;
  write_block(numbered, small);
  health_.set_needs_everyone(true);
  components_.host.execute(barrier, hooks);
  if (hosts_.carries(0)) gather_blocks(hooks);
  health_.set_needs_everyone(false);
  components_.host.execute(barrier, hooks);

  bool agree = true, all_ride = true;
  for (int rank = 0; rank < config_.size(); ++rank) {
    const auto& [header, skipped_calls] = entry(rank).signature;
    agree &= numbered.header.agrees_with(header) && numbered.skipped_calls == skipped_calls;
    all_ride &= entry(rank).rides != 0;
  }
  if (agree) [[likely]]
    return all_ride;
  std::vector<CallSignature> calls;
  for (int rank = 0; rank < config_.size(); ++rank) calls.push_back(entry(rank).signature);
  throw health_.fail(mismatch(calls, numbered.number, config_));
}

void Opening::write_block(const NumberedCall& numbered, const Call* small) {
  byte* const block = board_.block(hosts_.own_position()).data;
  Entry own{{numbered.header, numbered.skipped_calls}, small != nullptr, 0, 0};
  if (small && (small->collective != Collective::kBroadcast || small->root == config_.rank)) {
    for (const Span& input : small->inputs) {
      copy_now(block + sizeof(Entry) + own.payload_bytes, input.data, input.size);
      own.payload_bytes += input.size;
    }
  }
  std::memcpy(block, &own, sizeof(own));
}

void Opening::gather_blocks(WaitHooks& hooks) {
  Call barrier;
  for (int position = 0; position < std::ssize(hosts_.neighbours()); ++position) {
    const Span block = board_.block(position);
    barrier.inputs.push_back(
        block.clip(0, sizeof(Entry) + ucx::read_front<Entry>(block).payload_bytes));
  }
  ucx::UcxTransport& rail = *components_.rails[0].transport;
  rail.execute(barrier, hooks);

  const Span table = board_.table();
  size_t offset = config_.size() * sizeof(Entry);
  for (int host = 0; host < hosts_.count(); ++host) {
    Span blocks = rail.barrier_payload(host);
    for (const int rank : hosts_.members(host)) {
      Entry next = ucx::read_front<Entry>(ucx::take_front(blocks, sizeof(Entry)));
      const Span payload = ucx::take_front(blocks, next.payload_bytes);
      // The payloads outgrow the table only if the calls differ, and then nobody reads them.
      const Span place = table.clip(offset, payload.size);
      copy_now(place.data, payload.data, place.size);
      next.payload_offset = offset;
      next.payload_bytes = place.size;
      entry(rank) = next;
      offset += place.size;
    }
  }
}

bool Opening::sizes_add_up() const {
  uint64_t balance = 0;
  for (int rank = 0; rank < config_.size(); ++rank) balance += entry(rank).signature.header.sizes;
  return balance == 0;
}

byte* Opening::payload(int rank, size_t offset, size_t bytes) const {
  const Entry theirs = entry(rank);
  const Span part =
      board_.table().clip(theirs.payload_offset, theirs.payload_bytes).clip(offset, bytes);
  if (part.size != bytes) throw health_.blame_one(rank, "sent a corrupt message");
  return part.data;
}

void Opening::complete(const Call& call, Reducer reduce) {
  using enum Collective;
  const int rank = config_.rank, size = config_.size();
  const bool is_target = call.root == kEveryRank || call.root == rank;
  const auto take = [&](Span output, int sender, size_t offset) {
    copy_now(output.data, payload(sender, offset, output.size), output.size);
  };
  const auto combine = [&](Span output, size_t offset) {
    for (int peer = 0; peer < size; ++peer) addends_[peer] = payload(peer, offset, output.size);
    if (output.size) reduce(output.data, nullptr, addends_.data(), size, output.size, {});
  };
  const Parts inputs = call.inputs.parts(size), outputs = call.outputs.parts(size);

  switch (call.collective) {
    case kAllReduce:
    case kReduce:
      if (is_target) combine(call.inputs[0], 0);
      break;
    case kReduceScatter: {
      size_t offset = 0;
      for (int peer = 0; peer < rank; ++peer) offset += inputs[peer].size;
      combine(call.outputs[0], offset);
      break;
    }
    case kBroadcast:
      if (rank != call.root) take(call.inputs[0], call.root, 0);
      break;
    case kAllGather:
    case kGather:
      for (int peer = 0; is_target && peer < size; ++peer) take(outputs[peer], peer, 0);
      break;
    case kScatter:
      take(call.outputs[0], call.root, rank * call.outputs[0].size);
      break;
    case kAllToAll:
      for (int peer = 0; peer < size; ++peer) take(outputs[peer], peer, rank * outputs[peer].size);
      break;
    default:
      break;
  }
}

}  // namespace commbackend::hybrid
