#include "kernels/simd.h"

#include <stdexcept>
#include <string>

namespace commbackend {

std::vector<const Kernels*> available_kernels() {
  std::vector levels{&baseline_kernels};
#if defined(__x86_64__)
  // Every CPU with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) levels.push_back(&avx2_kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back(&avx512_kernels);
  }
#endif
  return levels;
}

const Kernels& kernels_named(std::string_view name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU lacks the SIMD level " + std::string(name));
}

}  // namespace commbackend
