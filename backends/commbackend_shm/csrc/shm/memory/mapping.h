#pragma once

#include "base/types.h"

namespace commbackend::shm {

// Added to each rank's address. Inputs that all began on a page's boundary would fall into the same
// sets of a reducer's caches, and evict each other. Three lines a rank visit all 64 sets in turn.
inline constexpr size_t kSkewPeriod = 4 << 10;
constexpr size_t skew_of(int rank) { return rank * 3 * kLineBytes % kSkewPeriod; }

// A nameless file of zeros whose size is sealed. The caller closes it. It has ordinary pages: huge
// ones gained only a few percent, and so did `process_vm_readv` in place of staging.
int create_memory_file(size_t bytes, const char* name = "commbackend");

// Gives the pages of a sparse memory file that `span` touches their memory, so that no access can
// fault. Throws if that would wake an OOM killer, supposing that `ranks` do the same at once.
void reserve_pages(Span span, int ranks = 1);

// A shared mapping of a memory file that holds one equal region per rank.
class Mapping {
 public:
  // Throws unless the file is large enough and sealed against shrinking, so no access can fault.
  Mapping(int fd, int regions, size_t region_bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  byte* region(int rank) const { return base_ + rank * region_bytes_; }
  int regions() const { return regions_; }
  size_t region_bytes() const { return region_bytes_; }

  // Keeps a forked child, such as a data loader, from holding the memory after the group's end.
  void hide_from_children();
  // Dumping a sparse file's core would allocate all its pages.
  void leave_out_of_dumps();

 private:
  int regions_;
  size_t region_bytes_, total_bytes_;
  byte* base_;
};

}  // namespace commbackend::shm
