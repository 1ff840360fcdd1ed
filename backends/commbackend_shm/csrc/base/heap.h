// Memory that a rank allocates alone, and that its peers can read where it lies.
//
// One sparse memory file has a region per rank, and every rank maps it all. A rank keeps the books
// of its region in private memory, so neither a peer nor a forked child can damage them. Pages are
// reserved as the region's used part grows, and stay for reuse until the heap's end.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/mapping.h"

namespace shm {

// Any thread may use it.
class Heap {
 public:
  // `memory` is a mapping of `fd`, which stays the caller's to close.
  Heap(std::shared_ptr<Mapping> memory, int fd, int rank);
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
  static void make_all_private();

  const std::shared_ptr<Mapping> mapping_;
  const Span own_;
  int fd_;                  // for a forked child's sake
  bool inherited_ = false;  // by a forked child

  std::mutex mutex_;
  std::map<size_t, size_t> free_;  // start to end, with no two touching
  size_t reserved_ = 0;
};

}  // namespace shm
