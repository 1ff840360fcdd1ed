#include "sync/membership.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace shm {

using Kind = Failure::Kind;

Membership::Membership(const Segment& segment, const Config& config)
    : segment_(segment),
      config_(config),
      first_failure_(segment.control(0).first_failure),
      timeout_(config.timeout) {}

void Membership::arrive() {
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

void Membership::leave() {
  RankControl& own = segment_.control(config_.rank);
  own.presence.store(RankControl::kLeft);
  pthread_mutex_unlock(&own.life);
}

bool Membership::is_gone(int rank) const {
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

bool Membership::has_died(int rank) const {
  return is_gone(rank) && segment_.control(rank).presence.load() == RankControl::kDied;
}

Failure Membership::fail(const Failure& cause) {
  const std::lock_guard lock(record_mutex_);
  if (healthy()) {
    FailureRecord& record = segment_.control(config_.rank).failure;
    record.kind = static_cast<uint32_t>(cause.kind);
    record.rank_count = std::min<size_t>(cause.ranks.size(), kMaxRanks);
    std::copy_n(cause.ranks.begin(), record.rank_count, record.ranks);
    std::snprintf(record.text, sizeof(record.text), "%s", cause.what());
    uint32_t none = 0;
    first_failure_.compare_exchange_strong(none, config_.rank + 1);
    wake_sleepers();
  }
  return first_cause();
}

Failure Membership::blame_one(int rank, const std::string& deed) {
  return fail(blame(Kind::kPeer, "", {rank}, " " + deed + " in group '" + config_.name + "'"));
}

void Membership::reserve(Span span, int ranks) try {
  reserve_pages(span, ranks);
} catch (const std::runtime_error& error) {
  throw blame_one(config_.rank, "could not reserve " + std::to_string(span.size) +
                                    " bytes of shared memory (" + error.what() + ")");
}

void Membership::close() { closed_.store(true); }

Failure Membership::lose(const std::string& what, const std::vector<int>& gone) {
  // Ranks that left may only have reacted to a death.
  std::vector<int> dead;
  std::ranges::copy_if(gone, std::back_inserter(dead), [&](int rank) { return has_died(rank); });
  const std::string during = " while " + what + " on group '" + config_.name + "' needed it";
  return fail(dead.empty() ? blame(Kind::kPeer, "", gone, " had left" + during)
                           : blame(Kind::kPeer, "", dead, " died" + during));
}

Failure Membership::time_out(const std::string& what, const std::vector<int>& awaited) {
  char seconds[32];
  std::snprintf(seconds, sizeof(seconds), "%g", timeout().count());
  const std::string before = what + " on group '" + config_.name + "' timed out after " + seconds +
                             " s: rank " + std::to_string(config_.global_ranks[config_.rank]) +
                             " was waiting for ";
  return fail(blame(Kind::kTimeout, before, awaited, ""));
}

void Membership::throw_if_interrupted(const std::string& what, WaitHooks& hooks) {
  if (!hooks.interrupted()) return;
  fail(blame(Kind::kPeer, "", {config_.rank},
             " was interrupted in " + what + " on group '" + config_.name + "'"));
  throw Interrupted();
}

Failure Membership::first_cause() const {
  const uint32_t author = first_failure_.load(std::memory_order_acquire);
  const std::string group = "group '" + config_.name + "'";
  if (author == 0) return Failure(Kind::kOther, group + " has been destroyed");
  if (author > static_cast<uint32_t>(config_.size())) {
    return Failure(Kind::kOther, "the shared memory of " + group + " is corrupt");
  }
  const FailureRecord record = segment_.control(author - 1).failure;
  const bool known = record.kind <= static_cast<uint32_t>(Kind::kTimeout);
  return Failure(known ? static_cast<Kind>(record.kind) : Kind::kOther,
                 std::string(record.text, strnlen(record.text, sizeof(record.text))),
                 {record.ranks, record.ranks + std::min<uint32_t>(record.rank_count, kMaxRanks)});
}

Failure Membership::blame(Kind kind, const std::string& before, const std::vector<int>& ranks,
                          const std::string& after) const {
  constexpr size_t kMostNames = 8;
  std::vector<int> global;
  std::string names;
  for (const int rank : ranks) {
    global.push_back(config_.global_ranks[rank]);
    if (global.size() > kMostNames) continue;
    names += (names.empty() ? "rank " : ", rank ") + std::to_string(global.back());
  }
  if (global.size() > kMostNames) {
    names += " and " + std::to_string(global.size() - kMostNames) + " more";
  }
  return Failure(kind, before + names + after, global);
}

// A waiter that is only about to sleep misses this, and learns of the failure a tick later.
void Membership::wake_sleepers() {
  for (int rank = 0; rank < config_.size(); ++rank) {
    RankControl& peer = segment_.control(rank);
    if (peer.p2p_sleepers.load()) futex_wake_all(peer.doorbell);
    for (int lane = 0; lane < config_.tuning.lanes; ++lane) {
      LaneControl& control = peer.lanes[lane];
      if (!control.sleepers.load()) continue;
      for (Slot& slot : control.slots) futex_wake_all(slot.flag);
    }
  }
}

}  // namespace shm
