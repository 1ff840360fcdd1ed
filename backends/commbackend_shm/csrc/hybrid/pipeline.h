// The large collectives in which a host sends or receives one copy for all of its ranks.
//
// A call is cut into pieces, and each piece takes three stages:
//   fill:  the ranks copy into their rows of the board what their neighbours will carry;
//   carry: each rail's carrier combines its slice, and runs a collective with the other hosts;
//   drain: the ranks copy the results out of the carriers' rows.
// While piece t - 1 is on the network, a rank fills and combines piece t, and drains piece t - 2.
//
// Why four rows are enough. There is one barrier in each step, after the fill. A rank passes that
// of step t only when all have filled piece t, carried piece t - 2 and drained piece t - 3. So the
// row of piece t - 3 is free for piece t + 1. Pieces are numbered on from call to call.
#pragma once

#include <functional>

#include "hybrid/board.h"
#include "hybrid/health.h"

namespace commbackend::hybrid {

// One thread uses it at a time. If it throws, the rails' calls must be abandoned.
class Pipeline {
 public:
  // `meet` is the first step's barrier. It returns only if the ranks' calls agree.
  Pipeline(Components& components, HybridHealth& health, const Board& board, const Hosts& hosts,
           const Tuning& tuning, const Kernels& kernels, std::function<void(WaitHooks&)> meet);

  // Whether combining each host's inputs first gives a result that is as good. Its bits can still
  // differ from those of one host.
  static bool can_combine_by_host(DType dtype, ReduceOp op);

  // The call is not empty. The first also takes a reduce.
  void all_reduce(const Call& call, WaitHooks& hooks);
  void reduce_scatter(const Call& call, WaitHooks& hooks);
  void all_gather(const Call& call, WaitHooks& hooks);
  void broadcast(const Call& call, WaitHooks& hooks);

 private:
  struct Piece {
    uint64_t number;
    size_t at, bytes;  // of each tensor
  };
  struct Stages {
    std::function<void(const Piece&)> fill = {};
    // The rail's call. It is left out if it has no bytes.
    std::function<Call(const Piece&, int rail)> carry;
    std::function<void(const Piece&, int rail)> carried = {};
    // A host's ranks all have one, or none has.
    std::function<void(const Piece&)> drain = {};
  };

  void run(const Call& call, size_t bytes, size_t width, const Stages& stages, WaitHooks& hooks);
  void start_rails();
  void finish_rails(const Piece& piece, const Stages& stages, WaitHooks& hooks);
  void keep_rails_moving();

  Span row(int position, const Piece& piece) const { return board_.row(position, piece.number); }
  // A rail's share of the piece that starts at `data`.
  Span slice(byte* data, const Piece& piece, int rail) const;
  size_t width_for(int parts) const { return row_bytes_ / parts / kLineBytes * kLineBytes; }
  // With `is_fresh`, the call has not read the output's lines before.
  void copy(byte* output, Span input, bool is_fresh = false);
  // Combines `own` with the neighbours' rows at `offset`, into this rank's row at that offset.
  Span combine(const Call& call, const Piece& piece, Span own, size_t offset);
  // Turns a sum over all ranks into the call's result.
  void finish_sum(const Call& call, Span sum) const;

  Components& components_;
  HybridHealth& health_;
  const Board& board_;
  const Hosts& hosts_;
  const Kernels& kernels_;
  const std::function<void(WaitHooks&)> meet_;
  const int position_;
  const size_t row_bytes_, least_slice_bytes_;

  uint64_t pieces_ = 0;
  bool rows_reserved_ = false, rails_busy_ = false;
  bool is_cold_ = false;                          // the call's tensors outgrow the cache
  std::vector<Call> next_calls_, running_calls_;  // for each rail that this rank carries
  std::vector<const byte*> addends_;
};

}  // namespace commbackend::hybrid
