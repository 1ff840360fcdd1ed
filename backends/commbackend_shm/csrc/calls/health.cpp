#include "calls/health.h"

#include <cstdio>

#include "calls/mismatch.h"

namespace commbackend {

using Kind = Failure::Kind;

Failure Health::fail(const Failure& failure) {
  std::unique_lock lock(record_mutex_);
  if (!healthy()) return cause();
  record(failure);
  lock.unlock();
  if (Owner* const owner = owner_.load()) owner->part_failed(failure);
  return cause();
}

Failure Health::blame_one(int rank, const std::string& deed) {
  return fail(blame(Kind::kPeer, "", {rank}, " " + deed + " in group '" + config_.name + "'"));
}

Failure Health::lose(const std::string& what, const std::vector<int>& gone) {
  // Ranks that left may only have reacted to a death.
  std::vector<int> dead;
  std::ranges::copy_if(gone, std::back_inserter(dead), [&](int rank) { return has_died(rank); });
  const std::string during = " while " + what + " on group '" + config_.name + "' needed it";
  return fail(dead.empty() ? blame(Kind::kPeer, "", gone, " had left" + during)
                           : blame(Kind::kPeer, "", dead, " died" + during));
}

Failure Health::time_out(const std::string& what, const std::vector<int>& awaited) {
  char seconds[32];
  std::snprintf(seconds, sizeof(seconds), "%g", timeout().count());
  const std::string before = what + " on group '" + config_.name + "' timed out after " + seconds +
                             " s: " + config_.name_of(config_.rank) + " was waiting for ";
  return fail(blame(Kind::kTimeout, before, awaited, ""));
}

void Health::throw_if_interrupted(const std::string& what, WaitHooks& hooks) {
  if (!hooks.interrupted()) return;
  fail(blame(Kind::kPeer, "", {config_.rank},
             " was interrupted in " + what + " on group '" + config_.name + "'"));
  throw Interrupted();
}

void Health::check_collective(const NumberedCall& call, Clock::time_point since,
                              const std::vector<int>& awaited, const std::vector<int>& gone,
                              Waits::Listing& listing, WaitHooks& hooks) {
  if (Owner* const owner = owner_.load()) return owner->check_part(since, awaited, gone, hooks);
  const std::string described = describe(call.header, config_);
  const std::string what = "call " + std::to_string(call.number) + ", " + described + ",";
  listing.update({described, since, awaited});
  throw_if_interrupted(what, hooks);
  if (!gone.empty()) throw lose(what, gone);
  if (Clock::now() - since > timeout()) throw time_out(what, awaited);
}

Failure Health::cause() const {
  if (has_failed()) return first_failure();
  return Failure(Kind::kOther, "group '" + config_.name + "' has been destroyed");
}

Failure Health::blame(Kind kind, const std::string& before, const std::vector<int>& ranks,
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

}  // namespace commbackend
