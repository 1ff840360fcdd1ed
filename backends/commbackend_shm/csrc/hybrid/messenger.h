// Sends and receives: through shared memory between neighbours, and else over the network.
//
// A receive from any source is posted in both messengers, and the first to match it claims it. So
// a sender need not know which kind of receive it will meet, and each pair's messages keep their
// order.
#pragma once

#include "hybrid/health.h"

namespace commbackend::hybrid {

class HybridMessenger final : public Messenger {
 public:
  HybridMessenger(Components& components, HybridHealth& health, const Hosts& hosts,
                  const GroupConfig& config)
      : nearby_(components.host.messenger()),
        network_(components.network),
        health_(health),
        hosts_(hosts),
        config_(config) {}

  std::shared_ptr<Transfer> start(const Message& message, WaitHooks& hooks,
                                  bool attended = false) override;
  bool wait(Transfer& transfer, WaitHooks& hooks, Deadline deadline = {}) override;
  bool poll(Transfer& transfer) override;
  void wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) override;
  void set_cores(Cores cores) override { nearby_.set_cores(cores); }

 private:
  enum Route : uint32_t { kNearby, kNetwork, kUndecided };
  struct HybridTransfer;

  Messenger& messenger_of(uint32_t route);
  bool wait_for_part(HybridTransfer& transfer, WaitHooks& hooks, Deadline deadline);
  bool wait_for_claim(HybridTransfer& receive, WaitHooks& hooks, Deadline deadline);
  void check_senders(HybridTransfer& receive);

  shm::ShmMessenger& nearby_;
  ucx::UcxTransport& network_;
  HybridHealth& health_;
  const Hosts& hosts_;
  const GroupConfig& config_;
};

}  // namespace commbackend::hybrid
