// The transports of which a hybrid one is composed.
#pragma once

#include "hybrid/config.h"
#include "shm/transport.h"
#include "ucx/transport.h"

namespace commbackend::hybrid {

struct Rail {
  int index;
  std::unique_ptr<ucx::UcxTransport> transport;  // its ranks are the hosts
};

struct Components {
  // It makes the others on the network's worker, so they all share its connections.
  Components(shm::ShmTransport& host, ucx::UcxTransport& network, const Hosts& hosts);

  // The neighbours, by position.
  shm::ShmTransport& host;
  // All ranks. It carries sends, failures and signs of life, and runs no collective.
  ucx::UcxTransport& network;
  // All ranks, for the collectives whose parts go straight from one rank to another.
  std::unique_ptr<ucx::UcxTransport> direct;
  // Those that this rank carries.
  std::vector<Rail> rails;
};

// The caller's hooks, for a wait in one component. While it spins, `keep_moving` serves another.
// Hosts can be containers on one machine, so only the whole group knows whether that is `crowded`.
template <class Action>
class SharingHooks final : public WaitHooks {
 public:
  SharingHooks(WaitHooks& hooks, Action keep_moving, bool crowded = false)
      : hooks_(hooks), keep_moving_(keep_moving), crowded_(crowded) {}

  void will_block() override { hooks_.will_block(); }
  bool interrupted() override { return hooks_.interrupted(); }
  bool in_background() const override { return hooks_.in_background(); }
  bool is_crowded() const override { return crowded_ || hooks_.is_crowded(); }
  void while_spinning() override { keep_moving_(); }

 private:
  WaitHooks& hooks_;
  Action keep_moving_;
  const bool crowded_;
};

}  // namespace commbackend::hybrid
