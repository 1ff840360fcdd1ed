#include "ucx/messenger.h"

#include "calls/mismatch.h"

namespace commbackend::ucx {

std::shared_ptr<Transfer> UcxMessenger::start(const Message& message, WaitHooks& hooks, bool) {
  if (message.peer < (message.is_send ? 0 : kAnySource) || message.peer >= config_.size()) {
    throw std::invalid_argument("no such peer");
  }
  const Pointer transfer = std::make_shared<UcxTransfer>(message);
  if (message.is_send) hooks.will_block();  // it makes a system call
  const std::lock_guard lock(worker_);
  health_.throw_if_failed();
  message.is_send ? start_send(transfer) : start_receive(transfer);
  return transfer;
}

void UcxMessenger::start_send(const Pointer& send) {
  Span piece = send->data.clip(0, send->data.size <= kEagerBytes ? kEagerBytes : kPieceBytes);
  // A send to a rank that is gone is left pending, so that waiting for it says so.
  const bool has_room = !links_.seems_gone(send->peer) &&
                        links_.try_reserve(send->peer, kOffers, piece.size + Links::kOfferOverhead);
  if (!has_room) piece = {};
  const Offer offer{++offers_made_, send->data.size, send->tag, static_cast<uint16_t>(send->dtype),
                    has_room};
  send->moved = piece.size;
  send->mark = links_.send(send->peer, Kind::kOffer, bytes_of(offer), piece);
  if (has_room && piece.size == send->data.size) return finish_send(send);
  offered_.emplace(offer.id, send);
}

void UcxMessenger::finish_send(const Pointer& send) {
  if (!links_.has_left_host(send->peer, send->mark)) return leaving_.push_back(send);
  // Like a send that nobody accepts, it is left pending until a wait finds its peer gone.
  if (links_.was_dropped(send->peer, send->mark)) {
    return void(offered_.emplace(++offers_made_, send));
  }
  send->end(/*succeeded=*/true);
}

void UcxMessenger::start_receive(const Pointer& receive) {
  if (receive->peer == kAnySource) std::erase_if(posted_, std::mem_fn(&Transfer::is_obsolete));
  const auto early = std::ranges::find_if(unmatched_, [&](const Unmatched& entry) {
    return receive->takes(entry.sender, entry.offer.tag);
  });
  if (early == unmatched_.end()) return posted_.push_back(receive);
  match(receive, early->sender, early->offer, early->first_piece.span);
  unmatched_.erase(early);
}

void UcxMessenger::receive(const Frame& frame) {
  if (!health_.healthy()) return;
  const int sender = frame.envelope.sender;
  switch (frame.envelope.kind) {
    case Kind::kOffer:
      return receive_offer(sender, read_front<Offer>(frame.head), frame.body);
    case Kind::kAccept:
      return receive_accept(sender, read_front<uint64_t>(frame.head));
    default:
      return receive_piece(sender, frame.body);
  }
}

void UcxMessenger::receive_offer(int sender, const Offer& offer, Span first_piece) {
  if (offer.dtype >= kDTypeCount || first_piece.size > offer.bytes) throw CorruptFrame();
  const auto receive = std::ranges::find_if(
      posted_, [&](const Pointer& receive) { return receive->takes(sender, offer.tag); });
  if (receive == posted_.end()) {
    return unmatched_.push_back({sender, offer, worker_.buffers().copy_of(first_piece)});
  }
  match(*receive, sender, offer, first_piece);
  posted_.erase(receive);
}

void UcxMessenger::match(const Pointer& receive, int sender, const Offer& offer, Span first_piece) {
  const auto dtype = static_cast<DType>(offer.dtype);
  if (!receive->accepts(dtype, offer.bytes)) {
    throw health_.fail(mismatch(*receive, sender, dtype, offer.bytes, config_));
  }
  receive->peer = sender;
  receive->data.size = offer.bytes;
  const bool is_whole = offer.has_first_piece && first_piece.size == offer.bytes;
  if (!is_whole) links_.send(sender, Kind::kAccept, bytes_of(offer.id));
  copy_now(receive->data.data, first_piece.data, first_piece.size);
  receive->moved = first_piece.size;
  if (offer.has_first_piece) links_.free(sender, kOffers, first_piece.size + Links::kOfferOverhead);
  is_whole ? receive->end(/*succeeded=*/true) : receiving_[sender].push_back(receive);
}

void UcxMessenger::receive_accept(int sender, uint64_t id) {
  const auto send = offered_.find(id);
  if (send == offered_.end() || send->second->peer != sender) throw CorruptFrame();
  sending_[sender].push_back(send->second);
  offered_.erase(send);
}

void UcxMessenger::receive_piece(int sender, Span piece) {
  const auto queue = receiving_.find(sender);
  if (queue == receiving_.end()) throw CorruptFrame();
  UcxTransfer& receive = *queue->second.front();
  const Span place = receive.data.clip(receive.moved, kPieceBytes);
  if (place.size != piece.size) throw CorruptFrame();
  copy_now(place.data, piece.data, piece.size);
  if ((receive.moved += piece.size) < receive.data.size) return;
  receive.end(/*succeeded=*/true);
  queue->second.pop_front();
  if (queue->second.empty()) receiving_.erase(queue);
}

bool UcxMessenger::advance() {
  if (!health_.healthy()) return fail_all();
  bool moved = false;
  for (auto entry = sending_.begin(); entry != sending_.end();) {
    auto& [peer, queue] = *entry;
    if (links_.can_send(peer)) {
      const Pointer& send = queue.front();
      const Span piece = send->data.clip(send->moved, kPieceBytes);
      send->mark = links_.send(peer, Kind::kMessage, {}, piece);
      if ((send->moved += piece.size) == send->data.size) {
        finish_send(send);
        queue.pop_front();
      }
      moved = true;
    }
    entry = queue.empty() ? sending_.erase(entry) : std::next(entry);
  }
  moved |= std::erase_if(leaving_, [&](const Pointer& send) {
    return links_.has_left_host(send->peer, send->mark) && (finish_send(send), true);
  });
  return moved;
}

std::vector<UcxMessenger::Pointer> UcxMessenger::pending() const {
  std::vector<Pointer> all = leaving_;
  all.insert(all.end(), posted_.begin(), posted_.end());
  for (const auto& [id, send] : offered_) all.push_back(send);
  for (const Queues* queues : {&sending_, &receiving_}) {
    for (const auto& [peer, queue] : *queues) all.insert(all.end(), queue.begin(), queue.end());
  }
  return all;
}

bool UcxMessenger::fail_all() {
  const std::vector<Pointer> transfers = pending();
  for (const Pointer& transfer : transfers) transfer->end(/*succeeded=*/false);
  offered_.clear();
  sending_.clear();
  receiving_.clear();
  leaving_.clear();
  posted_.clear();
  unmatched_.clear();
  return !transfers.empty();
}

bool UcxMessenger::wait(Transfer& started, WaitHooks& hooks, Deadline deadline) {
  auto& transfer = static_cast<UcxTransfer&>(started);
  Waits::Listing listing(health_.waits());
  const auto check = [&](Clock::time_point since) {
    std::unique_lock lock(worker_);
    check_peers(transfer);
    if (transfer.ended()) return;
    const std::string what = describe(transfer);
    listing.update({what, since, awaited_peers(transfer, config_)});
    if (!deadline && Clock::now() - since > health_.timeout()) {
      health_.time_out(what, awaited_peers(transfer, config_));
      return check_peers(transfer);
    }
    lock.unlock();  // the hooks may run a signal handler that uses the group
    if (deadline && hooks.interrupted()) throw Interrupted();
    try {
      if (!deadline) health_.throw_if_interrupted(what, hooks);
    } catch (const Interrupted&) {
      lock.lock();
      fail_all();  // the caller is about to let go of its memory
      throw;
    }
  };
  const auto has_ended = [&] { return transfer.ended(); };
  if (!has_ended() &&
      !worker_.wait(has_ended, transfer.moved, check, hooks, config_.crowded, deadline)) {
    return false;
  }
  if (!transfer.succeeded()) health_.throw_if_failed();
  return true;
}

bool UcxMessenger::poll(Transfer& transfer) {
  if (transfer.ended()) return true;
  worker_.poll();
  const std::lock_guard lock(worker_);
  check_peers(transfer);
  return transfer.ended();
}

void UcxMessenger::wait_for_sends(WaitHooks& hooks, Clock::time_point deadline) {
  hooks.will_block();
  std::unique_lock lock(worker_);
  const std::vector<Pointer> transfers = pending();
  lock.unlock();
  wait_for_sends_among(transfers, hooks, deadline);
}

// Fails the group if the transfer needs a rank that is gone.
void UcxMessenger::check_peers(Transfer& transfer) {
  if (health_.healthy() && !transfer.ended()) {
    const auto is_gone = [&](int rank) { return links_.is_gone(rank); };
    const std::vector<int> lost = lost_peers(awaited_peers(transfer, config_), health_, is_gone);
    if (!lost.empty()) health_.lose(describe(transfer), lost);
  }
  if (!health_.healthy() && fail_all()) worker_.wake_sleepers();
}

}  // namespace commbackend::ucx
