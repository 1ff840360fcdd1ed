// The transport over shm and UCX. Each rank is a thread, with a worker of its own.
#include "harness.h"
#include "hybrid/transport.h"
#include "ucx_library.h"

namespace commbackend::hybrid {
namespace {

using namespace std::chrono_literals;
using shm::test::failure_of;
using shm::test::kWord;
using shm::test::new_memory;
using shm::test::says;
using shm::test::span_of;
using Members = std::vector<std::vector<int>>;
using Words = std::vector<uint32_t>;

const Members kTwoAndTwo = {{0, 1}, {2, 3}};

// Tiny rows, so that short tensors take many pieces.
Tuning tight(bool reproducible = false) {
  return {reproducible, /*small_bytes=*/256, /*row_bytes=*/768, /*least_slice_bytes=*/64};
}

// Global ranks start at 10.
struct Ranks {
  explicit Ranks(const Members& members, Tuning tuning = tight()) {
    const Hosts layout(members, 0);
    ucx::Config all{{0, layout.everyone(), "test", 60s, /*crowded=*/true}, {}, {}};
    for (int& rank : all.global_ranks) rank += 10;
    std::vector<std::shared_ptr<ucx::Worker>> workers;
    for (int rank = 0; rank < all.size(); ++rank) {
      workers.push_back(
          std::make_shared<ucx::Worker>(ucx::test::library(), std::span<const int>()));
      all.members.push_back({workers.back()->contact(), ucx::random_token()});
    }
    for (; all.rank < all.size(); ++all.rank) {
      networks.push_back(std::make_unique<ucx::UcxTransport>(workers[all.rank], all));
    }
    groups.resize(all.size());
    each_rank([&](int rank, WaitHooks& hooks) { networks[rank]->connect(hooks); });

    for (const std::vector<int>& ranks : members) {
      shm::Config config{{0, ranks, "test", 60s, /*crowded=*/true}, {}};
      for (int& rank : config.global_ranks) rank += 10;
      const int size = config.size();
      const auto memory = new_memory(size, shm::Layout(size, config.tuning).region_bytes());
      const auto board = new_memory(size, BoardLayout(layout, tuning).region_bytes());
      for (const int rank : ranks) {
        hosts.push_back(std::make_unique<shm::ShmTransport>(memory, config));
        groups[rank] = std::make_unique<HybridTransport>(*hosts.back(), *networks[rank], board,
                                                         Hosts(members, rank), tuning);
        ++config.rank;
      }
    }
  }

  void each_rank(const std::function<void(int rank, WaitHooks& hooks)>& body) {
    std::vector<std::jthread> threads;
    for (size_t rank = 0; rank < groups.size(); ++rank) {
      threads.emplace_back([&, rank] {
        NoHooks hooks;
        body(rank, hooks);
      });
    }
  }
  void run(const std::function<void(HybridTransport& group, int rank, WaitHooks& hooks)>& body) {
    each_rank([&](int rank, WaitHooks& hooks) { body(*groups[rank], rank, hooks); });
  }

