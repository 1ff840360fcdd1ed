// Finds UCX's TCP sockets among the process's descriptors.
//
// A peer learns of this process's death when its sockets close. UCX lets child processes inherit
// them, so a data loader would keep a dead rank's connections open. UCX does not say which sockets
// are its own, but each has a worker's listening address at one of its ends.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <set>
#include <vector>

namespace commbackend::ucx {

struct SocketAddress {
  std::array<uint8_t, 16> host;
  uint16_t port;

  auto operator<=>(const SocketAddress&) const = default;
};

// Where this process listens.
std::set<SocketAddress> listening_addresses();

// The descriptors with one of these addresses at either end.
std::vector<int> sockets_at(const std::set<SocketAddress>& addresses);

}  // namespace commbackend::ucx
