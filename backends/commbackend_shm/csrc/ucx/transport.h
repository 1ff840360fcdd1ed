// The transport over UCX. A collective is an opening (opening.h) and, beside it, the streams
// (streams.h) that its plan (plan.h) asks for.
#pragma once

#include "calls/coalesced.h"
#include "calls/transport.h"
#include "ucx/messenger.h"
#include "ucx/streams.h"

namespace commbackend::ucx {

class UcxTransport final : public Transport, private Client {
 public:
  // The members can be any ranks of a job. Any number of transports can share the worker.
  UcxTransport(std::shared_ptr<Worker> worker, Config config);
  ~UcxTransport() override { close(); }

  // Every rank calls it once, when all have built their transports. It is a barrier that does not
  // count as a call. It shows that the ranks reach each other, and opens the links along which
  // failures spread.
  void connect(WaitHooks& hooks);

  const char* name() const override { return "ucx"; }
  const Config& config() const override { return config_; }
  UcxHealth& health() override { return health_; }
  UcxMessenger& messenger() override { return messenger_; }

  void execute(const Call& call, WaitHooks& hooks) override;
  void count_skipped_call() override;
  // It takes the calls that are no longer than `kEagerBytes`, and relay nothing.
  Posted post(const Call& call) override;
  bool can_finish_at_once() override;
  void close() override;

  // `execute` in steps, for a caller that has other work to do meanwhile. The call must not be a
  // coalesced one. Between the two it moves on in `poll`, or else on the worker's service thread,
  // and its memory must stay valid. If it is not finished, the group must be failed and the call
  // abandoned, which frees its memory at once.
  void start(const Call& call);
  void poll() { worker_->poll(); }
  void finish(WaitHooks& hooks);
  void abandon();

  // A barrier can have inputs, whose sizes need not agree between the ranks. This is a rank's, one
  // after the other. It is valid from the barrier's end until the next call.
  Span barrier_payload(int rank) { return opening_.payload(rank); }
  // For a transport that builds on this one. The links need the worker's lock.
  const std::shared_ptr<Worker>& worker() const { return worker_; }
  Links& links() { return links_; }

  SentCounts sent();

 private:
  enum class Phase { kIdle, kPosted, kOpening, kStreaming, kDone, kDiffers };

  void receive(const Frame& frame) override;
  void peer_broke(const Peer& peer) override { links_.peer_broke(peer); }
  bool advance() override;

  void number(const Call& call);
  void start_exchange(const Call& call);
  // These need the worker's lock.
  void begin();
  void update();
  bool calls_agree() const;
  std::vector<int> whom_to_blame(const std::vector<int>& awaited) const;

  template <class Ready>
  void wait_until(Ready ready, WaitHooks& hooks);
  void check(Clock::time_point since, Waits::Listing& listing, WaitHooks& hooks);
  Failure describe_mismatch(WaitHooks& hooks);

  const std::shared_ptr<Worker> worker_;
  const Config config_;
  const Kernels& kernels_;
  UcxHealth health_;
  Links links_;
  UcxMessenger messenger_;
  Opening opening_;
  Streams streams_;
  Coalescer coalescer_;

  NumberedCall numbered_;
  const Call* call_ = nullptr;
  WaitHooks* hooks_ = nullptr;  // of a coalesced call
  Plan plan_;
  std::atomic<Phase> phase_ = Phase::kIdle;
  std::atomic<uint64_t> moves_ = 0;
  std::once_flag closed_;
};

}  // namespace commbackend::ucx
