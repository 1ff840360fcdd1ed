// This file is compiled once per instruction set. All that it instantiates has internal linkage, so
// the linker cannot hand one level's code to a caller of another: keep library templates out of it.
#include "kernels/kernels.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace commbackend {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
constexpr const char* kLevel = "avx512";
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
constexpr const char* kLevel = "avx2";
#else
constexpr size_t kVectorBytes = 16;  // SSE2 or NEON
constexpr const char* kLevel = "baseline";
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::type;
using Floats = Vector<float>;
using Bits = Vector<uint32_t>;

template <class T>
T load(const byte* in) {
  T value;
  if constexpr (requires { value.second; }) {
    using Half = decltype(value.first);
    value = {load<Half>(in), load<Half>(in + sizeof(Half))};
  } else {
    std::memcpy(&value, in, sizeof(T));
  }
  return value;
}

template <class T>
void store(byte* out, T value) {
  if constexpr (requires { value.second; }) {  // by halves, or it would go by way of the stack
    store(out, value.first);
    store(out + sizeof(value.first), value.second);
  } else {
    std::memcpy(out, &value, sizeof(T));
  }
}

// How far ahead of a loop its lines are asked for.
constexpr size_t kAheadBytes = 4 << 10;

enum Intent { kToRead, kToWrite };

// The address need not be valid.
template <Intent intent>
[[gnu::always_inline]] inline void fetch(const byte* base, size_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), intent);
}

// For lines that a peer holds: it starts at once, and takes none past the end.
[[gnu::always_inline]] inline void fetch_first_lines(const byte* lines, size_t bytes) {
  for (size_t at = 0; at < bytes && at < kAheadBytes; at += kLineBytes) fetch<kToWrite>(lines, at);
}
[[gnu::always_inline]] inline void fetch_later_line(const byte* lines, size_t at, size_t bytes) {
  if (at + kAheadBytes < bytes) fetch<kToWrite>(lines, at + kAheadBytes);
}

// While it lives, arithmetic keeps denormals and rounds to nearest, whatever the thread has set, as
// `torch.set_flush_denormal` does. Otherwise the ranks' results could differ.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ & kUnusual) set(saved_ & ~kUnusual);
  }
  ~DefaultFloatMode() {
    if (saved_ & kUnusual) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint32_t kUnusual = 0xe040;  // FTZ, the rounding mode and DAZ
  static uint32_t get() { return _mm_getcsr(); }
  static void set(uint32_t mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }
#elif defined(__aarch64__)
  static constexpr uint32_t kUnusual = 0x1c80000;  // FZ, the rounding mode and FZ16
  static uint32_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
  static constexpr uint32_t kUnusual = 0;
  static uint32_t get() { return 0; }
  static void set(uint32_t) {}
#endif

  const uint32_t saved_ = get();
};

// A format turns one vector of stored elements into the form that arithmetic uses, and back.

template <class T>
struct Plain {
  using Scalar = T;
  using Stored = Bits;
  static Vector<T> widen(Bits stored) { return Vector<T>(stored); }
  static Bits narrow(Vector<T> value) { return Bits(value); }
};

struct FloatPair {
  Floats first, second;
};

// The even and the odd elements are the two halves of each 32-bit word, so no shuffle is needed.
struct BFloat16 {
  using Scalar = float;
  using Stored = Bits;
  static FloatPair widen(Bits stored) {
    return {Floats(stored << 16), Floats(stored & 0xffff0000)};
  }
  static Bits narrow(FloatPair value) {
    return round(value.first) >> 16 | (round(value.second) & 0xffff0000);
  }
  // To nearest even. A NaN here came from a bfloat16 or is the default one, so its low half is
  // zero and nothing carries out of it.
  static Bits round(Floats value) { return Bits(value) + 0x7fff + (Bits(value) >> 16 & 1); }
};

