#include "ucx/sockets.h"

#include <dirent.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>
#include <optional>

namespace commbackend::ucx {
namespace {

std::vector<int> open_descriptors() {
  std::vector<int> descriptors;
  DIR* const folder = opendir("/proc/self/fd");
  if (!folder) return descriptors;
  while (const dirent* const entry = readdir(folder)) {
    if (entry->d_name[0] != '.') descriptors.push_back(std::atoi(entry->d_name));
  }
  closedir(folder);
  return descriptors;
}

int socket_option(int fd, int name) {
  int value = 0;
  socklen_t size = sizeof(value);
  getsockopt(fd, SOL_SOCKET, name, &value, &size);
  return value;
}

// `ask` is getsockname or getpeername.
std::optional<SocketAddress> address_of(int fd, decltype(&getsockname) ask) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } found{};
  socklen_t size = sizeof(found);
  if (ask(fd, &found.any, &size) != 0) return {};
  SocketAddress address{};
  if (found.any.sa_family == AF_INET) {
    std::memcpy(address.host.data(), &found.v4.sin_addr, sizeof(found.v4.sin_addr));
    address.port = found.v4.sin_port;
  } else if (found.any.sa_family == AF_INET6) {
    std::memcpy(address.host.data(), &found.v6.sin6_addr, sizeof(found.v6.sin6_addr));
    address.port = found.v6.sin6_port;
  } else {
    return {};
  }
  return address;
}

}  // namespace

std::set<SocketAddress> listening_addresses() {
  std::set<SocketAddress> addresses;
  for (const int fd : open_descriptors()) {
    if (!socket_option(fd, SO_ACCEPTCONN)) continue;
    if (const auto address = address_of(fd, getsockname)) addresses.insert(*address);
  }
  return addresses;
}

std::vector<int> sockets_at(const std::set<SocketAddress>& addresses) {
  std::vector<int> descriptors = open_descriptors();
  std::erase_if(descriptors, [&](int fd) {
    const auto is_listed = [&](auto ask) {
      const auto address = address_of(fd, ask);
      return address && addresses.contains(*address);
    };
    return socket_option(fd, SO_PROTOCOL) != IPPROTO_TCP ||
           !(is_listed(getsockname) || is_listed(getpeername));
  });
  return descriptors;
}

}  // namespace commbackend::ucx
