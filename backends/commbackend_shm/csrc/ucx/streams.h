// Carries out a plan, a piece at a time.
//
// A rank starts to send at once, but writes to no output until its opening has shown that the calls
// agree. A piece that can be used when it arrives is copied or combined straight from UCX's buffer.
// Any other is staged, which the link's window bounds. A relayed result needs no window: its sender
// has seen every rank's signature, so the receiver is in the same call and has a place for it.
#pragma once

#include "ucx/opening.h"
#include "ucx/plan.h"

namespace commbackend::ucx {

// Every method needs the worker's lock.
class Streams {
 public:
  Streams(Links& links, BufferPool& buffers, const Config& config);

  // Takes up a plan, which must stay valid until `stop`.
  void start(Plan& plan) { plan_ = &plan; }
  bool is_started() const { return plan_; }
  // Lets it write to the outputs. It first takes from the payloads what rode in the opening.
  void open(Opening& opening);
  // After this it touches no memory of the plan's. Pieces that arrive are staged.
  void stop() { plan_ = nullptr, is_open_ = false; }
  // Starts and stops.
  struct Scope {
    Scope(Streams& streams, Plan& plan) : streams(streams) { streams.start(plan); }
    ~Scope() { streams.stop(); }
    Streams& streams;
  };
  // Stops, and frees what is staged.
  void discard();

  // The next piece for a rank, which the caller must then send. Empty if none can be sent now.
  Span take_piece(int rank);
  // Sends a piece to each rank that can take one, and uses those that were staged.
  bool advance();
  void receive_piece(int sender, Span piece);
  void receive_result(int sender, Span piece);

  bool has_sent_all() const;
  // Whether all that the plan needs has been staged, or has ridden in the opening.
  bool has_arrived(Opening& opening) const;
  bool is_done() const;
  std::vector<int> awaited() const;

 private:
  struct Inbox {
    std::deque<Buffer> pieces;
    uint64_t mark = 0;  // of the last frame that was sent to that rank
  };

  size_t expected_of(int rank) const {
    return rank == rank_ ? 0 : plan_->addend.size + plan_->flows[rank].in.size;
  }
  Span next_piece(int rank, size_t bytes) const;
  void drop_piece(int rank);
  bool send_piece(int rank);
  bool can_relay() const;
  void relay(Span piece);
  bool copy_piece(int sender);
  bool combine_piece();

  Links& links_;
  BufferPool& buffers_;
  const int rank_, size_;
  const size_t piece_bytes_;
  std::vector<Inbox> inboxes_;
  std::vector<const byte*> addends_;
  Plan* plan_ = nullptr;
  bool is_open_ = false;
};

}  // namespace commbackend::ucx