struct Float16 {
  using Scalar = float;
#if defined(__AVX512F__)
  struct Stored {
    __m256i first, second;
  };
  static FloatPair widen(Stored in) {
    return {_mm512_maskz_cvtph_ps(0xffff, in.first), _mm512_maskz_cvtph_ps(0xffff, in.second)};
  }
  static Stored narrow(FloatPair value) {
    return {_mm512_maskz_cvtps_ph(0xffff, value.first, _MM_FROUND_TO_NEAREST_INT),
            _mm512_maskz_cvtps_ph(0xffff, value.second, _MM_FROUND_TO_NEAREST_INT)};
  }
#elif defined(__F16C__)
  struct Stored {
    __m128i first, second;
  };
  static FloatPair widen(Stored in) {
    return {_mm256_cvtph_ps(in.first), _mm256_cvtph_ps(in.second)};
  }
  static Stored narrow(FloatPair value) {
    return {_mm256_cvtps_ph(value.first, _MM_FROUND_TO_NEAREST_INT),
            _mm256_cvtps_ph(value.second, _MM_FROUND_TO_NEAREST_INT)};
  }
#else
  using Stored = Bits;
  static FloatPair widen(Bits stored) { return {decode(stored & 0xffff), decode(stored >> 16)}; }
  static Bits narrow(FloatPair value) { return encode(value.first) | encode(value.second) << 16; }

  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = kBiasGap + (1 << 23);

  static Floats decode(Bits half) {
    const Bits magnitude = half & 0x7fff, rebiased = (magnitude << 13) + kBiasGap;
    // A subnormal is read with a leading one, which is then taken off again.
    const Bits subnormal = Bits(Floats(rebiased + (1 << 23)) - 0x1p-14f);
    const Bits finite = magnitude < 0x400 ? subnormal : rebiased;
    return Floats((magnitude >= 0x7c00 ? rebiased + kBiasGap : finite) | (half & 0x8000) << 16);
  }
  static Bits encode(Floats value) {
    const Bits magnitude = Bits(value) & 0x7fffffff;
    const Bits normal = (magnitude - kBiasGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Next to 0.5, a float's last place is a subnormal half's, so the addition does the rounding.
    const Bits subnormal = Bits(Floats(magnitude) + 0.5f) & 0x7ff;
    const Bits finite = magnitude < kSmallestNormal ? subnormal : normal;
    const Bits beyond = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
    return (magnitude >= 0x47800000 ? beyond : finite) | (Bits(value) >> 16 & 0x8000);
  }
#endif
};

template <ReduceOp op, class V>
V combine(V a, V b) {
  using enum ReduceOp;
  if constexpr (op == kSum || op == kAvg) return a + b;
  if constexpr (op == kProduct) return a * b;
  if constexpr (op == kMin) return (a < b) | (a != a) ? a : b;  // a NaN on either side wins
  if constexpr (op == kMax) return (a > b) | (a != a) ? a : b;
  if constexpr (op == kAnd) return a & b;
  if constexpr (op == kOr) return a | b;
  if constexpr (op == kXor) return a ^ b;
}

template <ReduceOp op>
FloatPair combine(FloatPair a, FloatPair b) {
  return {combine<op>(a.first, b.first), combine<op>(a.second, b.second)};
}

FloatPair operator/(FloatPair value, float divisor) {
  return {value.first / divisor, value.second / divisor};
}

template <class Format, ReduceOp op>
[[gnu::always_inline]] inline auto finish(auto total, int count) {
  if constexpr (op == ReduceOp::kAvg) total = total / static_cast<typename Format::Scalar>(count);
  return Format::narrow(total);
}

// One output vector, from `read(input)` of each input.
template <class Format, ReduceOp op, class Read>
[[gnu::always_inline]] inline auto fold(int count, Read read) {
  auto total = Format::widen(read(0));
  for (int input = 1; input < count; ++input)
    total = combine<op>(total, Format::widen(read(input)));
  return finish<Format, op>(total, count);
}

// Reduces `kVectors` of each input, from `at` on. The totals stay in registers, and do not wait for
// each other.
template <class Format, ReduceOp op, int kVectors>
[[gnu::always_inline]] inline void fold_block(const byte* const* inputs, int count, size_t at,
                                              auto emit) {
  decltype(Format::widen(typename Format::Stored{})) totals[kVectors];
  const auto each_vector_of = [&](const byte* input, auto action) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int index = 0; index < kVectors; ++index) {
      const size_t offset = at + index * kVectorBytes;
      // The hardware's prefetcher follows only so many streams.
      if (index * kVectorBytes % kLineBytes == 0) fetch<kToRead>(input, offset + 8 * kLineBytes);
      action(totals[index], Format::widen(load<typename Format::Stored>(input + offset)));
    }
  };
  each_vector_of(inputs[0], [](auto& total, auto next) { total = next; });
  for (int input = 1; input < count; ++input) {
    each_vector_of(inputs[input], [](auto& total, auto next) { total = combine<op>(total, next); });
  }
