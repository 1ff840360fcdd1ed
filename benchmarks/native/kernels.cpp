// The rate at which a reducer reads its inputs, each of which lies in a rank's staging buffer.
#include <cstring>

#include "common.h"

namespace commbackend {

[[gnu::weak]] extern const Kernels earlier_baseline_kernels, earlier_avx2_kernels,
    earlier_avx512_kernels;

namespace shm::bench {
namespace {

void compare(const Kernels& kernels, const Kernels* earlier, DType dtype, int count, size_t total) {
  const Tuning tuning{.buffer_bytes = total};
  const Segment segment(new_memory(count, Layout(count, tuning).region_bytes()), count, tuning);
  const size_t bytes = total / count;
  std::vector<const byte*> skewed, aligned;
  for (int rank = 0; rank < count; ++rank) {
    skewed.push_back(segment.buffer(rank, 0, 0));
    aligned.push_back(segment.staging(rank).data);
    std::memset(segment.staging(rank).data, 0, bytes + 4096);
  }
  std::vector<byte> output(bytes + kLineBytes);
  byte* const out = output.data() + -reinterpret_cast<uintptr_t>(output.data()) % kLineBytes;
  const auto rate = [&](const Kernels& of, const std::vector<const byte*>& inputs) {
    const Reducer reduce = of.reducer(dtype, ReduceOp::kSum);
    return total / 1e9 / seconds_of([&] { reduce(out, nullptr, inputs.data(), count, bytes, {}); });
  };

  std::vector<double> now, before_aligned, before_skewed;
  for (int round = 0; round < 7; ++round) {
    now.push_back(rate(kernels, skewed));
    if (!earlier) continue;
    before_aligned.push_back(rate(*earlier, aligned));
    before_skewed.push_back(rate(*earlier, skewed));
  }
  std::printf("%-9s %-9s %6d %6zu %6.0f", kernels.name, kDTypes[size_t(dtype)].name, count,
              total >> 10, median(now));
  if (earlier) {
    std::printf(" %16.0f %16.0f %8.2f", median(before_skewed), median(before_aligned),
                median(now) / median(before_aligned));
  }
  std::printf("\n");
}

}  // namespace
}  // namespace shm::bench
}  // namespace commbackend

int main() {
  using namespace commbackend;
  const Kernels* const earlier[] = {&earlier_baseline_kernels, &earlier_avx2_kernels,
                                    &earlier_avx512_kernels};
  std::printf("SIMD      dtype     inputs    KiB   GB/s%s\n",
              earlier[0] ? "  earlier, skewed earlier, aligned  speedup" : "");
  for (int level = 0; const Kernels* kernels : available_kernels()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (const size_t total : {256 << 10, 4 << 20}) {  // of all inputs: within L2, and beyond
        for (const int count : {2, 4, 16, 64}) {
          shm::bench::compare(*kernels, earlier[level], dtype, count, total);
        }
      }
    }
    ++level;
  }
}
