#include "shm/sync/health.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace commbackend::shm {

using Kind = Failure::Kind;

ShmHealth::ShmHealth(const Segment& segment, const Config& config)
    : Health(config),
      segment_(segment),
      lanes_(config.tuning.lanes),
      first_failure_(segment.control(0).first_failure) {}

void ShmHealth::arrive() {
  pthread_mutex_t& life = segment_.control(config_.rank).life;
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  // Only emulators lack robust mutexes. There a death shows as a timeout.
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  if (pthread_mutex_init(&life, &attributes) != 0) {
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_STALLED);
    pthread_mutex_init(&life, &attributes);
  }
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&life);
}

void ShmHealth::leave() {
  RankControl& own = segment_.control(config_.rank);
  own.presence.store(RankControl::kLeft);
  pthread_mutex_unlock(&own.life);
}

bool ShmHealth::is_gone(int rank) const {
  RankControl& peer = segment_.control(rank);
  if (peer.presence.load() != RankControl::kPresent) return true;
  const int result = pthread_mutex_trylock(&peer.life);
  if (result == EOWNERDEAD) {
    peer.presence.store(RankControl::kDied);
    pthread_mutex_consistent(&peer.life);
  }
  if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&peer.life);
  return peer.presence.load() != RankControl::kPresent;
}

bool ShmHealth::has_died(int rank) const {
  return is_gone(rank) && segment_.control(rank).presence.load() == RankControl::kDied;
}

void ShmHealth::record(const Failure& cause) {
  FailureRecord& record = segment_.control(config_.rank).failure;
  record.kind = static_cast<uint32_t>(cause.kind);
  record.rank_count = std::min<size_t>(cause.ranks.size(), kMaxRanks);
  std::copy_n(cause.ranks.begin(), record.rank_count, record.ranks);
  std::snprintf(record.text, sizeof(record.text), "%s", cause.what());
  uint32_t none = 0;
  first_failure_.compare_exchange_strong(none, config_.rank + 1);
  wake_sleepers();
}

void ShmHealth::reserve(Span span, int ranks) try {
  reserve_pages(span, ranks);
} catch (const std::runtime_error& error) {
  throw blame_one(config_.rank, "could not reserve " + std::to_string(span.size) +
                                    " bytes of shared memory (" + error.what() + ")");
}

Failure ShmHealth::first_failure() const {
  const uint32_t author = first_failure_.load(std::memory_order_acquire);
  if (author == 0 || author > static_cast<uint32_t>(config_.size())) {
    return Failure(Kind::kOther, "the shared memory of group '" + config_.name + "' is corrupt");
  }
  const FailureRecord record = segment_.control(author - 1).failure;
  const bool known = record.kind <= static_cast<uint32_t>(Kind::kTimeout);
  return Failure(known ? static_cast<Kind>(record.kind) : Kind::kOther,
                 std::string(record.text, strnlen(record.text, sizeof(record.text))),
                 {record.ranks, record.ranks + std::min<uint32_t>(record.rank_count, kMaxRanks)});
}

// A waiter that is only about to sleep misses this, and learns of the failure a tick later.
void ShmHealth::wake_sleepers() {
  for (int rank = 0; rank < config_.size(); ++rank) {
    RankControl& peer = segment_.control(rank);
    if (peer.p2p_sleepers.load()) futex_wake_all(peer.doorbell);
    for (int lane = 0; lane < lanes_; ++lane) {
      LaneControl& control = peer.lanes[lane];
      if (!control.sleepers.load()) continue;
      for (Slot& slot : control.slots) futex_wake_all(slot.flag);
    }
  }
}

}  // namespace commbackend::shm
