#include "calls/queue.h"

#include "calls/block.h"
#include "harness.h"

namespace commbackend::shm::test {
namespace {

using enum Collective;

// A call on values that say where they came from, and what it must leave.
struct Case {
  Case(Collective collective, size_t count, int rank, int size, uint32_t salt) {
    const auto value = [&](int from, size_t at) { return uint32_t(mix(salt + from, at)); };
    const auto sum = [&](size_t at) {
      uint32_t total = 0;
      for (int from = 0; from < size; ++from) total += value(from, at);
      return total;
    };
    const bool splits = collective == kAllToAll || collective == kReduceScatter;
    const bool joins = collective == kAllToAll || collective == kAllGather;
    for (size_t at = 0; at < count * (splits ? size : 1); ++at) input.push_back(value(rank, at));
    for (size_t at = 0; at < count * (joins ? size : 1); ++at) {
      const size_t place = at % count + (splits ? rank * count : 0);
      expected.push_back(collective == kBroadcast ? value(0, place)
                         : joins                  ? value(at / count, place)
                                                  : sum(place));
    }
    output = splits || joins ? std::vector<uint32_t>(expected.size()) : input;
    call.collective = collective;
    call.dtype = DType::kUInt32;
    if (collective == kBroadcast) call.root = 0;
    call.outputs.push_back(span_of(output));
    call.inputs.push_back(span_of(splits || joins ? input : output));
  }

  std::vector<uint32_t> input, output, expected;
  Call call;
};

TEST(queued_calls_keep_their_order_however_each_rank_ends_them) {
  constexpr Collective kKinds[] = {kAllReduce, kBroadcast, kAllGather, kReduceScatter, kAllToAll};
  for (const int size : {1, 2, 3, 4}) {
    const Tuning tuning{.domains = size == 4 ? std::vector{0, 0, 1, 1} : std::vector<int>()};
    World(size, tuning).run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
      CallQueue queue(group);
      std::mt19937 common(size), own(rank);
      std::deque<Case> cases;
      for (uint32_t round = 0; round < 150; ++round) {
        const auto job = std::make_shared<Job>();
        const Collective kind = kKinds[common() % std::size(kKinds)];
        const int block = common() % 4 ? 0 : 1 + common() % 5;
        for (int index = 0; index < std::max(block, 1); ++index) {
          const size_t most = common() % 8 ? (common() % 2 ? 6 : 900) : 50'000;
          job->call = cases.emplace_back(kind, common() % most, rank, size, common()).call;
          if (block) job->block.push_back(job->call);
        }
        const int way = own() % 7;
        if (way == 0) {
          queue.run(hooks,
                    [&](Transport& transport) { execute_block(transport, job->calls(), hooks); });
        } else {
          queue.submit(job, Cores(own() % 3));
        }
        if (way == 1)
          std::jthread([&] {
            NoHooks other;
            queue.wait(*job, other);
          });
        if (way == 2) queue.settle(job->call.outputs[0], /*writes=*/false, hooks);
        if (way == 3) queue.hurry(*job);
        while (way == 3 && !queue.poll(*job)) std::this_thread::yield();
        while (way == 4 && !queue.wait(*job, hooks, deadline_in(1e-4))) continue;
        while (way == 5 && !job->ended()) std::this_thread::yield();
        if (way < 6) CHECK(cases.back().output == cases.back().expected);
      }
      queue.drain(hooks);
      for (const Case& each : cases) CHECK(each.output == each.expected);
    });
  }
}

TEST(a_block_is_cut_where_a_call_needs_an_earlier_result_on_any_rank) {
  World(2).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    Case first(kAllReduce, 1, rank, 2, 0), second(kAllReduce, 1, rank, 2, 0);
    const Call calls[] = {first.call, rank ? first.call : second.call};
    const uint32_t fresh = Case(kAllReduce, 1, 0, 2, 0).input[0];
    execute_block(group, calls, hooks);
    CHECK((rank ? first : second).output[0] == first.expected[0] + fresh);
  });
}

TEST(closing_ends_the_queued_calls) {
  World world(2);
  CallQueue queue(*world.groups[0]);
  const std::shared_ptr<Job> jobs[] = {std::make_shared<Job>(), std::make_shared<Job>()};
  for (const auto& job : jobs) queue.submit(job);
  NoHooks hooks;
  CHECK(!queue.wait(*jobs[1], hooks, deadline_in(0.01)));
  world.groups[0]->health().close();
  queue.close();
  CHECK(jobs[0]->ended() && jobs[1]->ended());
  CHECK(says(failure_of([&] { queue.wait(*jobs[1], hooks); }), "destroyed"));
}

}  // namespace
}  // namespace commbackend::shm::test