  std::vector<std::unique_ptr<shm::ShmTransport>> hosts;
  std::vector<std::unique_ptr<ucx::UcxTransport>> networks;
  std::vector<std::unique_ptr<HybridTransport>> groups;
};

// A rank's side of a call that depends only on the seed, on tensors that it cuts from `memory`.
Call random_call(uint64_t seed, int rank, int size, std::vector<float>& memory) {
  using enum Collective;
  constexpr Collective kKinds[] = {kBarrier,   kAllReduce,         kReduce, kReduceScatter,
                                   kBroadcast, kAllGather,         kGather, kScatter,
                                   kAllToAll,  kAllReduceCoalesced};
  constexpr size_t kCounts[] = {0, 1, 3, 16, 17, 64, 65, 192, 193, 400, 1100};
  const auto pick = [&](const auto& choices, uint64_t key) {
    return choices[mix(seed, key) % std::size(choices)];
  };
  Call call;
  call.collective = kKinds[seed % std::size(kKinds)];
  if (call.collective == kBarrier) return call;
  call.dtype = mix(seed, 1) % 4 ? DType::kFloat32 : DType::kInt32;
  const bool reduces = call.collective <= kReduceScatter;
  if (reduces) call.op = pick(std::array{ReduceOp::kSum, ReduceOp::kAvg, ReduceOp::kMax}, 2);
  const int root = mix(seed, 3) % size;
  const bool is_even = mix(seed, 4) % 2, is_in_place = mix(seed, 5) % 2;
  const auto count_for = [&](int key) { return pick(kCounts, is_even ? 6 : 7 + key); };

  float* next = memory.data() + 1;  // which is on no line's boundary
  const auto cut = [&](size_t count) { return span_of(std::exchange(next, next + count), count); };
  const auto cut_parts = [&](auto count_of) {
    SpanList parts;
    for (int peer = 0; peer < size; ++peer) parts.push_back(cut(count_of(peer)));
    return parts;
  };
  switch (call.collective) {
    case kReduce:
    case kBroadcast:
      call.root = root;
      [[fallthrough]];
    case kAllReduce:
      call.inputs = call.outputs = cut(count_for(0));
      break;
    case kAllReduceCoalesced:
      call.inputs = call.outputs = cut_parts([&](int index) { return 5 * count_for(index); });
      break;
    case kReduceScatter:
      call.inputs = cut_parts(count_for);
      call.outputs = is_in_place ? call.inputs[rank] : cut(count_for(rank));
      break;
    case kAllGather:
      call.outputs = cut_parts(count_for);
      call.inputs = is_in_place ? call.outputs[rank] : cut(count_for(rank));
      break;
    case kGather:
    case kScatter:
      call.root = root;
      call.inputs = cut(count_for(0));
      if (rank == root) call.outputs = cut_parts([&](int) { return count_for(0); });
      if (call.collective == kScatter) std::swap(call.inputs, call.outputs);
      break;
    default:
      call.inputs = cut_parts([&](int peer) { return count_for(rank * size + peer); });
      call.outputs = cut_parts([&](int peer) { return count_for(peer * size + rank); });
  }
  return call;
}

// Whole numbers add up to the same in any order, and others show the order.
TEST(hybrid_leaves_the_memory_that_shm_leaves) {
  const Members layouts[] = {kTwoAndTwo,  {{0}, {1, 2, 3}}, {{0, 2}, {1, 3}},
                             {{0, 1, 2}}, {{0}, {1}, {2}},  {{0, 3, 4}, {1}, {2, 5}}};
  for (uint64_t first_seed = 0; const Members& members : layouts) {
    for (const bool reproducible : {false, true}) {
      Ranks ranks(members, tight(reproducible));
      const int size = ranks.groups.size();
      shm::test::World one_host(size);
      first_seed += 1000;
      ranks.run([&](HybridTransport& group, int rank, WaitHooks& hooks) {
        std::vector<float> start(6000 * size);
        for (size_t index = 0; float& value : start) {
          value = mix(rank, index++) % 1000 / (reproducible ? 7.0f : 1.0f);
        }
        for (uint64_t seed = first_seed; seed < first_seed + 100; ++seed) {
          std::vector<float> ours = start, theirs = start;
          group.execute(random_call(seed, rank, size, ours), hooks);
          one_host.groups[rank]->execute(random_call(seed, rank, size, theirs), hooks);
          CHECK(!std::memcmp(ours.data(), theirs.data(), span_of(ours).size));
        }
      });
    }
  }
}

// Nothing between the calls holds a rank back, so one can be a whole call ahead of its neighbour.
TEST(hybrid_reuses_its_rows_from_call_to_call) {
  Ranks({{0, 2}, {1, 3, 4}}).run([](HybridTransport& group, int rank, WaitHooks& hooks) {
    for (uint32_t round = 0; round < 60; ++round) {
      Words parts(5 * (20 + round * 7 % 90), round + rank), own(parts.size() / 5);
      group.execute(Call::reduce_scatter(span_of(own), span_of(parts), kWord, ReduceOp::kSum),
                    hooks);
      group.execute(Call::all_gather(span_of(parts), span_of(own), kWord), hooks);
      group.execute(Call::all_reduce(span_of(parts), kWord, ReduceOp::kSum), hooks);
      CHECK(parts == Words(parts.size(), 5 * (5 * round + 10)));
    }
  });
}

TEST(hybrid_compares_the_users_calls) {
  // Every rank takes itself for the root, so the payloads outgrow the table.
  Ranks(kTwoAndTwo).run([](HybridTransport& group, int rank, WaitHooks& hooks) {
    Words data(60, rank);
    const Failure failure =
        failure_of([&] { group.execute(Call::broadcast(span_of(data), kWord, rank), hooks); });
    CHECK(says(failure, "rank 13: broadcast(uint32, 60 elements, root 13)"));
    CHECK(data == Words(60, rank));
  });
  Ranks(kTwoAndTwo).run([](HybridTransport& group, int rank, WaitHooks& hooks) {
    Words data(rank == 3 ? 1001 : 1000, 1);
    const Failure failure = failure_of(
        [&] { group.execute(Call::all_reduce(span_of(data), kWord, ReduceOp::kSum), hooks); });
    CHECK(says(failure, "rank 13: all_reduce(SUM, uint32, 1001 elements)"));
    CHECK(data == Words(data.size(), 1));
  });
}

TEST(hybrid_receives_from_any_source_in_each_senders_order) {
  constexpr uint32_t kMessages = 60;
  Ranks(kTwoAndTwo).run([](HybridTransport& group, int rank, WaitHooks& hooks) {
    Messenger& messenger = group.messenger();
    if (rank != 3) {
      for (uint32_t index = 0; index < kMessages; ++index) {
        if (index % 20 == 0) std::this_thread::sleep_for(5ms);  // the receiver falls asleep
        Words data(index % 10 ? 1 : 100'000, 1000 * rank + index);
        messenger.wait(*messenger.start({true, span_of(data), kWord, 3, 0}, hooks), hooks);
      }
      return;
    }
    uint32_t next[3] = {};
    std::vector<Words> inboxes(3, Words(100'000));
    for (uint32_t round = 0; round < kMessages; ++round) {
      std::vector<std::shared_ptr<Transfer>> receives;
      for (Words& inbox : inboxes) {
        receives.push_back(messenger.start(
            {false, span_of(inbox), kWord, kAnySource, 0, /*at_most=*/true}, hooks));
      }
      for (size_t index = 0; const auto& receive : receives) {
        while (round % 2 && !messenger.poll(*receive)) std::this_thread::yield();
        messenger.wait(*receive, hooks);
        const uint32_t last = inboxes[index++][receive->data.size / sizeof(uint32_t) - 1];
        CHECK(last == 1000 * receive->peer + next[receive->peer]++);
      }
    }
  });
}

TEST(hybrid_blames_a_late_rank_on_every_host) {
  for (const int late : {2, 3}) {
    Ranks(kTwoAndTwo).run([&](HybridTransport& group, int rank, WaitHooks& hooks) {
      if (rank == late) return;
      group.health().set_timeout(1s);
      Words data(1000);
      const Failure failure =
          failure_of([&] { group.execute(Call::broadcast(span_of(data), kWord, 1), hooks); });
      CHECK(failure.kind == Failure::Kind::kTimeout && failure.ranks == std::vector{10 + late});
      CHECK(says(failure, "call 1, broadcast(uint32, 1000 elements, root 11),"));
    });
  }
}

// Each call's memory is freed as soon as it has thrown.
TEST(hybrid_lets_go_of_the_memory_when_a_rank_fails_or_leaves) {
  for (int round = 0; round < 12; ++round) {
    Ranks ranks({{0}, {1, 2, 3}}, tight(round % 3 == 0));
    const int victim = round % 4;
    const std::jthread saboteur([&] {
      std::this_thread::sleep_for(round * 3ms);
      HybridTransport& group = *ranks.groups[victim];
      round < 8 ? void(group.health().blame_one(victim, "gave up")) : group.close();
    });
    ranks.run([&](HybridTransport& group, int rank, WaitHooks& hooks) {
      const Failure failure = failure_of([&] {
        Words inbox(4);
        const auto receive =
            group.messenger().start({false, span_of(inbox), kWord, kAnySource, 0}, hooks);
        failure_of([&] {
          for (uint64_t seed = 0;; ++seed) {
            std::vector<float> memory(24'000);
            group.execute(random_call(seed, rank, 4, memory), hooks);
          }
        });
        group.messenger().wait(*receive, hooks);
      });
      CHECK((round >= 8 && rank == victim) || failure.ranks == std::vector{10 + victim});
    });
  }
}

}  // namespace
}  // namespace commbackend::hybrid
