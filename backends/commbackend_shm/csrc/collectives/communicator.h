#pragma once

#include "collectives/queue.h"

namespace shm {

// A group, with the queue through which threads share it.
struct Communicator {
  Communicator(std::shared_ptr<Mapping> memory, Config config, std::shared_ptr<Heap> heap)
      : group(std::move(memory), std::move(config), heap), heap(heap) {}
  ~Communicator() { close(); }

  // Fails this rank's calls and ends its threads.
  void close() {
    group.membership().close();
    queue.close();
    group.p2p().close();
  }

  Group group;
  const std::shared_ptr<Heap> heap;
  CallQueue queue{group};
};

}  // namespace shm
