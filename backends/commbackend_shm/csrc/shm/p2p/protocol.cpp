// The protocol: matching, and what goes into and comes out of the rings.
#include <algorithm>
#include <utility>

#include "calls/mismatch.h"
#include "shm/p2p/messenger.h"

namespace commbackend::shm {
namespace {

using enum ControlMessage::Kind;

// With fewer than eight, the two ends would spend too much of a stream waiting for each other.
Span next_fragment(const ShmTransfer& transfer) {
  const size_t eighth = round_up((transfer.data.size + 7) / 8, kBlockBytes / 4);
  return transfer.data.clip(transfer.moved, std::clamp(eighth, kBlockBytes, kFragmentBytes));
}

// A message counts twice: it fills a tensor at each end, and in an exchange each rank has two.
// Counted once, an exchange of 8 MiB took twice as long (Zen 5).
bool outgrows_cache(Span data, const Tuning& tuning) {
  return 2 * data.size >= tuning.stream_bytes;
}

// On Zen 5, `rep movsb` takes a tenth or more off a large ping-pong within a die. But between dies
// a short stream is slower that way, and one that starts within a line can take twice as long.
bool suits_string_copies(Span data, const Tuning& tuning) {
  return tuning.string_copies && data.size >= 8 * kFragmentBytes && !outgrows_cache(data, tuning) &&
         reinterpret_cast<uintptr_t>(data.data) % kLineBytes == 0;
}

}  // namespace

std::shared_ptr<Transfer> ShmMessenger::start(const Message& message, WaitHooks& hooks,
                                              bool attended) {
  if (message.peer < (message.is_send ? 0 : kAnySource) || message.peer >= config_.size()) {
    throw std::invalid_argument("no such peer");
  }
  const Pointer transfer = std::make_shared<ShmTransfer>(message);
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    hooks.will_block();
    lock.lock();
  }
  health_.throw_if_failed();
  ++pending_count_;
  active_ = true;
  try {
    if (message.is_send) {
      link(message.peer).backlog.push_back(transfer);
      write_ring(message.peer);
    } else {
      const auto early = std::ranges::find_if(unexpected_, [&](const Unexpected& entry) {
        return transfer->takes(entry.sender, entry.message.tag);
      });
      if (early == unexpected_.end()) {
        if (message.peer == kAnySource) {
          pending_count_ -= std::erase_if(posted_, std::mem_fn(&Transfer::is_obsolete));
        }
        posted_.push_back(transfer);
      } else {
        match(transfer, early->sender, early->message, early->payload);
        unexpected_.erase(early);
        write_ring(transfer->peer);
      }
    }
  } catch (const Failure&) {
    fail_all();
    throw;
  }
  if (!attended && !transfer->ended() && !std::exchange(ticking_, true)) wake(config_.rank);
  return transfer;
}

bool ShmMessenger::progress() {
  bool moved = false;
  try {
    health_.throw_if_failed();
    find_new_senders();
    for (const int peer : peers_) {
      moved |= read_ring(peer);
      moved |= copy_loan(peer);
      moved |= write_ring(peer);
    }
  } catch (const Failure&) {
    moved |= fail_all();  // the waiters find the cause in `health_`
  }
  active_ |= moved;
  return moved;
}

ShmMessenger::Link& ShmMessenger::link(int peer) {
  if (!links_[peer]) {
    links_[peer] = std::make_unique<Link>();
    peers_.push_back(peer);
  }
  return *links_[peer];
}

// Merely reading a ring that was never opened would make the kernel allocate it.
void ShmMessenger::find_new_senders() {
  const uint32_t count = own_.sender_count.load(std::memory_order_acquire);
  if (std::exchange(known_senders_, count) == count) return;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (own_.is_sender[rank].load(std::memory_order_acquire) && !link(rank).in) {
      link(rank).in.emplace(segment_.ring(rank, config_.rank));
    }
  }
}

bool ShmMessenger::read_ring(int sender) {
  std::optional<RingReader>& ring = links_[sender]->in;
  uint64_t count = 0;
  for (const RingSlot* slot; ring && count < kRingSlots && (slot = ring->next()); ++count) {
    handle(sender, *slot);
    ring->release();
    if (!links_[sender]->sending.empty()) write_ring(sender);  // both ways stream side by side
  }
  if (count) notify(sender);  // it may be waiting for room, or for a fragment
  return count;
}

