// The transport over UCX, on loopback. Each rank is a thread, with a worker of its own.
#include <numeric>

#include "harness.h"
#include "ucx/transport.h"
#include "ucx_library.h"

// The sanitizer cannot see how UCX synchronizes with its own thread.
extern "C" const char* __tsan_default_suppressions() {
  return "called_from_lib:libcommbackend_ucp.so\ncalled_from_lib:libcommbackend_ucs.so\n"
         "called_from_lib:libcommbackend_uct.so\nmutex:_dl_call_fini\n";
}

namespace commbackend::ucx {
namespace {

using namespace std::chrono_literals;
using shm::test::failure_of;
using shm::test::kWord;
using shm::test::says;
using shm::test::span_of;
using test::library;
using Words = std::vector<uint32_t>;

// Tiny pieces and windows, so that short tensors meet every limit.
constexpr Tuning kTight{.piece_bytes = 256, .window_bytes = 512, .small_bytes = 128};

struct Ranks {
  explicit Ranks(int size, Tuning tuning = kTight) {
    Config config{{0, std::vector<int>(size), "test", 60s, /*crowded=*/true}, {}, tuning};
    std::iota(config.global_ranks.begin(), config.global_ranks.end(), 10);
    std::vector<std::shared_ptr<Worker>> workers;
    for (int rank = 0; rank < size; ++rank) {
      workers.push_back(std::make_shared<Worker>(library(), std::span<const int>()));
      config.members.push_back({workers.back()->contact(), random_token()});
    }
    for (; config.rank < size; ++config.rank) {
      groups.push_back(std::make_unique<UcxTransport>(workers[config.rank], config));
    }
    run([](UcxTransport& group, int, WaitHooks& hooks) { group.connect(hooks); });
  }

  void run(const std::function<void(UcxTransport& group, int rank, WaitHooks& hooks)>& body) {
    std::vector<std::jthread> threads;
    for (size_t rank = 0; rank < groups.size(); ++rank) {
      threads.emplace_back([&, rank] {
        NoHooks hooks;
        body(*groups[rank], rank, hooks);
      });
    }
  }

