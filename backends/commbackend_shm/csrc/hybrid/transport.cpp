#include "hybrid/transport.h"

#include "kernels/simd.h"

namespace commbackend::hybrid {
namespace {

Tuning checked(const Tuning& tuning, const Hosts& hosts) {
  if (tuning.row_bytes % kLineBytes || tuning.least_slice_bytes % kLineBytes ||
      tuning.row_bytes < hosts.count() * hosts.rails() * kLineBytes ||
      tuning.small_bytes > INT32_MAX) {
    throw std::invalid_argument("the tuning is out of range");
  }
  return tuning;
}

bool reduces(Collective collective) {
  using enum Collective;
  return collective == kAllReduce || collective == kReduce || collective == kReduceScatter;
}

bool is_floating(DType dtype) {
  using enum DType;
  return std::ranges::count(std::initializer_list<DType>{kFloat16, kBFloat16, kFloat32, kFloat64,
                                                         kComplex64, kComplex128},
                            dtype);
}

}  // namespace

HybridTransport::HybridTransport(shm::ShmTransport& host, ucx::UcxTransport& network,
                                 std::shared_ptr<shm::Mapping> board, Hosts hosts, Tuning tuning)
    : config_(network.config()),
      hosts_(std::move(hosts)),
      tuning_(checked(tuning, hosts_)),
      kernels_(*available_kernels().back()),
      board_(std::move(board), hosts_, tuning_),
      components_(host, network, hosts_),
      health_(components_, hosts_, config_),
      messenger_(components_, health_, hosts_, config_),
      opening_(components_, health_, board_, hosts_, config_, tuning_),
      pipeline_(components_, health_, board_, hosts_, tuning_, kernels_,
                [this](WaitHooks& hooks) {
                  has_compared_ ? components_.host.execute(Call(), hooks) : compare_once(hooks);
                }),
      coalescer_(config_, [this](const Call& single) { run_single(single, *hooks_); }) {
  health_.watch_components();
}

void HybridTransport::execute(const Call& call, WaitHooks& callers_hooks) {
  if (call.root < kEveryRank || call.root >= config_.size()) {
    throw std::invalid_argument("the root is not in the group");
  }
  if (!kernels_.reducer(call.dtype, call.op)) {
    throw std::invalid_argument("the reduce op has no meaning for the dtype");
  }
  SharingHooks hooks(callers_hooks, [] {}, config_.crowded);
  hooks.will_block();  // every call crosses the network
  numbered_.header = header_of(call, config_.rank, config_.size());
  ++numbered_.number;
  has_compared_ = false;
  hooks_ = &hooks;
  HybridHealth::Running running(health_, numbered_);
  try {
    health_.throw_if_failed();
    call.is_coalesced() ? coalescer_.run(call) : run_single(call, hooks);
    compare_once(hooks);  // a coalesced call may have no tensors
  } catch (const Failure& failure) {
    const Failure cause = health_.adopt(failure);
    abandon();
    throw cause;
  } catch (const Interrupted&) {
    abandon();
    throw;
  } catch (const std::exception& error) {
    const Failure cause =
        health_.blame_one(config_.rank, std::string("failed with ") + error.what());
    abandon();
    throw cause;
  }
}

void HybridTransport::abandon() {
  components_.network.abandon();
  components_.direct->abandon();
  for (const Rail& rail : components_.rails) rail.transport->abandon();
}

void HybridTransport::run_single(const Call& call, WaitHooks& hooks) {
  const bool is_all_to_all = call.collective == Collective::kAllToAll;
  const bool is_small = opening_.is_small(call);
  if (!is_small && !is_all_to_all) return run_large(call, hooks);

  const bool all_ride = opening_.run(numbered_, is_small ? &call : nullptr, hooks);
  has_compared_ = true;
  if (is_all_to_all && !opening_.sizes_add_up()) throw_unequal_pair(call, hooks);
  all_ride ? opening_.complete(call, kernels_.reducer(call.dtype, call.op))
           : run_large(call, hooks);
}

void HybridTransport::run_large(const Call& call, WaitHooks& hooks) {
  using enum Collective;
  if (reduces(call.collective) && must_keep_rank_order(call)) {
    compare_once(hooks);
    return reduce_in_rank_order(call, hooks);
  }
  switch (call.collective) {
    case kAllReduce:
    case kReduce:
      return pipeline_.all_reduce(call, hooks);
    case kReduceScatter:
      return pipeline_.reduce_scatter(call, hooks);
    case kAllGather:
      return pipeline_.all_gather(call, hooks);
    case kBroadcast:
      return pipeline_.broadcast(call, hooks);
    default:
      compare_once(hooks);
      return send_parts_directly(call, hooks);
  }
}

// Integers come out the same in any order.
bool HybridTransport::must_keep_rank_order(const Call& call) const {
  return !Pipeline::can_combine_by_host(call.dtype, call.op) ||
         (tuning_.reproducible && is_floating(call.dtype));
}

void HybridTransport::compare_once(WaitHooks& hooks) {
  if (!std::exchange(has_compared_, true)) opening_.run(numbered_, nullptr, hooks);
}

// Every rank is here. They gather what each sends and expects, and each looks for the first pair.
void HybridTransport::throw_unequal_pair(const Call& call, WaitHooks& hooks) {
  const size_t size = config_.size(), unit = size_of(call.dtype);
  const Parts inputs = call.inputs.parts(size), outputs = call.outputs.parts(size);
  std::vector<PairCounts> table(size * size);
  for (size_t peer = 0; peer < size; ++peer) {
    table[config_.rank * size + peer] = {inputs[peer].size / unit, outputs[peer].size / unit};
  }
  const Span all{reinterpret_cast<byte*>(table.data()), table.size() * sizeof(PairCounts)};
  components_.direct->execute(Call::all_gather(all, Parts(all, size)[config_.rank], DType::kUInt8),
                              hooks);
  const auto counts = [&](int rank, int peer) { return table[rank * size + peer]; };
  throw health_.fail(mismatch(counts, numbered_.number, config_));
}

void HybridTransport::count_skipped_call() {
  health_.throw_if_failed();
  ++numbered_.number;
  ++numbered_.skipped_calls;
}

void HybridTransport::close() {
  health_.close();
  components_.host.close();
  components_.network.close();
  components_.direct->close();
  for (const Rail& rail : components_.rails) rail.transport->close();
}

}  // namespace commbackend::hybrid