void ShmMessenger::handle(int sender, const RingSlot& slot) {
  const ControlMessage message = slot.message;
  Link& link = *links_[sender];
  if (message.kind == kAccept || message.kind == kReturn) {
    auto send = link.offered.extract(message.id);
    if (!send) throw_corrupt(sender);
    if (message.kind == kReturn) return end(*send.mapped());
    return link.sending.push_back(std::move(send.mapped()));
  }
  if (message.kind == kFragment || message.kind == kFragmentTraded ||
      message.kind == kFragmentUnclaimed) {
    return read_fragment(sender, message);
  }

  const bool fits = message.kind == kInline ? message.bytes <= kRingPayloadBytes
                    : message.kind == kEager || message.kind == kEagerTraded
                        ? BlockPool::holds(message.block, message.bytes)
                        : message.kind == kOffer || (message.kind == kLoan && heap_);
  if (!fits || static_cast<size_t>(message.dtype) >= kDTypeCount) throw_corrupt(sender);
  const auto receive = std::ranges::find_if(
      posted_, [&](const Pointer& receive) { return receive->takes(sender, message.tag); });
  if (receive != posted_.end()) {
    match(*receive, sender, message, slot.payload);
    posted_.erase(receive);
  } else {
    Unexpected& entry = unexpected_.emplace_back();
    entry.sender = sender;
    entry.message = message;
    copy_now(entry.payload, slot.payload,
             message.kind == kInline ? message.bytes : sizeof(uint64_t));
  }
}

void ShmMessenger::match(const Pointer& receive, int sender, const ControlMessage& message,
                         const byte* payload) {
  if (!receive->accepts(message.dtype, message.bytes)) {
    throw health_.fail(mismatch(*receive, sender, message.dtype, message.bytes, config_));
  }
  receive->peer = sender;
  receive->data.size = message.bytes;
  if (message.kind == kInline) {
    copy_now(receive->data.data, payload, message.bytes);
    links_[sender]->in->return_inline_credit();
    end(*receive);
  } else if (message.kind == kEager || message.kind == kEagerTraded) {
    read_eager(*receive, message);
  } else if (message.kind == kLoan) {
    uint64_t offset;
    std::memcpy(&offset, payload, sizeof(offset));
    const Span lent = heap_->at(sender, offset);
    if (!lent.size || lent.size < message.bytes) throw_corrupt(sender);
    receive->id = message.id;
    receive->lent = lent.data;
    links_[sender]->borrowing.push_back(receive);
  } else {
    receive->id = message.id;
    links_[sender]->backlog.push_back(receive);
  }
}

void ShmMessenger::read_eager(ShmTransfer& receive, const ControlMessage& message) {
  const int owner = message.kind == kEager ? receive.peer : config_.rank;
  copy_next(receive, segment_.block(owner, message.block), message.bytes);
  release_spare();
  spare_ = {owner, message.block, message.bytes};
  // More peers, each keeping some blocks, could leave a sender with none.
  if (config_.size() > 2) release_spare();
  end(receive);
}

void ShmMessenger::release_spare() {
  if (spare_) BlockPool::release(segment_.control(spare_->owner), spare_->block, spare_->bytes);
  spare_.reset();
}

void ShmMessenger::copy_next(ShmTransfer& receive, byte* source, size_t bytes, Span refill) {
  const bool large = outgrows_cache(receive.data, config_.tuning);
  const bool claims = config_.tuning.claims && !receive.lent;
  copier_.add({receive.data.data + receive.moved, source, bytes, large, large, claims});
  copier_.add({source, refill.data, refill.size, large});
  copier_.flush();
  receive.moved += bytes;
}

