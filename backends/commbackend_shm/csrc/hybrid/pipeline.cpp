#include "hybrid/pipeline.h"

#include <cfenv>

namespace commbackend::hybrid {
namespace {

// An average is a sum until every host has added to it.
ReduceOp partial_op(const Call& call) {
  return call.op == ReduceOp::kAvg ? ReduceOp::kSum : call.op;
}

// Like the kernels, it keeps denormals whatever the thread has set, so that all hosts get the same
// bits.
template <class T>
void divide(Span values, int divisor) {
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetenv(FE_DFL_ENV);
  for (byte* at = values.data; at < values.data + values.size; at += sizeof(T)) {
    T value;
    std::memcpy(&value, at, sizeof(T));
    value /= divisor;
    std::memcpy(at, &value, sizeof(T));
  }
  std::fesetenv(&saved);
}

bool has_float32_parts(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kComplex64;
}

}  // namespace

Pipeline::Pipeline(Components& components, HybridHealth& health, const Board& board,
                   const Hosts& hosts, const Tuning& tuning, const Kernels& kernels,
                   std::function<void(WaitHooks&)> meet)
    : components_(components),
      health_(health),
      board_(board),
      hosts_(hosts),
      kernels_(kernels),
      meet_(std::move(meet)),
      position_(hosts.own_position()),
      row_bytes_(tuning.row_bytes),
      least_slice_bytes_(tuning.least_slice_bytes),
      next_calls_(components.rails.size()),
      running_calls_(components.rails.size()),
      addends_(hosts.neighbours().size()) {}

// The sum of integers or of half types can overflow where their average does not.
bool Pipeline::can_combine_by_host(DType dtype, ReduceOp op) {
  return op != ReduceOp::kAvg || has_float32_parts(dtype) || dtype == DType::kFloat64 ||
         dtype == DType::kComplex128;
}

// Each rail all-reduces a slice of the piece.
void Pipeline::all_reduce(const Call& call, WaitHooks& hooks) {
  const Span data = call.inputs[0];
  const bool for_all = call.root == kEveryRank;
  const auto part = [&](const Piece& piece, int rail) {
    return slice(data.data + piece.at, piece, rail);
  };
  const auto staged = [&](const Piece& piece, int rail) {
    return slice(row(hosts_.carrier_of(rail), piece).data, piece, rail);
  };
  Stages stages{.carry = [&](const Piece& piece, int rail) {
    const Span own = part(piece, rail);
    if (!own.size) return Call();
    const Span sum = combine(call, piece, own, own.data - data.data - piece.at);
    const int root = for_all ? kEveryRank : hosts_.host_of(call.root);
    return Call{call.collective, call.dtype, partial_op(call), false, root, sum, sum};
  }};
  stages.fill = [&](const Piece& piece) {
    for (int rail = 0; rail < hosts_.rails(); ++rail) {
      if (hosts_.carries(rail)) continue;
      copy(slice(row(position_, piece).data, piece, rail).data, part(piece, rail));
    }
  };
  if (for_all || hosts_.is_neighbour(call.root)) {
    stages.carried = [&](const Piece& piece, int rail) { finish_sum(call, staged(piece, rail)); };
    stages.drain = [&](const Piece& piece) {
      if (!for_all && hosts_.position_of(call.root) != position_) return;
      for (int rail = 0; rail < hosts_.rails(); ++rail) {
        copy(part(piece, rail).data, staged(piece, rail));
      }
    };
  }
  run(call, data.size, row_bytes_, stages, hooks);
}

// Rail k has the parts of the ranks at position k, so each result arrives at the rank that wants
// it.
void Pipeline::reduce_scatter(const Call& call, WaitHooks& hooks) {
  const Parts inputs = call.inputs.parts(hosts_.ranks());
  const size_t width = width_for(hosts_.ranks());
  const auto output = [&](const Piece& piece, int rail) {
    return rail == position_ ? call.outputs[0].clip(piece.at, width) : Span{};
  };
  Stages stages{.carry = [&](const Piece& piece, int rail) {
    SpanList sums;
    for (int host = 0; host < hosts_.count(); ++host) {
      const int rank = hosts_.carrier_rank(rail, host);
      const Span own = hosts_.position_of(rank) == rail ? inputs[rank] : Span{};
      sums.push_back(combine(call, piece, own.clip(piece.at, width), rank * width));
    }
    return Call::reduce_scatter(output(piece, rail), sums, call.dtype, partial_op(call));
  }};
  stages.fill = [&](const Piece& piece) {
    for (int rank = 0; rank < hosts_.ranks(); ++rank) {
      if (hosts_.carries(hosts_.position_of(rank))) continue;
      copy(row(position_, piece).data + rank * width, inputs[rank].clip(piece.at, width));
    }
  };
  stages.carried = [&](const Piece& piece, int rail) { finish_sum(call, output(piece, rail)); };
  run(call, inputs.longest(), width, stages, hooks);
}

// Rail k gathers the inputs of the ranks at position k, straight from their tensors.
void Pipeline::all_gather(const Call& call, WaitHooks& hooks) {
  const Parts outputs = call.outputs.parts(hosts_.ranks());
  const size_t width = width_for(hosts_.count() * hosts_.most_rails_per_rank());
  const auto staged = [&](const Piece& piece, int rank) {
    const int rail = hosts_.position_of(rank);
    const size_t index = rail / hosts_.neighbours().size() * hosts_.count() + hosts_.host_of(rank);
    return row(hosts_.carrier_of(rail), piece)
        .clip(index * width, outputs[rank].clip(piece.at, width).size);
  };
  Stages stages{.carry = [&](const Piece& piece, int rail) {
    SpanList places;
    for (int host = 0; host < hosts_.count(); ++host) {
      const int rank = hosts_.carrier_rank(rail, host);
      places.push_back(hosts_.position_of(rank) == rail ? staged(piece, rank) : Span{});
    }
    const Span input = rail == position_ ? call.inputs[0].clip(piece.at, width) : Span{};
    return Call::all_gather(places, input, call.dtype);
  }};
  stages.drain = [&](const Piece& piece) {
    for (int rank = 0; rank < hosts_.ranks(); ++rank) {
      const bool is_in_place =
          rank == hosts_.neighbours()[position_] && outputs[rank].data == call.inputs[0].data;
      if (!is_in_place)
        copy(outputs[rank].clip(piece.at, width).data, staged(piece, rank), /*is_fresh=*/true);
    }
  };
  run(call, outputs.longest(), width, stages, hooks);
}

// Each rail broadcasts a slice of the piece. On the root's host, all slices lie in the root's row.
void Pipeline::broadcast(const Call& call, WaitHooks& hooks) {
  const Span data = call.inputs[0];
  const bool is_root = hosts_.neighbours()[position_] == call.root;
  const auto staged = [&](const Piece& piece, int rail) {
    const int holder =
        hosts_.is_neighbour(call.root) ? hosts_.position_of(call.root) : hosts_.carrier_of(rail);
    return slice(row(holder, piece).data, piece, rail);
  };
  Stages stages{.carry = [&](const Piece& piece, int rail) {
    return Call::broadcast(staged(piece, rail), call.dtype, hosts_.host_of(call.root));
  }};
  stages.fill = [&](const Piece& piece) {
    if (is_root) copy(row(position_, piece).data, data.clip(piece.at, piece.bytes));
  };
  stages.drain = [&](const Piece& piece) {
    for (int rail = 0; !is_root && rail < hosts_.rails(); ++rail) {
      copy(slice(data.data + piece.at, piece, rail).data, staged(piece, rail), /*is_fresh=*/true);
    }
  };
  run(call, data.size, row_bytes_, stages, hooks);
}

void Pipeline::run(const Call& call, size_t bytes, size_t width, const Stages& stages,
                   WaitHooks& hooks) {
  // A rank writes only to its own rows.
  if (!std::exchange(rows_reserved_, true)) {
    components_.host.health().reserve(board_.rows(position_), hosts_.neighbours().size());
  }
  is_cold_ = call.bytes() >= components_.host.config().tuning.stream_bytes;
  const size_t count = (bytes + width - 1) / width;
  const uint64_t first = std::exchange(pieces_, pieces_ + count);
  const auto piece = [&](size_t step) {
    return Piece{first + step, step * width, std::min(width, bytes - step * width)};
  };
  SharingHooks sharing(hooks, [this] { keep_rails_moving(); });
  const auto barrier = [&] { components_.host.execute(Call(), sharing); };

  for (size_t step = 0; step < count; ++step) {
    if (stages.fill) stages.fill(piece(step));
    step ? barrier() : meet_(hooks);
    for (size_t index = 0; index < next_calls_.size(); ++index) {
      next_calls_[index] = stages.carry(piece(step), components_.rails[index].index);
    }
    if (step >= 2 && stages.drain) stages.drain(piece(step - 2));
    if (step >= 1) finish_rails(piece(step - 1), stages, hooks);
    start_rails();
    health_.check_for_interrupt(hooks);
  }
  if (count >= 2 && stages.drain) {
    barrier();
    stages.drain(piece(count - 2));
  }
  finish_rails(piece(count - 1), stages, hooks);
  if (!stages.drain) return;
  barrier();
  stages.drain(piece(count - 1));
}

void Pipeline::start_rails() {
  running_calls_.swap(next_calls_);
  for (size_t index = 0; const Call& call : running_calls_) {
    const Rail& rail = components_.rails[index++];
    if (!call.bytes()) continue;
    rail.transport->start(call);
    rails_busy_ = true;
  }
  keep_rails_moving();
}

void Pipeline::finish_rails(const Piece& piece, const Stages& stages, WaitHooks& hooks) {
  for (size_t index = 0; const Call& call : running_calls_) {
    const Rail& rail = components_.rails[index++];
    if (!call.bytes()) continue;
    rail.transport->finish(hooks);
    if (stages.carried) stages.carried(piece, rail.index);
  }
  rails_busy_ = false;
}

void Pipeline::keep_rails_moving() {
  if (rails_busy_) components_.network.poll();
}

Span Pipeline::slice(byte* data, const Piece& piece, int rail) const {
  const size_t share = round_up((piece.bytes + hosts_.rails() - 1) / hosts_.rails(), kLineBytes);
  const size_t width = std::max(share, least_slice_bytes_);
  return Span{data, piece.bytes}.clip(rail * width, width);
}

void Pipeline::copy(byte* output, Span input, bool is_fresh) {
  if (!input.size) return;
  Copier copier(kernels_);
  copier.add({output, input.data, input.size, is_cold_, is_cold_ && is_fresh});
  copier.flush();
  if (input.size >= least_slice_bytes_) keep_rails_moving();
}

Span Pipeline::combine(const Call& call, const Piece& piece, Span own, size_t offset) {
  if (!own.size) return {};
  for (int position = 0; position < std::ssize(addends_); ++position) {
    addends_[position] = position == position_ ? own.data : row(position, piece).data + offset;
  }
  const Span sum = row(position_, piece).clip(offset, own.size);
  kernels_.reducer(call.dtype, partial_op(call))(sum.data, nullptr, addends_.data(),
                                                 addends_.size(), sum.size, {.cold = is_cold_});
  if (own.size >= least_slice_bytes_) keep_rails_moving();
  return sum;
}

void Pipeline::finish_sum(const Call& call, Span sum) const {
  if (call.op != ReduceOp::kAvg) return;
  (has_float32_parts(call.dtype) ? divide<float> : divide<double>)(sum, hosts_.ranks());
}

}  // namespace commbackend::hybrid
