#include "ucx/streams.h"

namespace commbackend::ucx {

Streams::Streams(Links& links, BufferPool& buffers, const Config& config)
    : links_(links),
      buffers_(buffers),
      rank_(config.rank),
      size_(config.size()),
      piece_bytes_(config.tuning.piece_bytes),
      inboxes_(size_),
      addends_(size_) {}

void Streams::discard() {
  stop();
  for (Inbox& inbox : inboxes_) inbox.pieces.clear();
}

void Streams::open(Opening& opening) {
  Plan& plan = *plan_;
  is_open_ = true;
  int riders = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Span payload = opening.payload(rank);
    const size_t bytes = expected_of(rank);
    if (!payload.size || !bytes) continue;
    const size_t offset = plan.payloads_have_equal_parts ? rank_ * bytes : plan.payload_offset;
    const Span part = payload.clip(offset, bytes);
    if (part.size != bytes) throw CorruptFrame();
    addends_[rank] = part.data;
    ++riders;
    if (!plan.addend.size) copy_now(take_front(plan.flows[rank].in, bytes).data, part.data, bytes);
  }
  if (!riders || !plan.addend.size) return;
  if (riders != size_ - 1) throw CorruptFrame();
  addends_[rank_] = plan.addend.data;
  plan.reduce(plan.sum.data, nullptr, addends_.data(), size_, plan.addend.size, {});
  plan.addend = plan.sum = {};
}

Span Streams::take_piece(int rank) {
  Span& out = plan_->flows[rank].out;
  const size_t bytes = std::min(out.size, piece_bytes_);
  if (!bytes || !links_.can_send(rank) || !links_.try_reserve(rank, kStreams, bytes)) return {};
  return take_front(out, bytes);
}

bool Streams::send_piece(int rank) {
  const Span piece = take_piece(rank);
  if (piece.size) inboxes_[rank].mark = links_.send(rank, Kind::kStream, {}, piece);
  return piece.size;
}

bool Streams::advance() {
  if (!plan_) return false;
  bool moved = false;
  // Each rank starts with another, so that they do not all send to the same one at once.
  for (int hops = 1; hops < size_; ++hops) {
    const int peer = (rank_ + hops) % size_;
    moved |= send_piece(peer);
    while (copy_piece(peer)) moved = true;
  }
  // Staged pieces are all used up, so that the next ones need no staging.
  while (combine_piece()) {
    moved = true;
    if (size_ == 1) break;
  }
  return moved;
}

void Streams::receive_piece(int sender, Span piece) {
  std::deque<Buffer>& pieces = inboxes_[sender].pieces;
  pieces.push_back({nullptr, piece});
  try {
    while (copy_piece(sender) || combine_piece()) {
    }
    if (!pieces.empty()) pieces.back() = buffers_.copy_of(piece);
  } catch (...) {
    pieces.clear();
    stop();
    throw;
  }
}

void Streams::receive_result(int sender, Span piece) {
  if (!plan_) return;  // the call has failed
  Span& result = plan_->flows[sender].result;
  if (piece.size > result.size) throw CorruptFrame();
  copy_now(take_front(result, piece.size).data, piece.data, piece.size);
}

Span Streams::next_piece(int rank, size_t bytes) const {
  const std::deque<Buffer>& pieces = inboxes_[rank].pieces;
  if (pieces.empty()) return {};
  if (pieces.front().span.size != bytes) throw CorruptFrame();
  return pieces.front().span;
}

void Streams::drop_piece(int rank) {
  std::deque<Buffer>& pieces = inboxes_[rank].pieces;
  links_.free(rank, kStreams, pieces.front().span.size);
  pieces.pop_front();
}

bool Streams::can_relay() const {
  return std::ranges::all_of(plan_->relay_to, [&](int rank) { return links_.can_send(rank); });
}

void Streams::relay(Span piece) {
  for (const int rank : plan_->relay_to) {
    inboxes_[rank].mark = links_.send(rank, Kind::kResult, {}, piece);
  }
}

bool Streams::copy_piece(int sender) {
  if (!is_open_) return false;
  Span& in = plan_->flows[sender].in;
  const Span piece = in.size ? next_piece(sender, std::min(in.size, piece_bytes_)) : Span{};
  if (!piece.size || !can_relay()) return false;
  copy_now(take_front(in, piece.size).data, piece.data, piece.size);
  relay(piece);
  drop_piece(sender);
  return true;
}

bool Streams::combine_piece() {
  if (!is_open_ || !plan_->addend.size) return false;
  Plan& plan = *plan_;
  const size_t bytes = std::min(plan.addend.size, piece_bytes_);
  for (int rank = 0; rank < size_; ++rank) {
    addends_[rank] = rank == rank_ ? plan.addend.data : next_piece(rank, bytes).data;
    if (!addends_[rank]) return false;
  }
  // A pair's sum overwrites the very bytes that it sends.
  const int other = 1 - rank_;
  if (size_ == 2 && plan.sum.clip(0, bytes).overlaps(plan.flows[other].out) && !send_piece(other)) {
    return false;
  }
  if (!can_relay()) return false;

  const Buffer sum =
      plan.sum.size ? Buffer{nullptr, take_front(plan.sum, bytes)} : buffers_.take(bytes);
  plan.reduce(sum.span.data, nullptr, addends_.data(), size_, bytes, {});
  take_front(plan.addend, bytes);
  relay(sum.span);
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) drop_piece(rank);
  }
  return true;
}

bool Streams::has_sent_all() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (plan_->flows[rank].out.size || !links_.has_left_host(rank, inboxes_[rank].mark))
      return false;
  }
  return true;
}

bool Streams::has_arrived(Opening& opening) const {
  for (int rank = 0; rank < size_; ++rank) {
    size_t staged = 0;
    for (const Buffer& piece : inboxes_[rank].pieces) staged += piece.span.size;
    if (staged < expected_of(rank) && !opening.payload(rank).size) return false;
  }
  return true;
}

bool Streams::is_done() const {
  const auto is_filled = [](const Plan::Flow& flow) { return !flow.in.size && !flow.result.size; };
  return is_open_ && !plan_->addend.size && std::ranges::all_of(plan_->flows, is_filled) &&
         has_sent_all();
}

std::vector<int> Streams::awaited() const {
  std::vector<int> ranks;
  if (!is_open_) return ranks;
  bool has_more_to_relay = false;
  for (int rank = 0; rank < size_; ++rank) {
    const Plan::Flow& flow = plan_->flows[rank];
    has_more_to_relay |= expected_of(rank) > 0;
    if (flow.out.size || flow.result.size || (expected_of(rank) && inboxes_[rank].pieces.empty()) ||
        !links_.has_left_host(rank, inboxes_[rank].mark)) {
      ranks.push_back(rank);
    }
  }
  for (const int rank : plan_->relay_to) {
    if (has_more_to_relay && !links_.can_send(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace commbackend::ucx