// A piece at a time, so that the lock is never held for long.
bool ShmMessenger::copy_loan(int sender) {
  Link& link = *links_[sender];
  if (link.borrowing.empty()) return false;
  ShmTransfer& receive = *link.borrowing.front();
  const size_t bytes = receive.data.clip(receive.moved, 4 * kFragmentBytes).size;
  copy_next(receive, receive.lent + receive.moved, bytes);
  if (receive.moved < receive.data.size) return true;
  // A sender that has given up may have reused the memory during the copy.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  health_.throw_if_failed();
  if (health_.is_known_gone(sender)) throw health_.lose(describe(receive), {sender});
  link.backlog.push_back(link.borrowing.front());
  link.borrowing.pop_front();
  return true;
}

void ShmMessenger::read_fragment(int sender, const ControlMessage& message) {
  Link& link = *links_[sender];
  if (link.receiving.empty()) throw_corrupt(sender);
  ShmTransfer& receive = *link.receiving.front();
  const size_t due = next_fragment(receive).size;
  if (message.id != receive.id || message.bytes != due ||
      !BlockPool::holds(message.block, kFragmentBytes)) {
    throw_corrupt(sender);
  }

  const int owner = message.kind == kFragmentTraded ? config_.rank : sender;
  RingSlot* const slot = link.sending.empty() ? nullptr : link.out->next();
  byte* const fragment = segment_.block(owner, message.block);
  const Span refill = slot ? next_fragment(*link.sending.front()) : Span{};
  if (slot ? trades_strings(link, {fragment, due}) : message.kind == kFragmentUnclaimed) {
    copy_string(receive.data.data + receive.moved, fragment, due);
    if (slot) copy_string(fragment, refill.data, refill.size);
    receive.moved += due;
  } else {
    copy_next(receive, fragment, due, refill);
  }
  if (slot) {
    publish_fragment(link, *slot, message.kind == kFragmentTraded ? kFragment : kFragmentTraded,
                     message.block);
  } else {
    BlockPool::release(segment_.control(owner), message.block, kFragmentBytes);
  }
  if (receive.moved == receive.data.size) {
    end(receive);
    link.receiving.pop_front();
  }
}

// Within a die, `rep movsb` takes 7 to 25% off an exchange of 1 to 4 MiB (Zen 5). Between dies it
// adds 15%, which is why the distance is sampled, at a cost of 2 to 5%.
bool ShmMessenger::trades_strings(Link& link, Span fragment) {
  if (!suits_string_copies(link.receiving.front()->data, config_.tuning) ||
      !suits_string_copies(link.sending.front()->data, config_.tuning)) {
    return false;
  }
  // Its first lines may have been prefetched, along with the last of its neighbour.
  const size_t middle = fragment.size / 2 / kLineBytes * kLineBytes;
  link.distance.sample(*reinterpret_cast<const Word*>(fragment.data + middle));
  return !link.distance.is_far();
}

bool ShmMessenger::write_ring(int receiver) {
  Link& link = *links_[receiver];
  if (link.backlog.empty() && link.sending.empty()) return false;
  if (!link.out) {
    Ring& ring = segment_.ring(config_.rank, receiver);
    health_.reserve({reinterpret_cast<byte*>(&ring), sizeof(ring)});
    link.out.emplace(ring);
    RankControl& peer = segment_.control(receiver);
    peer.is_sender[config_.rank].store(true, std::memory_order_release);
    peer.sender_count.fetch_add(1, std::memory_order_release);
  }

  bool wrote = false;
  while (!link.backlog.empty() || !link.sending.empty()) {
    RingSlot* const slot = link.out->next();
    if (!slot) {
      // A rank with nothing pending does not watch its rings.
      if (!std::exchange(link.asked_for_room, true)) wake(receiver);
      break;
    }
    link.asked_for_room = false;
    if (!link.backlog.empty()) {
      announce(link.backlog.front(), *slot);
      link.backlog.pop_front();
    } else if (!write_fragment(receiver, *slot)) {
      break;
    }
    notify(receiver);
    wrote = true;
  }
  return wrote;
}

