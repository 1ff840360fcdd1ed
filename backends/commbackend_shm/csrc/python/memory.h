// Shared memory as Python holds it.
#pragma once

#include <nanobind/nanobind.h>

#include "base/heap.h"

namespace shm {

struct PyMapping {
  std::shared_ptr<Mapping> memory;
};

struct PyHeap {
  std::shared_ptr<Heap> heap;
};

// An allocation, which Python sees as a writable buffer. It keeps its heap alive.
class HeapBlock {
 public:
  HeapBlock(std::shared_ptr<Heap> heap, Span span) : heap_(std::move(heap)), span_(span) {}
  HeapBlock(HeapBlock&&) = default;
  ~HeapBlock() {
    if (heap_) heap_->free(span_.data, span_.size);
  }

  Span span() const { return span_; }

 private:
  std::shared_ptr<Heap> heap_;
  Span span_;
};

void bind_memory(nanobind::module_& module);

}  // namespace shm
