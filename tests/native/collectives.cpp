// Seeded random programs. Every value is a function of where it came from, so each rank can work
// out what it should hold.
#include <utility>

#include "harness.h"
#include "kernels/simd.h"

namespace commbackend::shm::test {
namespace {

constexpr size_t kSymmetricBytes = 1 << 20;

class Program {
 public:
  Program(ShmTransport& group, int rank, WaitHooks& hooks, const Mapping* symmetric, Heap& heap,
          size_t most)
      : group_(group),
        rank_(rank),
        size_(group.config().size()),
        hooks_(hooks),
        symmetric_(symmetric),
        heap_(heap),
        most_(most),
        random_(size_) {}

  void run(int calls) {
    constexpr void (Program::* kCalls[])() = {
        &Program::all_reduce,     &Program::reduce,    &Program::coalesced,
        &Program::reduce_scatter, &Program::broadcast, &Program::all_gather,
        &Program::gather,         &Program::scatter,   &Program::all_to_all};
    for (call_ = 0; call_ < calls; ++call_) {
      count_ = random_() % (random_() % 3 ? most_ : 12);
      root_ = random_() % size_;
      uneven_ = random_() % 3 == 0;
      // All ranks' inputs are symmetric, or none, or only some.
      const int choice = random_() % 4;
      use_symmetric_ = symmetric_ && (choice < 2 || (choice == 2 && rank_ % 2));
      const int lenders = random_() % 4;  // likewise for their heaps
      use_heap_ = lenders == 0 || (lenders == 1 && rank_ % 2 == call_ % 2);
      (this->*kCalls[random_() % std::size(kCalls)])();
      buffers_.clear();
      for (const Span block : std::exchange(blocks_, {})) {
        std::fill_n(block.data, block.size, byte{});  // a race, if a peer is still reading
        heap_.free(block.data, block.size);
      }
    }
  }

 private:
  uint32_t value(int from, int part, size_t at) const {
    return mix(mix(call_, from * 1024 + part), at);
  }
  // The length of the part that goes from one rank to another.
  size_t length(int from, int to) const {
    return uneven_ ? mix(call_, from * 1024 + to) % (count_ + 1) : count_;
  }

  Span blank(size_t count) {
    if (byte* const block = use_heap_ ? heap_.allocate(4 * count) : nullptr)
      return blocks_.emplace_back(Span{block, 4 * count});
    return span_of(buffers_.emplace_back(count));
  }
  Span source(size_t count) {
    if (!use_symmetric_) return blank(count);
    return {symmetric_->region(rank_) + 4 * rank_, 4 * count};
  }
  Span fill(Span span, int part) const {
    for (size_t at = 0; at < span.size / 4; ++at) words(span)[at] = value(rank_, part, at);
    return span;
  }
  template <class Length>
  SpanList parts(bool is_input, Length length_of) {
    SpanList list;
    for (int rank = 0; uneven_ && rank < size_; ++rank) list.push_back(blank(length_of(rank)));
    if (!uneven_) list.push_back(is_input ? source(count_ * size_) : blank(count_ * size_));
    for (int rank = 0; is_input && rank < size_; ++rank) fill(list.parts(size_)[rank], rank);
    return list;
  }
  void execute(Collective collective, int root, SpanList outputs, SpanList inputs) {
    group_.execute({collective, kWord, ReduceOp::kSum, false, root, outputs, inputs}, hooks_);
  }

  static uint32_t* words(Span span) { return reinterpret_cast<uint32_t*>(span.data); }
  void expect(Span span, int from, int part) const {
    for (size_t at = 0; at < span.size / 4; ++at) CHECK(words(span)[at] == value(from, part, at));
  }
  void expect_sum(Span span, int part) const {
    for (size_t at = 0; at < span.size / 4; ++at) {
      uint32_t sum = 0;
      for (int from = 0; from < size_; ++from) sum += value(from, part, at);
      CHECK(words(span)[at] == sum);
    }
  }