void ShmMessenger::announce(const Pointer& transfer, RingSlot& slot) {
  Link& link = *links_[transfer->peer];
  const Span data = transfer->data;
  ControlMessage message{kOffer, transfer->dtype, 0, transfer->tag, transfer->id, data.size};
  // A send to a rank that is known to be gone is left pending, so that waiting for it says so.
  const bool eager = data.size <= kEagerBytes && !health_.is_known_gone(transfer->peer);
  if (transfer->lent) {
    message.kind = kReturn;
  } else if (!transfer->is_send) {
    message.kind = kAccept;
    link.receiving.push_back(transfer);
  } else if (eager && data.size <= kRingPayloadBytes && link.out->take_inline_credit()) {
    message.kind = kInline;
    copy_now(slot.payload, data.data, data.size);
  } else if (!eager || !data.size || !write_eager(*transfer, message)) {
    message.id = transfer->id = link.offered.empty() ? 0 : link.offered.rbegin()->first + 1;
    link.offered.emplace(message.id, transfer);
    if (const auto offset = heap_ && data.size ? heap_->offset_of(data) : std::nullopt) {
      message.kind = kLoan;
      std::memcpy(slot.payload, &*offset, sizeof(*offset));
    }
  }
  slot.message = message;
  link.out->publish(slot);
  if (message.kind != kOffer && message.kind != kLoan && message.kind != kAccept) end(*transfer);
}

bool ShmMessenger::write_eager(const ShmTransfer& send, ControlMessage& message) {
  const Span data = send.data;
  if (spare_ && round_up(spare_->bytes, kBlockBytes) == round_up(data.size, kBlockBytes)) {
    message.kind = spare_->owner == config_.rank ? kEager : kEagerTraded;
    message.block = spare_->block;
    copy_now(segment_.block(spare_->owner, spare_->block), data.data, data.size);
    spare_.reset();
    return true;
  }
  release_spare();  // it may be what breaks up the longest run of free blocks
  const std::optional<int> block = pool_.take_eager(data.size);
  if (!block) return false;
  message.kind = kEager;
  message.block = *block;
  copy_now(own_block(*block), data.data, data.size);
  return true;
}

bool ShmMessenger::write_fragment(int receiver, RingSlot& slot) {
  const std::optional<int> block = pool_.take_fragment(receiver);
  if (!block) return false;
  Link& link = *links_[receiver];
  const Span part = next_fragment(*link.sending.front());
  const bool as_string = suits_string_copies(link.sending.front()->data, config_.tuning);
  (as_string ? copy_string : copy_now)(own_block(*block), part.data, part.size);
  publish_fragment(link, slot, as_string ? kFragmentUnclaimed : kFragment, *block);
  return true;
}

void ShmMessenger::publish_fragment(Link& link, RingSlot& slot, ControlMessage::Kind kind,
                                    int block) {
  ShmTransfer& send = *link.sending.front();
  const size_t bytes = next_fragment(send).size;
  slot.message = {kind, send.dtype, static_cast<uint16_t>(block), send.tag, send.id, bytes};
  link.out->publish(slot);
  send.moved += bytes;
  if (send.moved == send.data.size) {
    end(send);
    link.sending.pop_front();
  }
}

byte* ShmMessenger::own_block(int block) {
  if (!pool_reserved_) {
    health_.reserve({segment_.block(config_.rank, 0), kBlocks * kBlockBytes});
    pool_reserved_ = true;
  }
  return segment_.block(config_.rank, block);
}

void ShmMessenger::end(ShmTransfer& transfer) {
  --pending_count_;
  transfer.end(/*succeeded=*/true);
}

std::vector<ShmMessenger::Pointer> ShmMessenger::pending() const {
  std::vector<Pointer> all(posted_.begin(), posted_.end());
  for (const int peer : peers_) {
    const Link& link = *links_[peer];
    for (const auto* list : {&link.backlog, &link.sending, &link.receiving, &link.borrowing}) {
      all.insert(all.end(), list->begin(), list->end());
    }
    for (const auto& [id, send] : link.offered) all.push_back(send);
  }
  return all;
}

bool ShmMessenger::fail_all() {
  const bool any = std::exchange(pending_count_, 0);
  for (const Pointer& transfer : pending()) transfer->end(/*succeeded=*/false);
  posted_.clear();
  for (const int peer : std::exchange(peers_, {})) links_[peer].reset();
  return any;
}

void ShmMessenger::throw_corrupt(int sender) {
  throw health_.blame_one(sender, "wrote a corrupt message");
}

}  // namespace commbackend::shm
