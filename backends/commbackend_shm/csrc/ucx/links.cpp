#include "ucx/links.h"

namespace commbackend::ucx {
namespace {

using namespace std::chrono_literals;

// More would only wait in UCX, and grow cold.
constexpr uint64_t kMostQueuedFrames = 2;
// How long the news of a death may take, before a rank that cannot be reached counts as having
// left.
constexpr auto kNewsTime = 200ms;

}  // namespace

Links::Links(Worker& worker, UcxHealth& health, const Config& config)
    : worker_(worker), health_(health), config_(config) {
  const std::lock_guard lock(worker);
  for (const Member& member : config.members) {
    links_.push_back({&worker.peer(member.contact), member.token});
  }
}

uint64_t Links::send(int rank, Kind kind, Span head, Span body) {
  if (kind != Kind::kHello) greet(rank);
  Link& link = links_[rank];
  Envelope envelope{link.token, config_.rank, static_cast<uint32_t>(link.frames_sent++),
                    {},         kind,         static_cast<uint32_t>(head.size)};
  for (const Traffic traffic : {kStreams, kOffers}) {
    envelope.freed[traffic] = link.windows[traffic].reported = link.windows[traffic].freed;
  }
  ++sent_.frames;
  sent_.bytes += sizeof(envelope) + head.size + body.size;
  worker_.send(*link.peer, envelope, head, body);
  return link.peer->frames_sent;
}

void Links::greet(int rank) {
  if (links_[rank].frames_sent) [[likely]]
    return;
  const Hello hello{worker_.id(), config_.members[config_.rank].token, rank};
  send(rank, Kind::kHello, bytes_of(hello));
  if (has_spread_failure_) send_failure(rank);
}

bool Links::can_send(int rank) const {
  const Peer& peer = *links_[rank].peer;
  return peer.frames_sent - peer.frames_out < kMostQueuedFrames && !seems_gone(rank);
}

bool Links::seems_gone(int rank) const {
  return links_[rank].has_left || links_[rank].peer->broke || health_.has_died(rank);
}

bool Links::try_reserve(int rank, Traffic traffic, size_t bytes) {
  Window& window = links_[rank].windows[traffic];
  if (window.reserved - window.repaid + bytes > window_bytes(traffic)) return false;
  window.reserved += bytes;
  return true;
}

void Links::free(int rank, Traffic traffic, size_t bytes) {
  Window& window = links_[rank].windows[traffic];
  window.freed += bytes;
  // Any frame reports it. No reservation is above half a window, so until then the sender has room.
  if (window.freed - window.reported >= window_bytes(traffic) / 2) send(rank, Kind::kCredit, {});
}

void Links::receive(const Frame& frame) {
  const Envelope& envelope = frame.envelope;
  Link& link = links_[envelope.sender];
  if (envelope.kind == Kind::kGoodbye) {  // it may come from the worker, which keeps no counts
    if (!std::exchange(link.has_left, true)) link.opening = read_front<uint64_t>(frame.head);
    return;
  }
  if (envelope.sequence != static_cast<uint32_t>(link.frames_received++)) throw CorruptFrame();
  for (const Traffic traffic : {kStreams, kOffers}) {
    link.windows[traffic].repaid = envelope.freed[traffic];
  }
  switch (envelope.kind) {
    case Kind::kHello:
      return greet(envelope.sender);
    case Kind::kWaiting:
      link.opening = read_front<uint64_t>(frame.head);
      link.said_waiting = Clock::now();
      return;
    case Kind::kDied: {
      const int rank = read_front<int32_t>(frame.head);
      if (rank < 0 || rank >= config_.size()) throw CorruptFrame();
      return spread_death(rank);
    }
    case Kind::kFailed:
      return receive_failure(frame);
    default:
      return;
  }
}

void Links::peer_broke(const Peer& peer) {
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (links_[rank].peer == &peer && links_[rank].frames_received) spread_death(rank);
  }
}

void Links::spread_death(int rank) {
  if (rank == config_.rank || links_[rank].has_left || !health_.note_death(rank)) return;
  for (const int other : open_links()) send(other, Kind::kDied, bytes_of<int32_t>(rank));
}

bool Links::advance() {
  if (!health_.has_failed() || std::exchange(has_spread_failure_, true)) [[likely]]
    return false;
  for (const int rank : open_links()) send_failure(rank);
  return true;
}

void Links::send_failure(int rank) {
  const Failure failure = health_.first_failure();
  std::vector<int32_t> head{static_cast<int32_t>(failure.kind)};
  head.insert(head.end(), failure.ranks.begin(), failure.ranks.end());
  std::string text = failure.what();
  send(rank, Kind::kFailed, {reinterpret_cast<byte*>(head.data()), head.size() * sizeof(int32_t)},
       {reinterpret_cast<byte*>(text.data()), text.size()});
}

void Links::receive_failure(const Frame& frame) {
  Span head = frame.head;
  const auto next = [&] { return read_front<int32_t>(take_front(head, sizeof(int32_t))); };
  const auto kind = static_cast<Failure::Kind>(next());
  if (kind > Failure::Kind::kTimeout) throw CorruptFrame();
  std::vector<int> ranks;
  while (head.size) ranks.push_back(next());
  const char* const text = reinterpret_cast<const char*>(frame.body.data);
  health_.fail({kind, std::string(text, text + frame.body.size), ranks});
}

std::vector<int> Links::open_links() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (rank != config_.rank && links_[rank].frames_sent && !seems_gone(rank))
      ranks.push_back(rank);
  }
  return ranks;
}

bool Links::is_gone(int rank) {
  const Link& link = links_[rank];
  if (link.has_left || health_.has_died(rank)) return true;
  greet(rank);
  return link.peer->broke && Clock::now() - *link.peer->broke > kNewsTime;
}

bool Links::left_before(int rank, uint64_t opening) const {
  return links_[rank].has_left && links_[rank].opening < opening;
}

// It grows with the group, so that a rank sends at most a hundred such frames a second.
Clock::duration Links::waiting_period() const {
  return std::max<Clock::duration>(50ms, config_.size() * 10ms);
}

void Links::say_waiting(uint64_t opening, Clock::time_point since) {
  const auto now = Clock::now();
  if (now - std::max(since, said_waiting_) < waiting_period()) return;
  said_waiting_ = now;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (rank != config_.rank && can_send(rank)) send(rank, Kind::kWaiting, bytes_of(opening));
  }
}

bool Links::is_waiting(int rank, uint64_t opening) const {
  const Link& link = links_[rank];
  return !link.has_left && link.opening >= opening &&
         Clock::now() - link.said_waiting < std::max<Clock::duration>(1s, 3 * waiting_period());
}

std::vector<Peer*> Links::say_goodbye(uint64_t last_opening) {
  advance();
  std::vector<Peer*> peers;
  for (const int rank : open_links()) {
    send(rank, Kind::kGoodbye, bytes_of(last_opening));
    peers.push_back(links_[rank].peer);
  }
  return peers;
}

}  // namespace commbackend::ucx
