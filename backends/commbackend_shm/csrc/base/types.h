// The vocabulary of the core: type codes, and runs of bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace commbackend {

using std::byte;
using std::size_t;

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

struct DTypeInfo {
  const char* name;  // torch's
  size_t bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"bool", 1},     {"uint8", 1},   {"uint16", 2},  {"uint32", 4},    {"uint64", 8},
    {"int8", 1},     {"int16", 2},   {"int32", 4},   {"int64", 8},     {"float16", 2},
    {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16},
};
inline constexpr size_t kDTypeCount = sizeof(kDTypes) / sizeof(kDTypes[0]);

constexpr size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kAnd, kOr, kXor };

inline constexpr const char* kReduceOpNames[] = {"SUM", "AVG",  "PRODUCT", "MIN",
                                                 "MAX", "BAND", "BOR",     "BXOR"};
inline constexpr size_t kReduceOpCount = sizeof(kReduceOpNames) / sizeof(kReduceOpNames[0]);

struct Span {
  byte* data = nullptr;
  size_t size = 0;

  // What there is of the `length` bytes from `offset`.
  constexpr Span clip(size_t offset, size_t length) const {
    if (offset >= size) return {};
    return {data + offset, length < size - offset ? length : size - offset};
  }
  bool overlaps(Span other) const {
    return size && other.size && data < other.data + other.size && other.data < data + size;
  }
};

inline constexpr size_t kLineBytes = 64;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace commbackend
