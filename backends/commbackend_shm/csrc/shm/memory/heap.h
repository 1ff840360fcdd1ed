// Memory that a rank allocates alone, and that its peers can read where it lies.
//
// One sparse memory file has a region per rank, and every rank maps it all. A rank keeps the books
// of its region in private memory, so neither a peer nor a forked child can damage them. A block's
// pages are reserved when it is allocated, and go back to the system when it is freed.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "shm/memory/mapping.h"

namespace commbackend::shm {

// Any thread may use it.
class Heap {
 public:
  Heap(std::shared_ptr<Mapping> memory, int rank);
  ~Heap();

  // Null if there is no room, in the region or on the host.
  byte* allocate(size_t bytes);
  void free(byte* block, size_t bytes);

  // Where `span` lies in this rank's region, if it does.
  std::optional<uint64_t> offset_of(Span span) const {
    const size_t offset =
        reinterpret_cast<uintptr_t>(span.data) - reinterpret_cast<uintptr_t>(own_.data);
    return offset < own_.size && span.size <= own_.size - offset ? std::optional(offset)
                                                                 : std::nullopt;
  }
  // A rank's region from `offset` on, which is empty if that lies beyond it.
  Span at(int rank, uint64_t offset) const {
    return Span{mapping_->region(rank), own_.size}.clip(offset, own_.size);
  }

 private:
  // A forked child must see its tensors as they were at the fork, and shared pages would go on
  // changing. So the parent copies the blocks that are in use, and the child maps the copy in
  // place.
  static void copy_before_fork();
  static void drop_copies_in_parent();
  static void adopt_copies_in_child();

  const std::shared_ptr<Mapping> mapping_;
  const Span own_;
  bool inherited_ = false;  // by a forked child
  Span fork_copy_;          // of the region, up to the end of its last block

  std::mutex mutex_;
  std::map<size_t, size_t> free_;  // start to end, with no two touching
};

}  // namespace commbackend::shm
