// The collectives whose parts go straight from one rank to another: through shared memory between
// neighbours, and meanwhile over the network between the others.
#include "hybrid/transport.h"

namespace commbackend::hybrid {

template <class Output, class Input>
void HybridTransport::exchange(Output output, Input input, DType dtype, WaitHooks& hooks) {
  Call nearby{Collective::kAllToAll, dtype, {}, false, kEveryRank, {}, {}};
  remote_call_ = nearby;
  for (const int rank : hosts_.neighbours()) {
    nearby.outputs.push_back(output(rank));
    nearby.inputs.push_back(input(rank));
  }
  for (int rank = 0; rank < config_.size(); ++rank) {
    const bool is_remote = !hosts_.is_neighbour(rank);
    remote_call_.outputs.push_back(is_remote ? output(rank) : Span{});
    remote_call_.inputs.push_back(is_remote ? input(rank) : Span{});
  }
  ucx::UcxTransport& direct = *components_.direct;
  direct.start(remote_call_);
  direct.poll();
  SharingHooks sharing(hooks, [&] { direct.poll(); });
  components_.host.execute(nearby, sharing);
  direct.finish(hooks);
}

void HybridTransport::send_parts_directly(const Call& call, WaitHooks& hooks) {
  // A gather has one input and a scatter one output, which are for the root.
  const auto side = [&](const SpanList& spans, Collective has_one) {
    return [&, parts = spans.parts(config_.size()), has_one](int rank) {
      return call.collective != has_one ? parts[rank] : rank == call.root ? spans[0] : Span{};
    };
  };
  exchange(side(call.outputs, Collective::kScatter), side(call.inputs, Collective::kGather),
           call.dtype, hooks);
}

// It is a reduce-scatter, a piece at a time. An all-reduce then shares the slices by the pipeline,
// and a reduce sends each piece on to the root.
void HybridTransport::reduce_in_rank_order(const Call& call, WaitHooks& hooks) {
  const int rank = config_.rank, size = config_.size();
  SpanList slices = call.inputs;
  if (call.collective != Collective::kReduceScatter) {
    const size_t share = round_up((call.inputs[0].size + size - 1) / size, kLineBytes);
    slices = {};
    for (int owner = 0; owner < size; ++owner) {
      slices.push_back(call.inputs[0].clip(owner * share, share));
    }
  }
  const Parts inputs = slices.parts(size);
  const Span output =
      call.collective == Collective::kReduceScatter ? call.outputs[0] : inputs[rank];

  const size_t staging_bytes = BoardLayout::kRows * tuning_.row_bytes;
  if (!unreduced_) unreduced_.reset(new byte[staging_bytes]);
  const size_t width = staging_bytes / size / kLineBytes * kLineBytes;
  const Reducer reduce = kernels_.reducer(call.dtype, call.op);
  std::vector<const byte*> addends(size);
  for (size_t at = 0; at < inputs.longest(); at += width) {
    const auto piece = [&](int owner) { return inputs[owner].clip(at, width); };
    const auto staged = [&](int peer) {
      return Span{unreduced_.get() + peer * width, piece(rank).size};
    };
    exchange([&](int peer) { return peer == rank ? Span{} : staged(peer); },
             [&](int peer) { return peer == rank ? Span{} : piece(peer); }, call.dtype, hooks);
    for (int peer = 0; peer < size; ++peer) {
      addends[peer] = (peer == rank ? piece(rank) : staged(peer)).data;
    }
    const bool keeps_result = call.root == kEveryRank || call.root == rank;
    const Span result = keeps_result ? output.clip(at, width) : staged(rank);
    if (result.size) reduce(result.data, nullptr, addends.data(), size, result.size, {});
    if (call.root != kEveryRank) {
      exchange([&](int peer) { return keeps_result && peer != rank ? piece(peer) : Span{}; },
               [&](int peer) { return !keeps_result && peer == call.root ? result : Span{}; },
               call.dtype, hooks);
    }
    health_.check_for_interrupt(hooks);
  }
  if (call.collective == Collective::kAllReduce) {
    pipeline_.all_gather(Call::all_gather(slices, output, call.dtype), hooks);
  }
}

}  // namespace commbackend::hybrid