#pragma GCC unroll 8
  for (int index = 0; index < kVectors; ++index) {
    emit(at + index * kVectorBytes, finish<Format, op>(totals[index], count));
  }
}

// The last `bytes` of a run, which are less than a vector.
#if defined(__AVX512F__)
template <class T>
T load_some(const byte* in, size_t bytes) {
  const __m512i value = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, in);
  return load<T>(reinterpret_cast<const byte*>(&value));
}
void store_some(byte* out, auto value, size_t bytes) {
  _mm512_mask_storeu_epi8(out, (uint64_t{1} << bytes) - 1, __builtin_bit_cast(__m512i, value));
}
#else
template <class T>
T load_some(const byte* in, size_t bytes) {
  T padded{};
  std::memcpy(&padded, in, bytes);
  return padded;
}
void store_some(byte* out, auto value, size_t bytes) { std::memcpy(out, &value, bytes); }
#endif

template <class Format, ReduceOp op>
void reduce_vectors(byte* out, byte* also, const byte* const* inputs, int count, size_t bytes,
                    Prefetch prefetch) {
  using Stored = typename Format::Stored;
  const DefaultFloatMode mode;
  size_t at = 0;
  const auto emit = [&](size_t offset, Stored result) {
    store(out + offset, result);
    if (also) store(also + offset, result);
  };
  if (count == 2) {
    const byte* const pair[] = {inputs[0], inputs[1]};
    const byte* const own = pair[pair[0] == also];
    const bool fetches_also = also && prefetch.also;
    if (fetches_also) fetch_first_lines(also, bytes);
    for (; at + kLineBytes <= bytes; at += kLineBytes) {
      if (fetches_also) fetch_later_line(also, at, bytes);
      if (prefetch.cold) {
        fetch<kToRead>(own, at + kAheadBytes);
        if (out != own) fetch<kToWrite>(out, at + kAheadBytes);
      }
#pragma GCC unroll 4
      for (size_t step = 0; step < kLineBytes; step += kVectorBytes) {
        const size_t offset = at + step;
        emit(offset, fold<Format, op>(2, [&](int i) { return load<Stored>(pair[i] + offset); }));
      }
    }
  } else {
    constexpr int kVectors = 4 * kVectorBytes / sizeof(Format::widen(typename Format::Stored{}));
    for (; at + kVectors * kVectorBytes <= bytes; at += kVectors * kVectorBytes) {
      fold_block<Format, op, kVectors>(inputs, count, at, emit);
    }
  }
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    emit(at, fold<Format, op>(count, [&](int i) { return load<Stored>(inputs[i] + at); }));
  }
  if (const size_t rest = bytes - at) {
    const Stored result =
        fold<Format, op>(count, [&](int i) { return load_some<Stored>(inputs[i] + at, rest); });
    store_some(out + at, result, rest);
    if (also) store_some(also + at, result, rest);
  }
}

