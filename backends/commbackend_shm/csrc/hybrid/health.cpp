#include "hybrid/health.h"

#include "calls/mismatch.h"

namespace commbackend::hybrid {

HybridHealth::Part::Part(HybridHealth& whole, Transport& transport,
                         const std::vector<int>& group_ranks)
    : whole(whole),
      health(transport.health()),
      group_ranks(group_ranks),
      own_ranks(whole.config_.size(), -1) {
  for (int own = 0; const int rank : group_ranks) own_ranks[rank] = own++;
}

std::vector<int> HybridHealth::Part::in_group(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = group_ranks[rank];
  return ranks;
}

HybridHealth::HybridHealth(Components& components, const Hosts& hosts, const GroupConfig& config)
    : Health(config), components_(components) {
  parts_.emplace_back(*this, components.host, hosts.neighbours());
  parts_.emplace_back(*this, components.network, hosts.everyone());
  parts_.emplace_back(*this, *components.direct, hosts.everyone());
  for (const Rail& rail : components.rails) {
    parts_.emplace_back(*this, *rail.transport, hosts.carriers(rail.index));
  }
  set_timeout(components.network.health().timeout());
}

void HybridHealth::watch_components() {
  for (Part& part : parts_) part.health.set_owner(&part);
  for (Part& part : parts_) {
    try {
      part.health.throw_if_failed();
    } catch (const Failure& failure) {
      record(failure);
    }
  }
}

bool HybridHealth::has_died(int rank) const {
  return std::ranges::any_of(parts_, [&](const Part& part) {
    return part.own_ranks[rank] >= 0 && part.health.has_died(part.own_ranks[rank]);
  });
}

void HybridHealth::close() {
  Health::close();
  for (Part& part : parts_) part.health.close();
}

void HybridHealth::set_timeout(std::chrono::duration<double> timeout) {
  Health::set_timeout(timeout);
  for (Part& part : parts_) part.health.set_timeout(timeout);
}

std::vector<Waits::Wait> HybridHealth::list_waits() const {
  std::vector<Waits::Wait> all = Health::list_waits();
  for (const Part& part : parts_) {
    for (const auto& [call, since, awaited] : part.health.list_waits()) {
      all.push_back({call, since, part.in_group(awaited)});
    }
  }
  return all;
}

Clock::duration HybridHealth::time_waited() const {
  Clock::duration total{};
  for (const Part& part : parts_) total += part.health.time_waited();
  return total;
}

// Any number of threads can be here at once. A part that fails calls it again, but only once.
void HybridHealth::record(const Failure& failure) {
  const Failure first = components_.host.health().fail(failure);
  if (!has_failed()) return;  // it has been closed
  for (Part& part : parts_) part.health.fail(first);
}

Failure HybridHealth::adopt(const Failure& failure) {
  record(failure);
  components_.network.abandon();
  return fail(failure);
}

void HybridHealth::check_for_interrupt(WaitHooks& hooks) {
  // Looking takes the GIL, so it is rare.
  const auto now = Clock::now();
  Deadline& next = running_->next_interrupt_check;
  if (next && now < *next) return;
  if (!std::exchange(next, now + 5 * kTick)) return;
  const auto& [header, number, skipped_calls] = running_->call;
  throw_if_interrupted("call " + std::to_string(number) + ", " + describe(header, config_) + ",",
                       hooks);
}

void HybridHealth::check(Clock::time_point since, const std::vector<int>& awaited,
                         std::vector<int> gone, WaitHooks& hooks) {
  throw_if_failed();
  const std::vector<int> silent = silent_ranks(since);
  // A rank that has died may have done its part first. The rank that still needs it will say so,
  // unless that one is late itself.
  if (gone.empty() && Clock::now() - since > std::chrono::seconds(1)) {
    for (int rank = 0; rank < config_.size(); ++rank) {
      if (rank != config_.rank && has_died(rank)) gone.push_back(rank);
    }
  }
  std::vector<int> blamed = silent;
  if (!needs_everyone_) {
    std::erase_if(blamed, [&](int rank) { return !std::ranges::count(awaited, rank); });
  }
  if (blamed.empty()) blamed = silent.empty() ? awaited : silent;
  check_collective(running_->call, since, blamed, gone, running_->listing, hooks);
}

// It also says that this rank is waiting.
std::vector<int> HybridHealth::silent_ranks(Clock::time_point since) {
  const std::lock_guard lock(*components_.network.worker());
  ucx::Links& links = components_.network.links();
  links.say_waiting(running_->call.number, since);
  std::vector<int> silent;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (rank != config_.rank && !links.is_waiting(rank, running_->call.number)) {
      silent.push_back(rank);
    }
  }
  return silent;
}

}  // namespace commbackend::hybrid
