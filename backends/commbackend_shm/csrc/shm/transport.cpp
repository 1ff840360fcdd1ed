#include "shm/transport.h"

#include <cstring>

#include "calls/mismatch.h"
#include "kernels/simd.h"

namespace commbackend::shm {
namespace {

Config checked(Config config) {
  const Tuning& tuning = config.tuning;
  const int size = config.size();
  if (size < 1 || size > kMaxRanks || config.rank < 0 || config.rank >= size) {
    throw std::invalid_argument("the rank or the group's size is out of range");
  }
  // A buffer holds a line per rank, which is also room for the sizes of an all-to-all.
  if (tuning.lanes < 1 || tuning.lanes > kMaxLanes || tuning.buffer_bytes < size * kLineBytes ||
      tuning.chunk_bytes < kLineBytes || tuning.one_shot_bytes > tuning.buffer_bytes ||
      tuning.lane_bytes < kLineBytes ||
      (!tuning.domains.empty() && std::ssize(tuning.domains) != size)) {
    throw std::invalid_argument("the tuning is out of range");
  }
  return config;
}

size_t whole_lines(size_t bytes) { return bytes / kLineBytes * kLineBytes; }

}  // namespace

ShmTransport::ShmTransport(std::shared_ptr<Mapping> memory, Config config,
                           std::shared_ptr<Heap> heap)
    : config_(checked(std::move(config))),
      rank_(config_.rank),
      size_(config_.size()),
      kernels_(kernels_named(config_.tuning.simd)),
      chunk_bytes_(
          whole_lines(std::min(2 * config_.tuning.chunk_bytes, config_.tuning.buffer_bytes))),
      slice_bytes_(
          whole_lines(std::min(config_.tuning.chunk_bytes, config_.tuning.buffer_bytes / size_))),
      lend_bytes_(
          std::max(config_.tuning.one_shot_bytes, std::min<size_t>(chunk_bytes_, 32 << 10))),
      heap_(heap),
      segment_(std::move(memory), size_, config_.tuning),
      health_(segment_, config_),
      loans_(heap, segment_, health_, config_),
      messenger_(segment_, health_, config_, kernels_, heap),
      pool_(config_.cpus),
      coalescer_(config_, [this](const Call& single) { dispatch(single); }),
      peer_memory_(size_) {
  for (int lane = 0; lane < config_.tuning.lanes; ++lane) {
    lanes_.push_back({Channel(segment_, health_, config_, lane), Copier(kernels_),
                      RouteSelector(config_.tuning.route, size_ == 2), loans_,
                      std::vector<const byte*>(size_)});
  }
}

void ShmTransport::execute(const Call& call, WaitHooks& hooks) {
  if (call.root < kEveryRank || call.root >= size_) {
    throw std::invalid_argument("the root is not in the group");
  }
  health_.throw_if_failed();
  if (!staging_reserved_ && call.collective != Collective::kBarrier) [[unlikely]] {
    // The owner reserves its buffers, which puts them on its NUMA node. A pair shares them all.
    health_.reserve(segment_.staging(rank_), size_);
    if (size_ == 2) health_.reserve(segment_.staging(1 - rank_));
    staging_reserved_ = true;
  }
  call_.header = header_of(call, rank_, size_);
  call_.number += lanes_[0].phase != Lane::kResuming;
  hooks_ = &hooks;
  lanes_[0].channel.open(call_, hooks, /*announce=*/true);
  dispatch(call);
}

void ShmTransport::dispatch(const Call& call) {
  using enum Collective;
  const auto& [collective, dtype, op, is_list_form, root, outputs, inputs] = call;
  switch (collective) {
    case kBarrier:
      return void(lanes_[0].step(0, /*reduces=*/false, [] {}, 0));
    case kAllReduce:
    case kReduce:
      return all_reduce(inputs[0], reducer(dtype, op), root);
    case kReduceScatter:
      return reduce_scatter(outputs[0], inputs.parts(size_), reducer(dtype, op));
    case kBroadcast:
      return broadcast(inputs[0], root);
    case kAllGather:
      return all_gather(outputs.parts(size_), inputs[0]);
    case kGather:
      return gather(outputs.parts(size_), inputs[0]);
    case kScatter:
      return scatter(outputs[0], inputs.parts(size_), root);
    case kAllToAll:
      return all_to_all(outputs.parts(size_), inputs.parts(size_));
    case kAllReduceCoalesced:
      return size_ == 2 ? all_reduce_pair_coalesced(call) : coalescer_.run(call);
    case kBroadcastCoalesced:
    case kAllGatherCoalesced:
    case kReduceScatterCoalesced:
      return coalescer_.run(call);
  }
}

Transport::Posted ShmTransport::post(const Call& call) {
  using enum Collective;
  if (Lane& lane = lanes_[0]; lane.phase != Lane::kResuming) {
    const bool exchanges = call.collective == kScatter || call.collective == kAllToAll;
    const bool whole = call.collective == kAllReduce || call.collective == kReduce;
    const size_t most = whole ? SIZE_MAX : slice_bytes_;
    if (call.is_coalesced() || (exchanges && symmetric_count_) ||
        call.bytes() > std::min(most, config_.tuning.one_shot_bytes)) {
      return Posted::kNothing;
    }
    NoHooks hooks;
    lane.phase = Lane::kPosting;
    execute(call, hooks);
  }
  // An all-to-all may take more rounds, and a domain's leader has yet to summarize.
  return call.collective == kAllToAll || !config_.tuning.domains.empty() ? Posted::kPart
                                                                         : Posted::kAll;
}

bool ShmTransport::can_finish_at_once() {
  Channel& channel = lanes_[0].channel;
  if (!channel.poll()) return false;
  // Only in an all-to-all can a peer have more to send than this rank knew of.
  for (int rank = 0; call_.header.collective == Collective::kAllToAll && rank < size_; ++rank) {
    if (channel.header(rank).count > slice_bytes_ / size_of(call_.header.dtype)) return false;
  }
  return true;
}

void ShmTransport::count_skipped_call() {
  health_.throw_if_failed();
  ++call_.number;
  ++call_.skipped_calls;
}

void ShmTransport::add_symmetric(const std::shared_ptr<Mapping>& memory) {
  std::erase_if(symmetric_, [](const Symmetric& entry) { return entry.memory.expired(); });
  symmetric_.push_back({++symmetric_count_, memory});
}

// Takes a step to learn whether every rank's tensor lies in one symmetric allocation.
bool ShmTransport::locate(Span shared) {
  struct Address {
    uint64_t id = 0, offset = 0;
  } own;
  std::shared_ptr<Mapping> memory;
  for (const Symmetric& entry : symmetric_) {
    if (!(memory = entry.memory.lock())) continue;
    const size_t offset = reinterpret_cast<uintptr_t>(shared.data) -
                          reinterpret_cast<uintptr_t>(memory->region(rank_));
    if (offset < memory->region_bytes() && shared.size <= memory->region_bytes() - offset) {
      own = {entry.id, offset};
      break;
    }
  }

  Channel& channel = lanes_[0].channel;
  channel.next_step();
  std::memcpy(channel.outbox(rank_, sizeof(own)), &own, sizeof(own));
  lanes_[0].sync(0);
  for (int rank = 0; rank < size_; ++rank) {
    Address theirs;
    std::memcpy(&theirs, channel.outbox(rank, sizeof(theirs)), sizeof(theirs));
    if (!own.id || theirs.id != own.id) return false;
    if (theirs.offset > memory->region_bytes() - shared.size) return false;
    peer_memory_[rank] = memory->region(rank) + theirs.offset;
  }
  return true;
}

void ShmTransport::split_among(int lanes, size_t begin, size_t end,
                               const std::function<void(Lane&, size_t, size_t)>& work) {
  // The other lanes must not start on a call that the ranks disagree about.
  if (lanes_[0].channel.announcing()) lanes_[0].barrier();
  const size_t share = whole_lines((end - begin) / lanes);
  const auto run_lane = [&](int lane) {
    NoHooks hooks;
    if (lane) lanes_[lane].channel.open(call_, hooks, /*announce=*/false);
    finish(lanes_[lane], begin + lane * share, lane + 1 == lanes ? end : begin + (lane + 1) * share,
           work);
  };
  try {
    pool_.run(lanes, run_lane,
              [&] { health_.throw_if_interrupted(describe(call_.header, config_), *hooks_); });
  } catch (const std::system_error& error) {
    throw health_.blame_one(rank_, std::string("could not start a thread (") + error.what() + ")");
  }
}

Reducer ShmTransport::reducer(DType dtype, ReduceOp op) const {
  const Reducer reduce = kernels_.reducer(dtype, op);
  if (!reduce) throw std::invalid_argument("the reduce op has no meaning for the dtype");
  return reduce;
}

}  // namespace commbackend::shm