// The ops that have no vector form. `Fold` makes one element from `read(input)` of each input.
template <class Fold>
void reduce_elements(byte* out, byte* also, const byte* const* inputs, int count, size_t bytes,
                     Prefetch) {
  using T = typename Fold::Element;
  const DefaultFloatMode mode;
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    const T result = Fold::of(count, [&](int i) { return load<T>(inputs[i] + at); });
    store(out + at, result);
    if (also) store(also + at, result);
  }
}

template <class T, class Wide>
struct IntegerAverage {
  using Element = T;
  static T of(int count, auto read) {
    Wide total = 0;
    for (int input = 0; input < count; ++input) total += read(input);
    return static_cast<T>(total / count);
  }
};

template <class T>
struct ComplexProduct {
  struct Element {
    T real, imag;
  };
  static Element of(int count, auto read) {
    Element total = read(0);
    for (int input = 1; input < count; ++input) {
      const Element next = read(input);
      total = {total.real * next.real - total.imag * next.imag,
               total.real * next.imag + total.imag * next.real};
    }
    return total;
  }
};

using enum ReduceOp;

template <class Format>
Reducer float_reducer(ReduceOp op) {
  switch (op) {
    case kSum:
      return reduce_vectors<Format, kSum>;
    case kAvg:
      return reduce_vectors<Format, kAvg>;
    case kProduct:
      return reduce_vectors<Format, kProduct>;
    case kMin:
      return reduce_vectors<Format, kMin>;
    case kMax:
      return reduce_vectors<Format, kMax>;
    default:
      return nullptr;
  }
}

template <class T>
Reducer complex_reducer(ReduceOp op) {
  if (op == kProduct) return reduce_elements<ComplexProduct<T>>;
  return op == kSum || op == kAvg ? float_reducer<Plain<T>>(op) : nullptr;
}

// Sums and products wrap around, which only unsigned arithmetic may do.
template <class T, class Unsigned, class Wide>
Reducer integer_reducer(ReduceOp op) {
  switch (op) {
    case kSum:
      return reduce_vectors<Plain<Unsigned>, kSum>;
    case kAvg:
      return reduce_elements<IntegerAverage<T, Wide>>;
    case kProduct:
      return reduce_vectors<Plain<Unsigned>, kProduct>;
    case kMin:
      return reduce_vectors<Plain<T>, kMin>;
    case kMax:
      return reduce_vectors<Plain<T>, kMax>;
    case kAnd:
      return reduce_vectors<Plain<uint32_t>, kAnd>;
    case kOr:
      return reduce_vectors<Plain<uint32_t>, kOr>;
    case kXor:
      return reduce_vectors<Plain<uint32_t>, kXor>;
  }
  return nullptr;
}

Reducer reducer(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::kBool:
      if (op == kAvg) return nullptr;
      if (op == kSum || op == kMax) return reducer(DType::kUInt8, kOr);
      return reducer(DType::kUInt8, op == kProduct || op == kMin ? kAnd : op);
    case DType::kUInt8:
      return integer_reducer<uint8_t, uint8_t, int32_t>(op);
    case DType::kUInt16:
      return integer_reducer<uint16_t, uint16_t, int32_t>(op);
    case DType::kUInt32:
      return integer_reducer<uint32_t, uint32_t, int64_t>(op);
    case DType::kUInt64:
      return integer_reducer<uint64_t, uint64_t, __int128>(op);
    case DType::kInt8:
      return integer_reducer<int8_t, uint8_t, int32_t>(op);
    case DType::kInt16:
      return integer_reducer<int16_t, uint16_t, int32_t>(op);
    case DType::kInt32:
      return integer_reducer<int32_t, uint32_t, int64_t>(op);
    case DType::kInt64:
      return integer_reducer<int64_t, uint64_t, __int128>(op);
    case DType::kFloat16:
      return float_reducer<Float16>(op);
    case DType::kBFloat16:
      return float_reducer<BFloat16>(op);
    case DType::kFloat32:
      return float_reducer<Plain<float>>(op);
    case DType::kFloat64:
      return float_reducer<Plain<double>>(op);
    case DType::kComplex64:
      return complex_reducer<float>(op);
    case DType::kComplex128:
      return complex_reducer<double>(op);
  }
  return nullptr;
}

