#include "p2p/engine.h"

#include <algorithm>
#include <future>
#include <utility>

#include "kernels/copier.h"

namespace shm {
namespace {

// A receiver that has stalled must leave fragments for the others.
constexpr int kFragmentsPerReceiver = kFragments / 2;

bool matches(const Transfer& receive, int sender, const ControlMessage& offer) {
  return receive.tag == offer.tag && (receive.peer == sender || receive.peer == kAnySource);
}

std::string contents(DType dtype, size_t bytes, int tag) {
  return std::string("(") + kDTypes[static_cast<size_t>(dtype)].name + ", " +
         std::to_string(bytes / size_of(dtype)) + " elements, tag " + std::to_string(tag) + ")";
}

}  // namespace

P2PEngine::P2PEngine(const Segment& segment, Membership& membership, const Config& config)
    : segment_(segment),
      membership_(membership),
      config_(config),
      own_(segment.control(config.rank)) {
  const auto arrived = std::make_shared<std::promise<void>>();
  std::future<void> arrival = arrived->get_future();
  thread_ = start_thread("shm-p2p", [this, arrived] {
    membership_.arrive();
    arrived->set_value();
    serve();
    membership_.leave();
  });
  arrival.wait();
}

void P2PEngine::close() {
  std::call_once(closed_, [&] {
    membership_.close();
    stopping_.store(true);
    own_.doorbell.fetch_add(1);
    futex_wake_all(own_.doorbell);
    thread_.join();
    const std::lock_guard lock(mutex_);  // a waiter may be in the middle of a copy
    finished_.notify_all();
  });
}

void P2PEngine::serve() {
  for (uint32_t seen = own_.doorbell.load(); !stopping_.load(); seen = own_.doorbell.load()) {
    {
      const std::lock_guard lock(mutex_);
      progress();
    }
    futex_wait(own_.doorbell, seen, std::chrono::hours(1));
  }
}

void P2PEngine::ring_doorbell(int rank) {
  RankControl& peer = segment_.control(rank);
  peer.doorbell.fetch_add(1);
  if (!peer.pollers.load()) futex_wake_all(peer.doorbell);
}

std::shared_ptr<Transfer> P2PEngine::start(bool is_send, Span data, DType dtype, int peer,
                                           int tag) {
  if (peer < (is_send ? 0 : kAnySource) || peer >= config_.size()) {
    throw std::invalid_argument("no such peer");
  }
  const Pointer transfer(new Transfer{is_send, data, dtype, peer, tag});
  const std::lock_guard lock(mutex_);
  membership_.throw_if_failed();
  if (is_send) {
    transfer->id = next_id_++;
    offered_.emplace(transfer->id, transfer);
    outgoing_[peer].notes.push_back(
        {ControlMessage::kOffer, dtype, 0, tag, transfer->id, data.size});
  } else {
    const auto offer = std::ranges::find_if(unmatched_offers_, [&](const Offer& offer) {
      return matches(*transfer, offer.sender, offer.note);
    });
    if (offer == unmatched_offers_.end()) {
      unmatched_receives_.push_back(transfer);
    } else {
      accept(transfer, *offer);
      unmatched_offers_.erase(offer);
    }
  }
  progress();
  return transfer;
}

void P2PEngine::wait(Transfer& transfer, WaitHooks& hooks) {
  if (transfer.done.load()) return;

  // Nobody wakes this rank's thread while `pollers` is up, so each ring is this caller's to answer.
  own_.pollers.fetch_add(1);
  std::unique_lock lock(mutex_, std::defer_lock);
  uint32_t seen;
  do {
    seen = own_.doorbell.load();
    hooks.will_block();
    lock.lock();
    progress();
    lock.unlock();
  } while (!transfer.done.load() && membership_.healthy() &&
           spin_until([&] { return own_.doorbell.load() != seen || transfer.done.load(); }, hooks,
                      config_.crowded));
  own_.pollers.fetch_sub(1);

  lock.lock();
  progress();
  auto since = Clock::now();
  for (size_t moved = transfer.moved; !transfer.done.load();) {
    membership_.throw_if_failed();
    if (finished_.wait_for(lock, kTick, [&] { return transfer.done.load(); })) return;
    const std::string what = describe(transfer);
    const std::vector<int> lost = lost_peers(transfer);
    progress();  // a peer may have left its last notes behind
    if (transfer.done.load()) return;
    if (!lost.empty()) membership_.throw_gone(what, lost);
    if (std::exchange(moved, transfer.moved) != transfer.moved) since = Clock::now();
    if (Clock::now() - since > config_.timeout) {
      std::vector<int> awaited;
      for (int rank = 0; rank < config_.size(); ++rank) {
        const bool could_send = transfer.peer == kAnySource && rank != config_.rank;
        if (rank == transfer.peer || could_send) awaited.push_back(rank);
      }
      membership_.throw_timeout(what, awaited);
    }
    lock.unlock();  // the hooks may run a signal handler that uses the group
    membership_.throw_if_interrupted(what, hooks);
    lock.lock();
  }
}

bool P2PEngine::poll(Transfer& transfer) {
  if (transfer.done.load() || !membership_.healthy()) return true;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && !lost_peers(transfer).empty();
}

std::vector<int> P2PEngine::lost_peers(const Transfer& transfer) const {
  if (transfer.peer != kAnySource) {
    return membership_.is_gone(transfer.peer) ? std::vector{transfer.peer} : std::vector<int>{};
  }
  // A rank that died could have been the sender. One that left had finished sending.
  std::vector<int> gone;
  bool death = false;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (rank == config_.rank || !membership_.is_gone(rank)) continue;
    gone.push_back(rank);
    death |= membership_.has_died(rank);
  }
  return death || std::ssize(gone) == config_.size() - 1 ? gone : std::vector<int>{};
}

