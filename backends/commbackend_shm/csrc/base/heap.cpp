#include "base/heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

namespace shm {
namespace {

constexpr size_t kBlockUnit = 4 << 10, kGrowthUnit = 1 << 20;

// Never destroyed: a tensor can outlive them.
std::mutex& registry_mutex = *new std::mutex;
std::set<Heap*>& registry = *new std::set<Heap*>;

}  // namespace

Heap::Heap(std::shared_ptr<Mapping> memory, int fd, int rank)
    : mapping_(std::move(memory)),
      own_{mapping_->region(rank), mapping_->region_bytes()},
      fd_(fcntl(fd, F_DUPFD_CLOEXEC, 0)) {
  if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "dup");
  mapping_->leave_out_of_dumps();
  // Ranks allocate alike, so without the skew their tensors would share their cache sets.
  free_.emplace(skew_of(rank), own_.size);

  [[maybe_unused]] static const int once = pthread_atfork(
      [] { registry_mutex.lock(); }, [] { registry_mutex.unlock(); }, make_all_private);
  const std::lock_guard lock(registry_mutex);
  registry.insert(this);
}

Heap::~Heap() {
  const std::lock_guard lock(registry_mutex);
  registry.erase(this);
  if (inherited_) return;
  if (reserved_) madvise(own_.data, reserved_, MADV_REMOVE);  // the peers may keep the file open
  close(fd_);
}

// A forked child can still read its tensors, but what it writes is its own.
void Heap::make_all_private() {
  for (Heap* const heap : registry) {
    if (std::exchange(heap->inherited_, true)) continue;
    const Span own = heap->own_;
    if (heap->reserved_ && mmap(own.data, heap->reserved_, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, heap->fd_,
                                own.data - heap->mapping_->region(0)) == MAP_FAILED) {
      mprotect(own.data, own.size, PROT_READ);
    }
    close(heap->fd_);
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
  if (start + bytes > reserved_) {
    const Span more = own_.clip(reserved_, round_up(start + bytes, kGrowthUnit) - reserved_);
    try {
      reserve_pages(more, mapping_->regions());
    } catch (const std::runtime_error&) {
      return nullptr;
    }
    reserved_ += more.size;
  }
  free_.erase(gap);
  if (start + bytes < end) free_.emplace(start + bytes, end);
  return own_.data + start;
}

void Heap::free(byte* block, size_t bytes) {
  if (inherited_) return;
  const size_t start = block - own_.data;
  size_t end = start + round_up(bytes, kBlockUnit);
  const std::lock_guard lock(mutex_);
  if (const auto next = free_.extract(end)) end = next.mapped();
  const auto after = free_.lower_bound(start);
  if (after != free_.begin() && std::prev(after)->second == start) {
    std::prev(after)->second = end;
  } else {
    free_.emplace(start, end);
  }
}

}  // namespace shm
