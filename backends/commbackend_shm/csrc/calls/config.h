#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace commbackend {

// What every transport is told about its group. It does not change once the transport exists.
struct GroupConfig {
  int rank = 0;
  std::vector<int> global_ranks;  // the members, as messages name them
  std::string name;
  std::chrono::duration<double> timeout{60};  // the first value of `Health::timeout`
  bool crowded = false;                       // the ranks outnumber their cores
  std::vector<int> cpus = {};  // where its threads may run; with none, wherever their starter may
  double cores = 1;            // this rank's share of them

  int size() const { return static_cast<int>(global_ranks.size()); }
  // As in "rank 3", with the global rank.
  std::string name_of(int rank) const { return "rank " + std::to_string(global_ranks[rank]); }
};

}  // namespace commbackend