// Arm cores notice a run of whole-line writes by themselves.
void store_past_cache(byte* out, Bits value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(out), __m512i(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(out), __m256i(value));
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(out), __m128i(value));
#else
  store(out, value);
#endif
}

// Copies `copy`'s bytes from `at` to `end`, which are whole lines of its output.
template <bool cold, bool past_cache, bool claims>
void copy_lines(const Copy& copy, size_t at, size_t end) {
  byte *const out = copy.out, *const in = copy.in;
  const size_t bytes = copy.bytes;
  for (; at < end; at += kLineBytes) {
    if (claims) fetch_later_line(in, at, bytes);
    if (cold && !claims) fetch<kToRead>(in, at + kAheadBytes);
    if (cold && !past_cache) fetch<kToWrite>(out, at + kAheadBytes);
#pragma GCC unroll 4
    for (size_t step = 0; step < kLineBytes; step += kVectorBytes) {
      const Bits value = load<Bits>(in + at + step);
      past_cache ? store_past_cache(out + at + step, value) : store(out + at + step, value);
    }
    if (claims) in[at] = {};
    asm volatile("");  // keeps the loop from becoming a call to memcpy
  }
}

constexpr void (*kLineCopiers[2][2][2])(const Copy&, size_t, size_t) = {
    {{copy_lines<0, 0, 0>, copy_lines<0, 0, 1>}, {copy_lines<0, 1, 0>, copy_lines<0, 1, 1>}},
    {{copy_lines<1, 0, 0>, copy_lines<1, 0, 1>}, {copy_lines<1, 1, 0>, copy_lines<1, 1, 1>}}};

// A copy's steps follow the lines of its output, so they can run ahead of those of a copy whose
// output is aligned, and never behind. That is what lets the second overwrite the first's input.
void copy_together(const Copy* copies, int count) {
  // Where some copies bypass the cache, finer steps are several times slower on AMD's AVX2 cores.
  constexpr size_t kStepBytes = kVectorBytes == kLineBytes ? 512 : 1024;
  size_t longest = 0;
  bool streams = false;
  for (const Copy* copy = copies; copy < copies + count; ++copy) {
    if (copy->claims) fetch_first_lines(copy->in, copy->bytes);
    longest = copy->bytes > longest ? copy->bytes : longest;
    streams |= copy->past_cache;
  }
  const size_t step_bytes = count == 1 ? longest + 1 : kStepBytes;  // a lone copy takes one
  for (size_t step = 0; step < longest; step += step_bytes) {
    for (const Copy* copy = copies; copy < copies + count; ++copy) {
      const size_t head = -reinterpret_cast<uintptr_t>(copy->out) % kLineBytes, at = head + step;
      if (head && !step) std::memcpy(copy->out, copy->in, head < copy->bytes ? head : copy->bytes);
      if (at >= copy->bytes) continue;
      const size_t left = copy->bytes - at;
      const size_t end = at + (left < step_bytes ? left - left % kLineBytes : step_bytes);
      kLineCopiers[copy->cold][copy->past_cache][copy->claims](*copy, at, end);
      if (left < step_bytes && end < copy->bytes) {
        std::memcpy(copy->out + end, copy->in + end, copy->bytes - end);
      }
    }
  }
#if defined(__x86_64__)
  if (streams) _mm_sfence();
#endif
}

}  // namespace

const Kernels KERNELS_NAME{kLevel, reducer, copy_together};

}  // namespace commbackend