std::string P2PEngine::describe(const Transfer& transfer) const {
  return (transfer.is_send ? "send" : "recv") +
         contents(transfer.dtype, transfer.data.size, transfer.tag);
}

void P2PEngine::progress() {
  if (!membership_.healthy()) return;  // the callers' memory may be gone
  try {
    for (int sender = 0; sender < config_.size(); ++sender) read_notes(sender);
    for (auto entry = outgoing_.begin(); entry != outgoing_.end();) {
      write_notes(entry->first);
      const bool idle = entry->second.notes.empty() && entry->second.sends.empty();
      entry = idle ? outgoing_.erase(entry) : std::next(entry);
    }
  } catch (const Failure&) {
    finished_.notify_all();  // it is in the membership, where the waiters look
  }
}

void P2PEngine::read_notes(int sender) {
  Ring& ring = segment_.ring(sender, config_.rank);
  uint32_t read = ring.read.load(std::memory_order_relaxed);
  const uint32_t written = ring.written.load();
  if (written - read > kRingMessages) throw_corrupt(sender);
  while (read != written) {
    const ControlMessage note = ring.notes[read % kRingMessages];
    handle(sender, note);
    ring.read.store(++read);
    if (ring.wants_room.load() && ring.wants_room.exchange(0)) ring_doorbell(sender);
  }
}

void P2PEngine::handle(int sender, const ControlMessage& note) {
  if (note.kind == ControlMessage::kOffer && static_cast<size_t>(note.dtype) < kDTypeCount) {
    const auto receive = std::ranges::find_if(unmatched_receives_, [&](const Pointer& receive) {
      return matches(*receive, sender, note);
    });
    if (receive == unmatched_receives_.end()) return unmatched_offers_.push_back({sender, note});
    accept(*receive, {sender, note});
    unmatched_receives_.erase(receive);
  } else if (note.kind == ControlMessage::kAccept) {
    const auto send = offered_.find(note.id);
    if (send == offered_.end() || send->second->peer != sender) throw_corrupt(sender);
    outgoing_[sender].sends.push_back(send->second);
    offered_.erase(send);
  } else {
    const auto entry = receiving_.find({sender, note.id});
    if (note.kind != ControlMessage::kData || entry == receiving_.end()) throw_corrupt(sender);
    Transfer& receive = *entry->second;
    const Span part = receive.data.clip(receive.moved, kFragmentBytes);
    if (note.fragment >= kFragments || note.bytes != part.size) throw_corrupt(sender);
    copy_now(part.data, segment_.fragment(sender, note.fragment), part.size);
    segment_.control(sender).fragment_busy[note.fragment].store(0);
    receive.moved += part.size;
    if (receive.moved == receive.data.size) {
      finish(receive);
      receiving_.erase(entry);
    }
    // The free fragment may be the one that a send to another rank waits for.
    ring_doorbell(sender);
  }
}