  std::vector<std::unique_ptr<UcxTransport>> groups;
};

// The words that a rank contributes, from the `first` on.
Words words_of(int rank, size_t count, size_t first = 0) {
  Words words(count);
  for (uint32_t& word : words) word = mix(rank, first++);
  return words;
}

Words sum_of(int size, size_t count, size_t first = 0) {
  Words sum(count);
  for (int rank = 0; rank < size; ++rank) {
    std::ranges::transform(sum, words_of(rank, count, first), sum.begin(), std::plus());
  }
  return sum;
}

// Each rank's words from `first` on, joined.
Words joined(int size, size_t count, size_t first = 0) {
  Words all;
  for (int rank = 0; rank < size; ++rank) {
    std::ranges::copy(words_of(rank, count, first), std::back_inserter(all));
  }
  return all;
}

void every_collective(UcxTransport& group, int rank, size_t count, int root, WaitHooks& hooks) {
  using enum Collective;
  const int size = group.config().size();
  const auto run = [&](Collective collective, int root, SpanList outputs, SpanList inputs) {
    const Call call{collective, kWord, ReduceOp::kSum, false, root, outputs, inputs};
    if ((rank + count) % 2) group.post(call);
    group.execute(call, hooks);
  };
  const auto on_root = [&](Words& words) { return rank == root ? span_of(words) : SpanList(); };
  Words own = words_of(rank, count), whole = words_of(rank, size * count);

  Words data = own;
  run(kAllReduce, kEveryRank, span_of(data), span_of(data));
  CHECK(data == sum_of(size, count));
  data = own;
  run(kReduce, root, on_root(data), span_of(data));
  CHECK(data == (rank == root ? sum_of(size, count) : own));
  data = own;
  run(kBroadcast, root, span_of(data), span_of(data));
  CHECK(data == words_of(root, count));
  run(kReduceScatter, kEveryRank, span_of(data), span_of(whole));
  CHECK(data == sum_of(size, count, rank * count));
  run(kScatter, root, span_of(data), on_root(whole));
  CHECK(data == words_of(root, count, rank * count));

  Words all(size * count);
  run(kGather, root, on_root(all), span_of(own));
  CHECK(rank != root || all == joined(size, count));
  run(kAllToAll, kEveryRank, span_of(all), span_of(whole));
  CHECK(all == joined(size, count, rank * count));
  run(kAllGather, kEveryRank, span_of(all), span_of(own));
  CHECK(all == joined(size, count));
}

TEST(ucx_collectives_on_both_sides_of_each_limit) {
  for (const int size : {1, 2, 3, 5}) {
    Ranks(size).run([&](UcxTransport& group, int rank, WaitHooks& hooks) {
      for (const size_t count : {0, 1, 6, 32, 33, 64, 65, 129, 1000}) {
        every_collective(group, rank, count, count % size, hooks);
      }
    });
  }
}

// Only rank 0's parts are equal, so only its input rides in the opening.
TEST(ucx_all_to_all_in_which_some_inputs_ride) {
  Ranks(3).run([](UcxTransport& group, int rank, WaitHooks& hooks) {
    const auto count = [](int from, int to) -> size_t { return from ? 200 * to : 2; };
    std::vector<Words> sent, received;
    Call call{Collective::kAllToAll, kWord, {}, false, kEveryRank, {}, {}};
    for (int peer = 0; peer < 3; ++peer) {
      call.inputs.push_back(span_of(sent.emplace_back(words_of(rank, count(rank, peer), peer))));
      call.outputs.push_back(span_of(received.emplace_back(count(peer, rank))));
    }
    group.execute(call, hooks);
    for (int peer = 0; peer < 3; ++peer) {
      CHECK(received[peer] == words_of(peer, count(peer, rank), rank));
    }
  });
}

TEST(ucx_transfers_move_beside_a_collective_that_was_only_started) {
  Ranks(3, {}).run([](UcxTransport& group, int rank, WaitHooks& hooks) {
    Words data = words_of(rank, 400'000);
    const Call call = Call::all_reduce(span_of(data), kWord, ReduceOp::kSum);
    group.start(call);
    // More than the window for offers holds, and to this rank itself.
    std::vector<std::jthread> threads;
    for (const int hops : {0, 1}) {
      threads.emplace_back([&, hops] {
        NoHooks hooks;
        Messenger& messenger = group.messenger();
        std::vector<Words> sent;
        std::vector<std::shared_ptr<Transfer>> sends;
        for (const size_t count : {70'000, 0, 65'536, 65'536, 65'536, 65'536, 0, 5, 200'000}) {
          const Span words = span_of(sent.emplace_back(words_of(rank, count)));
          sends.push_back(messenger.start({true, words, kWord, (rank + hops) % 3, hops}, hooks));
        }
        for (const Words& like : sent) {
          Words words(like.size());
          const auto receive =
              messenger.start({false, span_of(words), kWord, kAnySource, hops}, hooks);
          CHECK(messenger.wait(*receive, hooks));
          CHECK(receive->peer == (rank + 3 - hops) % 3);
          CHECK(words == words_of(receive->peer, words.size()));
        }
        for (const auto& send : sends) CHECK(messenger.wait(*send, hooks));
      });
    }
    group.finish(hooks);
    CHECK(data == sum_of(3, data.size()));
  });
}

// The address sanitizer sees any use of a tensor after its call has thrown.
TEST(ucx_lets_go_of_the_tensors_when_a_group_fails_or_closes) {
  for (const bool closes : {false, true}) {
    Ranks ranks(3, {});
    const std::jthread saboteur([&] {
      std::this_thread::sleep_for(50ms);
      closes ? ranks.groups[1]->close() : void(ranks.groups[1]->health().blame_one(1, "gave up"));
    });
    ranks.run([&](UcxTransport& group, int rank, WaitHooks& hooks) {
      const Failure failure = failure_of([&] {
        for (;;) {
          Words data(1 << 20);
          group.execute(Call::all_reduce(span_of(data), kWord, ReduceOp::kSum), hooks);
        }
      });
      CHECK(says(failure, !closes ? "rank 11 gave up" : rank == 1 ? "destroyed" : "11 had left"));
    });
  }
}

TEST(ucx_shows_every_rank_the_same_mismatch) {
  Ranks(5).run([](UcxTransport& group, int rank, WaitHooks& hooks) {
    Words data = words_of(rank, rank == 3 ? 2 : 1000);
    const Failure failure = failure_of(
        [&] { group.execute(Call::all_reduce(span_of(data), kWord, ReduceOp::kSum), hooks); });
    CHECK(says(failure, "rank 13: all_reduce(SUM, uint32, 2 elements)"));
    CHECK(data == words_of(rank, data.size()));
  });
}

}  // namespace
}  // namespace commbackend::ucx
