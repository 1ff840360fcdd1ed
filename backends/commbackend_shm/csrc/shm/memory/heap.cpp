#include "shm/memory/heap.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

namespace commbackend::shm {
namespace {

constexpr size_t kBlockUnit = 4 << 10;

// Never destroyed: a tensor can outlive them.
std::mutex& registry_mutex = *new std::mutex;
std::set<Heap*>& registry = *new std::set<Heap*>;

}  // namespace

Heap::Heap(std::shared_ptr<Mapping> memory, int rank)
    : mapping_(std::move(memory)), own_{mapping_->region(rank), mapping_->region_bytes()} {
  mapping_->leave_out_of_dumps();
  // Ranks allocate alike, so without the skew their tensors would share their cache sets.
  free_.emplace(skew_of(rank), own_.size);

  [[maybe_unused]] static const int once =
      pthread_atfork(copy_before_fork, drop_copies_in_parent, adopt_copies_in_child);
  const std::lock_guard lock(registry_mutex);
  registry.insert(this);
}

Heap::~Heap() {
  const std::lock_guard lock(registry_mutex);
  registry.erase(this);
  if (!inherited_) madvise(own_.data, own_.size, MADV_REMOVE);  // the peers may keep the file open
}

void Heap::copy_before_fork() {
  registry_mutex.lock();
  for (Heap* const heap : registry) {
    if (heap->inherited_) continue;
    const std::lock_guard lock(heap->mutex_);
    const auto& gaps = heap->free_;
    const bool ends_free = !gaps.empty() && gaps.rbegin()->second == heap->own_.size;
    const size_t used = ends_free ? gaps.rbegin()->first : heap->own_.size;
    if (used < kBlockUnit) continue;
    void* const copy = mmap(nullptr, used, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (copy == MAP_FAILED) continue;
    heap->fork_copy_ = {static_cast<byte*>(copy), used};
    size_t from = 0;
    const auto copy_up_to = [&](size_t end) {
      std::copy(heap->own_.data + from, heap->own_.data + end, heap->fork_copy_.data + from);
    };
    for (const auto& [start, end] : gaps) copy_up_to(start), from = end;
    if (!ends_free) copy_up_to(used);
  }
}

void Heap::drop_copies_in_parent() {
  for (Heap* const heap : registry) {
    if (const Span copy = std::exchange(heap->fork_copy_, {}); copy.size) {
      munmap(copy.data, copy.size);
    }
  }
  registry_mutex.unlock();
}

void Heap::adopt_copies_in_child() {
  for (Heap* const heap : registry) {
    if (std::exchange(heap->inherited_, true)) continue;
    // Where the copy is missing, a crash is better than values from after the fork.
    mprotect(heap->own_.data, heap->own_.size, PROT_NONE);
    if (const Span copy = std::exchange(heap->fork_copy_, {}); copy.size) {
      mremap(copy.data, copy.size, copy.size, MREMAP_MAYMOVE | MREMAP_FIXED, heap->own_.data);
    }
  }
  registry_mutex.unlock();
}

byte* Heap::allocate(size_t bytes) {
  if (inherited_ || !bytes || bytes > own_.size) return nullptr;
  bytes = round_up(bytes, kBlockUnit);
  const std::lock_guard lock(mutex_);
  const auto gap =
      std::ranges::find_if(free_, [&](auto gap) { return gap.second - gap.first >= bytes; });
  if (gap == free_.end()) return nullptr;
  const auto [start, end] = *gap;
  try {
    reserve_pages(own_.clip(start, bytes), mapping_->regions());
  } catch (const std::runtime_error&) {
    return nullptr;
  }
  free_.erase(gap);
  if (start + bytes < end) free_.emplace(start + bytes, end);
  return own_.data + start;
}

void Heap::free(byte* block, size_t bytes) {
  if (inherited_) return;
  size_t start = block - own_.data, end = start + round_up(bytes, kBlockUnit);
  const std::lock_guard lock(mutex_);
  if (const auto next = free_.extract(end)) end = next.mapped();
  const auto after = free_.lower_bound(start);
  if (after != free_.begin() && std::prev(after)->second == start) start = std::prev(after)->first;
  free_[start] = end;

  const size_t page = getpagesize(), first = round_up(start, page), last = end / page * page;
  if (first < last) madvise(own_.data + first, last - first, MADV_REMOVE);
}

}  // namespace commbackend::shm
