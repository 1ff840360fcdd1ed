// Every SIMD level against plain scalar arithmetic.
#include <bit>
#include <cmath>
#include <cstring>

#include "harness.h"
#include "kernels/simd.h"

namespace commbackend::shm::test {
namespace {

using enum ReduceOp;

template <class T>
T step(ReduceOp op, T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(a) || std::isnan(b)) return NAN;
  } else {
    if (op == kAnd) return a & b;
    if (op == kOr) return a | b;
    if (op == kXor) return a ^ b;
    if (op == kProduct) return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
  }
  if (op == kMin) return std::min(a, b);
  if (op == kMax) return std::max(a, b);
  return op == kProduct ? a * b : a + b;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  // Picks the nearer neighbour, rather than repeating the kernel's trick.
  explicit BFloat16(float value) : bits(std::bit_cast<uint32_t>(value) >> 16) {
    const uint32_t rest = std::bit_cast<uint32_t>(value) & 0xffff;
    if (rest > 0x8000 || (rest == 0x8000 && bits % 2)) ++bits;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

#if defined(__aarch64__)
using Float16 = __fp16;
#else
using Float16 = _Float16;
#endif

// `T` is stored, and `Wide` is what the arithmetic is done in.
template <class T, class Wide>
void compare(Reducer reduce, ReduceOp op, std::vector<std::vector<T>>& inputs) {
  const size_t count = inputs[0].size();
  std::vector<const byte*> pointers;
  for (auto& input : inputs) pointers.push_back(span_of(input).data);
  std::vector<T> out(count), also(count);
  reduce(span_of(out).data, span_of(also).data, pointers.data(), inputs.size(), count * sizeof(T),
         {count % 2 == 0, count % 3 == 0});
  for (size_t at = 0; at < count; ++at) {
    Wide total = static_cast<Wide>(inputs[0][at]);
    for (size_t i = 1; i < inputs.size(); ++i)
      total = step(op, total, static_cast<Wide>(inputs[i][at]));
    if (op == kAvg) total /= static_cast<Wide>(inputs.size());
    const Wide expected = static_cast<Wide>(static_cast<T>(total)),
               got = static_cast<Wide>(out[at]);
    CHECK(got == expected || (got != got && expected != expected));
    CHECK(std::memcmp(&out[at], &also[at], sizeof(T)) == 0);
  }
}

template <class T, class Wide>
void compare_on_random_bits(const Kernels& kernels, DType dtype) {
  std::mt19937_64 random(static_cast<int>(dtype));
  for (size_t code = 0; code < kReduceOpCount; ++code) {
    const Reducer reduce = kernels.reducer(dtype, ReduceOp(code));
    CHECK(!reduce == (std::is_floating_point_v<Wide> && ReduceOp(code) >= kAnd));
    for (size_t round = 0; reduce && round < 40; ++round) {
      std::vector inputs(1 + round % 5, std::vector<T>(random() % (round % 2 ? 200 : 600)));
      for (auto& input : inputs) {
        for (T& value : input) {
          const uint64_t bits = random();
          std::memcpy(&value, &bits, sizeof(T));
        }
      }
      compare<T, Wide>(reduce, ReduceOp(code), inputs);
    }
  }
}

// Every bit pattern, with partners close enough that the sum has to be rounded.
template <class T>
void compare_every_half(const Kernels& kernels, DType dtype) {
  std::vector inputs(2, std::vector<T>(1 << 16));
  for (const uint16_t distance : {1, 0x403, 0x8001}) {
    for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
      inputs[0][bits] = std::bit_cast<T>(static_cast<uint16_t>(bits));
      inputs[1][bits] = std::bit_cast<T>(static_cast<uint16_t>(bits + distance));
    }
    for (const ReduceOp op : {kSum, kAvg, kProduct}) {
      compare<T, float>(kernels.reducer(dtype, op), op, inputs);
    }
  }
}

TEST(reducers_match_scalar_arithmetic) {
  for (const Kernels* kernels : available_kernels()) {
    compare_on_random_bits<uint8_t, __int128>(*kernels, DType::kUInt8);
    compare_on_random_bits<uint16_t, __int128>(*kernels, DType::kUInt16);
    compare_on_random_bits<uint32_t, __int128>(*kernels, DType::kUInt32);
    compare_on_random_bits<uint64_t, __int128>(*kernels, DType::kUInt64);
    compare_on_random_bits<int8_t, __int128>(*kernels, DType::kInt8);
    compare_on_random_bits<int16_t, __int128>(*kernels, DType::kInt16);
    compare_on_random_bits<int32_t, __int128>(*kernels, DType::kInt32);
    compare_on_random_bits<int64_t, __int128>(*kernels, DType::kInt64);
    compare_on_random_bits<Float16, float>(*kernels, DType::kFloat16);
    compare_on_random_bits<BFloat16, float>(*kernels, DType::kBFloat16);
    compare_on_random_bits<float, float>(*kernels, DType::kFloat32);
    compare_on_random_bits<double, double>(*kernels, DType::kFloat64);
  }
}

TEST(every_half_precision_value_rounds_to_nearest_even) {
  for (const Kernels* kernels : available_kernels()) {
    compare_every_half<Float16>(*kernels, DType::kFloat16);
    compare_every_half<BFloat16>(*kernels, DType::kBFloat16);
  }
}

TEST(copies_side_by_side_touch_their_own_bytes_only) {
  std::mt19937 random(1);
  std::vector<byte> in(20'000);
  for (byte& value : in) value = byte(random() | 1);
  for (const Kernels* kernels : available_kernels()) {
    for (int round = 0; round < 30; ++round) {
      std::vector got(1 + round % 9, std::vector<byte>(in.size()));
      auto expected = got;
      Copier copier(*kernels);
      for (size_t index = 0; index < got.size(); ++index) {
        const size_t to = random() % 200, from = random() % 200, bytes = random() % 19'000;
        copier.add({&got[index][to], &in[from], bytes, random() % 2 == 0, random() % 2 == 0});
        std::copy_n(&in[from], bytes, &expected[index][to]);
      }
      copier.flush();
      CHECK(got == expected);
    }
  }
}

TEST(a_copy_can_refill_the_buffer_that_the_one_before_it_claims) {
  std::mt19937 random(2);
  const auto some_bytes = [&] { return random() % (random() % 4 ? 9000 : 130); };
  for (const Kernels* kernels : available_kernels()) {
    for (int round = 0; round < 300; ++round) {
      alignas(kLineBytes) byte buffer[9000];
      std::vector<byte> next(some_bytes()), got(some_bytes() + kLineBytes);
      for (byte& value : buffer) value = byte(random() | 1);
      for (byte& value : next) value = byte(random() | 1);
      const size_t to = random() % kLineBytes, bytes = got.size() - kLineBytes;
      auto expected = got;
      std::copy_n(buffer, bytes, expected.begin() + to);

      Copier copier(*kernels);
      copier.add({&got[to], buffer, bytes, round % 2 == 0, round % 3 == 0, /*claims=*/true});
      copier.add({buffer, next.data(), next.size(), round % 2 == 0, round % 5 == 0});
      copier.flush();
      CHECK(got == expected);
      CHECK(std::equal(next.begin(), next.end(), buffer));
    }
  }
}

}  // namespace
}  // namespace commbackend::shm::test