  void all_reduce() {
    const Span data = fill(source(count_), 0);
    group_.execute(Call::all_reduce(data, kWord, ReduceOp::kSum), hooks_);
    expect_sum(data, 0);
  }
  void reduce() {
    const Span data = fill(source(count_), 0);
    execute(Collective::kReduce, root_, data, data);
    rank_ == root_ ? expect_sum(data, 0) : expect(data, rank_, 0);
  }
  void coalesced() {
    SpanList tensors;
    for (int part = 0; part < 5; ++part) tensors.push_back(fill(blank(length(0, part)), part));
    execute(Collective::kAllReduceCoalesced, kEveryRank, tensors, tensors);
    for (int part = 0; part < 5; ++part) expect_sum(tensors[part], part);
  }
  void reduce_scatter() {
    const SpanList inputs = parts(true, [&](int to) { return length(0, to); });
    const Span output =
        !uneven_ && call_ % 2 ? inputs.parts(size_)[rank_] : blank(length(0, rank_));
    group_.execute(Call::reduce_scatter(output, inputs, kWord, ReduceOp::kSum), hooks_);
    expect_sum(output, rank_);
  }
  void broadcast() {
    const Span data = fill(source(count_), 0);
    group_.execute(Call::broadcast(data, kWord, root_), hooks_);
    expect(data, root_, 0);
  }
  void all_gather() {
    const SpanList outputs = parts(false, [&](int from) { return length(from, 0); });
    const Span input =
        !uneven_ && call_ % 2 ? outputs.parts(size_)[rank_] : source(length(rank_, 0));
    group_.execute(Call::all_gather(outputs, fill(input, 0), kWord), hooks_);
    for (int from = 0; from < size_; ++from) expect(outputs.parts(size_)[from], from, 0);
  }
  void gather() {
    const SpanList outputs =
        rank_ == root_ ? parts(false, [&](int) { return count_; }) : SpanList();
    execute(Collective::kGather, root_, outputs, fill(source(count_), 0));
    for (int from = 0; from < size_; ++from) expect(outputs.parts(size_)[from], from, 0);
  }
  void scatter() {
    uneven_ = true;  // a scatter's inputs are always a list
    const SpanList inputs = rank_ == root_ ? parts(true, [&](int) { return count_; }) : SpanList();
    const Span output = blank(count_);
    execute(Collective::kScatter, root_, output, inputs);
    expect(output, root_, rank_);
  }
  void all_to_all() {
    const SpanList inputs = parts(true, [&](int to) { return length(rank_, to); });
    const SpanList outputs = parts(false, [&](int from) { return length(from, rank_); });
    execute(Collective::kAllToAll, kEveryRank, outputs, inputs);
    for (int from = 0; from < size_; ++from) expect(outputs.parts(size_)[from], from, rank_);
  }

  ShmTransport& group_;
  const int rank_, size_;
  WaitHooks& hooks_;
  const Mapping* symmetric_;
  Heap& heap_;
  const size_t most_;
  std::mt19937 random_;  // in step on every rank
  int call_ = 0, root_ = 0;
  size_t count_ = 0;
  bool uneven_ = false, use_symmetric_ = false, use_heap_ = false;
  std::vector<Span> blocks_;
  std::deque<std::vector<uint32_t>> buffers_;
};

void run_programs(int size, Tuning tuning, bool with_symmetric, size_t most, int calls,
                  bool spins = false) {
  tuning.simd = available_kernels().back()->name;
  World world(size, tuning, 60, spins);
  const auto symmetric = with_symmetric ? new_memory(size, kSymmetricBytes) : nullptr;
  world.run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
    if (symmetric) group.add_symmetric(symmetric);
    Program(group, rank, hooks, symmetric.get(), *world.heaps[rank], most).run(calls);
  });
}

Tuning tiny(int lanes) { return {2048, 128, 96, 512, 1 << 20, lanes, ""}; }

TEST(tiny_chunks_reach_every_boundary) {
  for (int size = 1; size <= 5; ++size) run_programs(size, tiny(1), false, 400, 200);
}

TEST(large_chunks_are_copied_side_by_side_and_past_the_cache) {
  for (int size : {2, 3})
    run_programs(size, {32 << 10, 8 << 10, 1024, 1 << 20, 64 << 10, 1, ""}, false, 20'000, 60);
}

TEST(staging_can_go_by_way_of_main_memory) {
  run_programs(2, {.chunk_bytes = 32 << 10, .route = Route::kMemory}, false, 40'000, 40);
  run_programs(3, {.chunk_bytes = 32 << 10, .route = Route::kAuto}, false, 30'000, 25);
}

TEST(a_pair_measures_its_distance_in_long_turns) {
  run_programs(2, {.chunk_bytes = 256 << 10}, false, 200'000, 20);
}

TEST(lanes_share_a_message) {
  for (int size = 1; size <= 3; ++size) run_programs(size, tiny(3), false, 700, 100);
}

TEST(symmetric_memory_is_read_in_place) {
  for (int size = 1; size <= 4; ++size) run_programs(size, tiny(1 + size % 2), true, 700, 150);
}

TEST(more_than_two_ranks_spin) {
  for (const int size : {3, 4})
    run_programs(size, tiny(size - 2), size == 4, 400, 60, /*spins=*/true);
}

TEST(domains_combine_their_flags) {
  for (const std::vector<int>& domains : {std::vector{0, 0, 0}, {0, 1, 2}, {5, 3, 5, 3, 3, 9}}) {
    for (const bool spins : {false, true}) {
      Tuning tuning = tiny(1 + spins);
      tuning.domains = domains;
      run_programs(domains.size(), tuning, !spins, 400, spins ? 30 : 150, spins);
    }
  }
}

TEST(a_group_can_have_256_ranks) {
  Tuning tuning{16 << 10, 64, 64, 1 << 20, 1 << 20, 1, ""};
  for (int rank = 0; rank < 256; ++rank) tuning.domains.push_back(rank / 40);
  run_programs(256, tuning, false, 24, 12);
}

}  // namespace
}  // namespace commbackend::shm::test