void P2PEngine::accept(const Pointer& receive, const Offer& offer) {
  const ControlMessage& note = offer.note;
  if (note.bytes != receive->data.size || note.dtype != receive->dtype) {
    const auto line = [&](int rank) {
      return "\n  rank " + std::to_string(config_.global_ranks[rank]);
    };
    throw membership_.fail(Failure(Failure::Kind::kMismatch,
                                   "a message on group '" + config_.name +
                                       "' differs between ranks" + line(offer.sender) + ": send" +
                                       contents(note.dtype, note.bytes, note.tag) +
                                       line(config_.rank) + ": " + describe(*receive)));
  }
  receive->peer = offer.sender;
  receiving_.emplace(std::pair(offer.sender, note.id), receive);
  outgoing_[offer.sender].notes.push_back(
      {ControlMessage::kAccept, note.dtype, 0, note.tag, note.id, 0});
}

void P2PEngine::write_notes(int receiver) {
  Outgoing& outgoing = outgoing_[receiver];
  Ring& ring = segment_.ring(config_.rank, receiver);
  uint32_t written = ring.written.load(std::memory_order_relaxed);
  const auto full = [&] { return written - ring.read.load() >= kRingMessages; };
  while (!outgoing.notes.empty() || !outgoing.sends.empty()) {
    if (full()) {
      ring.wants_room.store(1);
      if (full()) return;
    }
    ControlMessage& note = ring.notes[written % kRingMessages];
    const bool is_data = outgoing.notes.empty();
    if (!is_data) {
      note = outgoing.notes.front();
      outgoing.notes.pop_front();
    } else if (!write_data(receiver, note)) {
      return;
    }
    ring.written.store(++written);
    ring_doorbell(receiver);
    // The receiver keeps the memory mapped, so the sender is free to go, even to exit.
    if (is_data && outgoing.sends.front()->moved == outgoing.sends.front()->data.size) {
      finish(*outgoing.sends.front());
      outgoing.sends.pop_front();
    }
  }
}

bool P2PEngine::write_data(int receiver, ControlMessage& note) {
  int free_fragment = -1, in_use = 0;
  for (int fragment = kFragments - 1; fragment >= 0; --fragment) {
    if (!own_.fragment_busy[fragment].load()) {
      free_fragment = fragment;
    } else if (fragment_users_[fragment] == receiver) {
      ++in_use;
    }
  }
  if (free_fragment < 0 || in_use >= kFragmentsPerReceiver) return false;

  Transfer& send = *outgoing_[receiver].sends.front();
  const Span part = send.data.clip(send.moved, kFragmentBytes);
  own_.fragment_busy[free_fragment].store(1);
  fragment_users_[free_fragment] = receiver;
  copy_now(segment_.fragment(config_.rank, free_fragment), part.data, part.size);
  send.moved += part.size;
  note = {ControlMessage::kData,
          send.dtype,
          static_cast<uint16_t>(free_fragment),
          send.tag,
          send.id,
          part.size};
  return true;
}

void P2PEngine::finish(Transfer& transfer) {
  transfer.done.store(true);
  finished_.notify_all();
}

void P2PEngine::throw_corrupt(int sender) {
  const int global = config_.global_ranks[sender];
  throw membership_.fail(Failure(
      Failure::Kind::kPeer,
      "rank " + std::to_string(global) + " wrote a corrupt note in group '" + config_.name + "'",
      {global}));
}

}  // namespace shm
