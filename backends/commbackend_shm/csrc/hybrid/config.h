// Which ranks share a host, and the sizes that decide what is sent.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "base/types.h"

namespace commbackend::hybrid {

// The group's ranks by host, as one of them sees it. A rank's position is its index on its host.
//
// A rail is a group with one rank of each host. There are as many rails as the largest host has
// ranks, so on a smaller host a rank carries several.
class Hosts {
 public:
  Hosts(std::vector<std::vector<int>> members, int rank) : members_(std::move(members)) {
    for (const std::vector<int>& ranks : members_) {
      if (ranks.empty()) throw std::invalid_argument("a host has no ranks");
      places_.resize(places_.size() + ranks.size());
      rails_ = std::max<int>(rails_, ranks.size());
      fewest_ = std::min<int>(fewest_, ranks.size());
    }
    for (int host = 0; host < count(); ++host) {
      for (int position = 0; const int member : members_[host]) {
        places_.at(member) = {host, position++};
      }
    }
    own_ = places_.at(rank);
  }

  int count() const { return static_cast<int>(members_.size()); }
  int ranks() const { return static_cast<int>(places_.size()); }
  std::vector<int> everyone() const {
    std::vector<int> all(ranks());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  const std::vector<int>& members(int host) const { return members_[host]; }
  int host_of(int rank) const { return places_[rank].host; }
  int position_of(int rank) const { return places_[rank].position; }

  int own_position() const { return own_.position; }
  // The ranks of this host, this one among them.
  const std::vector<int>& neighbours() const { return members_[own_.host]; }
  bool is_neighbour(int rank) const { return host_of(rank) == own_.host; }

  int rails() const { return rails_; }
  int most_rails_per_rank() const { return (rails_ + fewest_ - 1) / fewest_; }
  int carrier_rank(int rail, int host) const {
    return members_[host][rail % members_[host].size()];
  }
  // A rail's ranks, by host.
  std::vector<int> carriers(int rail) const {
    std::vector<int> ranks;
    for (int host = 0; host < count(); ++host) ranks.push_back(carrier_rank(rail, host));
    return ranks;
  }
  // The position of the neighbour that carries a rail.
  int carrier_of(int rail) const { return rail % neighbours().size(); }
  bool carries(int rail) const { return carrier_of(rail) == own_.position; }

 private:
  struct Place {
    int host, position;
  };

  std::vector<std::vector<int>> members_;
  std::vector<Place> places_;  // by rank
  Place own_;
  int rails_ = 0, fewest_ = INT32_MAX;
};

// Every member of a group must have the same tuning. The last two are multiples of `kLineBytes`.
struct Tuning {
  bool reproducible = false;
  // A call rides in its opening if the inputs of all ranks together are no larger.
  size_t small_bytes = 64 << 10;
  // What a rank stages in one step of a large call.
  size_t row_bytes = 1 << 20;
  // A shorter slice costs more as a message of its own than it gains by having a rail to itself.
  size_t least_slice_bytes = 32 << 10;

  // In a large group the rows grow, so that a step still has a fair message for each rank.
  static Tuning for_hosts(const Hosts& hosts, bool reproducible) {
    Tuning tuning{reproducible};
    const size_t parts = hosts.count() * hosts.rails();
    tuning.row_bytes =
        std::clamp<size_t>(parts * tuning.least_slice_bytes, tuning.row_bytes, 8 << 20);
    tuning.row_bytes = std::max(tuning.row_bytes, parts * kLineBytes);
    return tuning;
  }
};

}  // namespace commbackend::hybrid
