#pragma once

#include "calls/queue.h"

namespace commbackend {

// A transport, with the queue through which threads share it.
struct Communicator {
  explicit Communicator(std::unique_ptr<Transport> owned) : transport(std::move(owned)) {}
  ~Communicator() { close(); }

  // Fails this rank's calls and ends its threads.
  void close() {
    health.close();
    queue.close();
    transport->close();
  }

  const std::unique_ptr<Transport> transport;
  Health& health = transport->health();
  Messenger& messenger = transport->messenger();
  CallQueue queue{*transport};
};

}  // namespace commbackend
