// The transport for several ranks on each of several hosts: shm within a host, and UCX between
// them.
//
// A collective starts with an opening (opening.h), which is all that a small one needs. A large one
// goes on in one of three ways:
//   - all-reduce, reduce, reduce-scatter, all-gather and broadcast take the pipeline (pipeline.h);
//   - all-to-all, gather and scatter send each part straight to the rank that needs it;
//   - a reduction that must have the bits of one host sends each rank the unreduced inputs of a
//     slice, which it combines in rank order.
#pragma once

#include "hybrid/messenger.h"
#include "hybrid/opening.h"
#include "hybrid/pipeline.h"

namespace commbackend::hybrid {

class HybridTransport : public Transport {
 public:
  // `host` has this host's ranks. `network` has all, and is connected. They must outlive this
  // transport, which closes them, and nobody else may make calls on them. `board` is zeroed, and
  // has a `BoardLayout::region_bytes()` for each neighbour.
  HybridTransport(shm::ShmTransport& host, ucx::UcxTransport& network,
                  std::shared_ptr<shm::Mapping> board, Hosts hosts, Tuning tuning);
  ~HybridTransport() override { close(); }

  const char* name() const override { return "hybrid"; }
  const GroupConfig& config() const override { return config_; }
  HybridHealth& health() override { return health_; }
  HybridMessenger& messenger() override { return messenger_; }

  // Unless the tuning is `reproducible`, a large reduction combines each host's inputs first.
  void execute(const Call& call, WaitHooks& hooks) override;
  void count_skipped_call() override;
  void close() override;

 private:
  void run_single(const Call& call, WaitHooks& hooks);
  void run_large(const Call& call, WaitHooks& hooks);
  void abandon();
  void compare_once(WaitHooks& hooks);
  [[noreturn]] void throw_unequal_pair(const Call& call, WaitHooks& hooks);
  bool must_keep_rank_order(const Call& call) const;

  // These are in direct.cpp. `output(rank)` and `input(rank)` give the spans for that peer.
  template <class Output, class Input>
  void exchange(Output output, Input input, DType dtype, WaitHooks& hooks);
  void send_parts_directly(const Call& call, WaitHooks& hooks);
  void reduce_in_rank_order(const Call& call, WaitHooks& hooks);

  const GroupConfig config_;
  const Hosts hosts_;
  const Tuning tuning_;
  const Kernels& kernels_;
  const Board board_;
  Components components_;
  HybridHealth health_;
  HybridMessenger messenger_;
  Opening opening_;
  Pipeline pipeline_;
  Coalescer coalescer_;

  NumberedCall numbered_;
  bool has_compared_ = false;   // the current call, which can be made of several
  WaitHooks* hooks_ = nullptr;  // of a coalesced call
  Call remote_call_;            // what `Components::direct` is running
  std::unique_ptr<byte[]> unreduced_;
};

}  // namespace commbackend::hybrid
