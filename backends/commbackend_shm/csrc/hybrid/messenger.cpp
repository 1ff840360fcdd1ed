#include "hybrid/messenger.h"

#include "calls/mismatch.h"

namespace commbackend::hybrid {

// A messenger keeps its part alive until that has ended, and the part keeps this alive.
struct HybridMessenger::HybridTransfer : Transfer {
  struct Part final : TransferOwner {
    Part(HybridTransfer& whole, Route route) : whole(whole), route(route) {}

    bool claim() override {
      uint32_t before = kUndecided;
      if (!whole.route.compare_exchange_strong(before, route)) return before == route;
      futex_wake_all(whole.route);
      return true;
    }
    bool is_claimed_by_another() const override {
      const uint32_t chosen = whole.route.load();
      return chosen != kUndecided && chosen != route;
    }
    // A part that fails must claim too, or the other could still write to the memory.
    void part_ended(const Message& part, bool succeeded) override {
      if (!claim()) return;
      if (succeeded) {
        whole.peer = route == kNearby ? whole.neighbours[part.peer] : part.peer;
        whole.data.size = part.data.size;
      }
      whole.end(succeeded);
    }

    HybridTransfer& whole;
    const Route route;
    std::weak_ptr<Transfer> transfer;
  };

  HybridTransfer(const Message& message, Route route, const std::vector<int>& neighbours)
      : Transfer(message), as_started(message), neighbours(neighbours), route(route) {}

  bool is_claimed() const { return route.load() != kUndecided; }

  const Message as_started;
  const std::vector<int>& neighbours;
  Word route;
  Part parts[2] = {{*this, kNearby}, {*this, kNetwork}};
};

Messenger& HybridMessenger::messenger_of(uint32_t route) {
  return route == kNearby ? static_cast<Messenger&>(nearby_) : network_.messenger();
}

std::shared_ptr<Transfer> HybridMessenger::start(const Message& message, WaitHooks& hooks,
                                                 bool attended) {
  if (message.peer < (message.is_send ? 0 : kAnySource) || message.peer >= config_.size()) {
    throw std::invalid_argument("no such peer");
  }
  const Route first = message.peer == kAnySource          ? kUndecided
                      : hosts_.is_neighbour(message.peer) ? kNearby
                                                          : kNetwork;
  const auto transfer = std::make_shared<HybridTransfer>(message, first, hosts_.neighbours());
  try {
    health_.throw_if_failed();
    for (HybridTransfer::Part& part : transfer->parts) {
      if (part.is_claimed_by_another()) continue;
      Message routed = message;
      routed.owner = {transfer, &part};
      if (first == kNearby) routed.peer = hosts_.position_of(message.peer);
      part.transfer =
          messenger_of(part.route).start(routed, hooks, attended && first != kUndecided);
    }
  } catch (const Failure& failure) {
    const Failure cause = health_.adopt(failure);
    nearby_.make_progress();  // ends a part that has been posted there
    throw cause;
  }
  return transfer;
}

bool HybridMessenger::wait(Transfer& started, WaitHooks& hooks, Deadline deadline) {
  auto& transfer = static_cast<HybridTransfer&>(started);
  try {
    if (!transfer.is_claimed() && !wait_for_claim(transfer, hooks, deadline)) return false;
    if (!transfer.succeeded() && !wait_for_part(transfer, hooks, deadline)) return false;
  } catch (const Failure& failure) {
    throw health_.adopt(failure);
  }
  return true;
}

bool HybridMessenger::wait_for_part(HybridTransfer& transfer, WaitHooks& hooks, Deadline deadline) {
  const uint32_t route = transfer.route.load();
  if (const std::shared_ptr<Transfer> part = transfer.parts[route].transfer.lock()) {
    const auto move_others = [&] {
      route == kNearby ? network_.poll() : void(nearby_.try_progress());
    };
    SharingHooks sharing(hooks, move_others, config_.crowded);
    return messenger_of(route).wait(*part, sharing, deadline);
  }
  if (!transfer.succeeded()) {
    // The network can have failed a moment before the host.
    network_.health().throw_if_failed();
    health_.throw_if_failed();
  }
  return true;
}

// Once this thread sleeps, the two messengers' own threads do the matching.
bool HybridMessenger::wait_for_claim(HybridTransfer& receive, WaitHooks& hooks, Deadline deadline) {
  const auto is_late = [&] { return deadline && Clock::now() >= *deadline; };
  const auto has_news = [&] {
    nearby_.try_progress();
    if (!receive.is_claimed()) network_.poll();
    return receive.is_claimed() || is_late();
  };
  if (spin_until(has_news, hooks, config_.crowded)) return receive.is_claimed();

  const auto since = Clock::now();
  const std::string what = describe(receive.as_started);
  Waits::Listing listing(health_.waits());
  const std::vector<int> senders = awaited_peers(receive.as_started, config_);
  listing.update({what, since, senders});
  network_.worker()->hurry();
  while (!receive.is_claimed()) {
    if (is_late()) return false;
    futex_wait(receive.route, kUndecided,
               deadline ? std::clamp<Clock::duration>(*deadline - Clock::now(), {}, kTick) : kTick);
    if (receive.is_claimed()) break;
    if (deadline && hooks.interrupted()) throw Interrupted();
    if (!deadline && Clock::now() - since > health_.timeout()) {
      health_.time_out(what, senders);
    }
    try {
      if (!deadline) health_.throw_if_interrupted(what, hooks);
    } catch (const Interrupted&) {
      while (!poll(receive)) std::this_thread::yield();  // the caller is about to free its memory
      throw;
    }
    check_senders(receive);
  }
  return true;
}

// Fails the group if the sender may be gone. If the group has failed, the receive gets claimed.
void HybridMessenger::check_senders(HybridTransfer& receive) {
  const std::vector<int> senders = awaited_peers(receive.as_started, config_);
  std::vector<bool> gone(config_.size(), true);
  if (const std::lock_guard lock(*network_.worker()); health_.healthy()) {
    for (const int rank : senders) gone[rank] = network_.links().is_gone(rank);
  }
  const auto is_gone = [&](int rank) -> bool { return gone[rank]; };
  const std::vector<int> lost = lost_peers(senders, health_, is_gone);
  nearby_.make_progress();  // a neighbour may have left its last message behind
  if (lost.empty() || receive.is_claimed()) return;
  health_.lose(describe(receive.as_started), lost);
  nearby_.make_progress();
}

bool HybridMessenger::poll(Transfer& started) {
  auto& transfer = static_cast<HybridTransfer&>(started);
  if (!transfer.is_claimed()) {
    network_.poll();
    check_senders(transfer);
  }
  if (transfer.ended() || !transfer.is_claimed()) return transfer.ended();
  const uint32_t route = transfer.route.load();
  if (const auto part = transfer.parts[route].transfer.lock()) messenger_of(route).poll(*part);
  return transfer.ended();
}

void HybridMessenger::wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) {
  nearby_.wait_for_sends(hooks, deadline);
  network_.messenger().wait_for_sends(hooks, deadline);
}

}  // namespace commbackend::hybrid
