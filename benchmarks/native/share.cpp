// One rank's whole share of a collective: its copies, its arithmetic and its flags, at the real
// addresses. The peers have all arrived before it asks, and their data lies in this core's caches
// or in the shared one, so this is a floor for a real group's time.
#include "common.h"

namespace commbackend::shm::bench {
namespace {

constexpr size_t kBytes = 16 << 20;

// `count` is what the header says.
template <class Run>
double microseconds(int size, size_t buffer_bytes, Collective collective, size_t count, Run run) {
  const Tuning tuning{.buffer_bytes = buffer_bytes,
                      .chunk_bytes = 256 << 10,
                      .simd = available_kernels().back()->name,
                      .route = Route::kCache};
  const auto memory = new_memory(size, Layout(size, tuning).region_bytes());
  const Segment segment(memory, size, tuning);
  for (int peer = 1; peer < size; ++peer) {
    for (Slot& slot : segment.control(peer).lanes[0].slots) {
      slot.header = {collective, DType::kFloat32, ReduceOp::kSum, kEveryRank, count};
      slot.flag = 1 << 30;
    }
  }
  ShmTransport group(memory, config_of(size, tuning));
  std::vector<double> times(5);
  for (double& time : times) time = seconds_of([&] { run(group); });
  return median(times) * 1e6;
}

}  // namespace
}  // namespace commbackend::shm::bench

int main() {
  using namespace commbackend;
  using namespace commbackend::shm;
  using namespace commbackend::shm::bench;
  using enum Collective;
  std::vector<byte> memory(kBytes);
  const Span whole{memory.data(), kBytes};
  NoHooks hooks;
  std::printf(
      "µs for 16 MiB of float32\nranks  buffer KiB  all_reduce  reduce_scatter  all_gather\n");
  for (const int size : {2, 4, 8, 16, 32, 64}) {
    const Parts parts(whole, size);
    const size_t count = kBytes / 4;
    for (const size_t buffer : {256 << 10, 512 << 10, 4 << 20}) {
      std::printf("%5d %11zu %11.0f %15.0f %11.0f\n", size, buffer >> 10,
                  microseconds(size, buffer, kAllReduce, count,
                               [&](ShmTransport& group) {
                                 group.execute(Call::all_reduce(whole, DType::kFloat32, {}), hooks);
                               }),
                  microseconds(size, buffer, kReduceScatter, count / size,
                               [&](ShmTransport& group) {
                                 group.execute(
                                     Call::reduce_scatter(parts[0], whole, DType::kFloat32, {}),
                                     hooks);
                               }),
                  microseconds(size, buffer, kAllGather, count / size, [&](ShmTransport& group) {
                    group.execute(Call::all_gather(whole, parts[0], DType::kFloat32), hooks);
                  }));
    }
  }
}
