// Collects the copies between two rounds of flags, and makes them side by side.
//
// One copy at a time leaves a core waiting on one thing at a time: main memory, a peer's cache, or
// its own write buffers. Side by side, those waits overlap. Data that is already near the core
// gains nothing from that, and the C library's copy is the fastest for it.
#pragma once

#include <cstring>

#include "kernels/kernels.h"

namespace commbackend {

inline void copy_now(byte* out, const byte* in, size_t bytes) {
  if (bytes) std::memcpy(out, in, bytes);  // an empty tensor's pointer is null
}

// With x86's string instruction, which need not fetch the lines that it overwrites. Whether memcpy
// uses it is up to the C library. The thread sanitizer would not see it.
inline void copy_string(byte* out, const byte* in, size_t bytes) {
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
  asm volatile("rep movsb" : "+D"(out), "+S"(in), "+c"(bytes) : : "memory");
#else
  copy_now(out, in, bytes);
#endif
}

class Copier {
 public:
  explicit Copier(const Kernels& kernels) : kernels_(&kernels) {}

  // The copies between two flushes can overlap only as `Kernels::copy_together` allows.
  void add(const Copy& copy) {
    const bool plain = copy.bytes < kLeastBytes || !(copy.cold || copy.past_cache || copy.claims);
    if (plain && !count_) return copy_now(copy.out, copy.in, copy.bytes);
    if (!copy.bytes) return;
    copies_[count_++] = copy;
    if (count_ == kMostCopies) flush();
  }

  void flush() {
    if (count_) kernels_->copy_together(copies_, count_);
    count_ = 0;
  }

 private:
  static constexpr size_t kLeastBytes = 4 << 10;
  static constexpr int kMostCopies = 6;

  const Kernels* kernels_;
  Copy copies_[kMostCopies];
  int count_ = 0;
};

}  // namespace commbackend
