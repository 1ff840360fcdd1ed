// Staging for frames. The buffer that was freed last is used next, since it is still in the cache.
#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "base/types.h"
#include "kernels/copier.h"

namespace commbackend::ucx {

// One thread uses it and its buffers at a time. It must outlive them.
class BufferPool {
 public:
  struct GiveBack {
    BufferPool* pool;
    int size_class;
    void operator()(byte* data) const { pool->give_back(data, size_class); }
  };
  struct Buffer {
    std::unique_ptr<byte[], GiveBack> owner;  // null if the bytes are only borrowed
    Span span;
  };

  Buffer take(size_t bytes) {
    const int size_class = bytes <= capacity(0) ? 0 : std::bit_width(bytes - kHeadroom - 1);
    auto& spare = spare_[size_class];
    byte* const data = spare.empty() ? new byte[capacity(size_class)] : spare.back().release();
    if (!spare.empty()) {
      spare.pop_back();
      spare_bytes_ -= capacity(size_class);
    }
    return {{data, {this, size_class}}, {data, bytes}};
  }

  Buffer copy_of(Span bytes) {
    Buffer buffer = take(bytes.size);
    copy_now(buffer.span.data, bytes.data, bytes.size);
    return buffer;
  }

 private:
  // A class holds a power of two, and the headers that go with it.
  static constexpr size_t kHeadroom = 256;
  static constexpr size_t kMostSpareBytes = 16 << 20;

  static size_t capacity(int size_class) { return (size_t{1} << size_class) + kHeadroom; }

  void give_back(byte* data, int size_class) {
    std::unique_ptr<byte[]> owned(data);
    if (spare_bytes_ + capacity(size_class) > kMostSpareBytes) return;
    spare_bytes_ += capacity(size_class);
    spare_[size_class].push_back(std::move(owned));
  }

  std::vector<std::unique_ptr<byte[]>> spare_[64];
  size_t spare_bytes_ = 0;
};

using Buffer = BufferPool::Buffer;

}  // namespace commbackend::ucx
