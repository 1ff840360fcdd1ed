#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "harness.h"

namespace commbackend::shm::test {
namespace {

using Kind = Failure::Kind;
constexpr DType kFloat = DType::kFloat32;

TEST(a_mismatch_reaches_every_rank_before_anything_is_written) {
  for (const size_t count : {4, 5'000, 600'000}) {
    World(3, {.lanes = 2}).run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
      std::vector<float> values(count + (rank == 2), 1);
      const auto call = [&] {
        group.execute(Call::all_reduce(span_of(values), kFloat, ReduceOp::kSum), hooks);
      };
      const Failure failure = failure_of(call);
      CHECK(failure.kind == Kind::kMismatch);
      CHECK(says(failure, "rank 12: all_reduce(SUM, float32, " + std::to_string(count + 1)));
      CHECK(std::ranges::count(values, 1) == std::ssize(values));
      CHECK(says(failure_of([&] { group.execute(kBarrierCall, hooks); }), failure.what()));
    });
  }
}

TEST(a_mismatch_or_a_loss_within_a_domain_reaches_the_others) {
  const Tuning tuning{.domains = {0, 0, 1, 1}};
  for (const int odd : {2, 3}) {
    World(4, tuning).run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
      if (rank == odd) group.count_skipped_call();
      CHECK(says(failure_of([&] { group.execute(kBarrierCall, hooks); }),
                 std::to_string(10 + odd) + ": barrier(), after comm_off"));
    });
    // The leader leaves after it has published its own flag, but before its summary.
    World world(4, tuning);
    if (odd == 2) world.groups[odd]->post({});
    world.groups[odd].reset();
    world.run([&](ShmTransport& group, int, WaitHooks& hooks) {
      CHECK(failure_of([&] { group.execute(kBarrierCall, hooks); }).ranks == std::vector{10 + odd});
    });
  }
}

TEST(an_all_to_all_names_the_pair_that_disagrees) {
  World(3).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    float in[3], out[4];
    const Span inputs[] = {span_of(in, 1), span_of(in + 1, 1), span_of(in + 2, 1)};
    const Span outputs[] = {span_of(out, 1), span_of(out + 1, 1),
                            span_of(out + 2, 1 + (rank == 1))};
    const Call call{Collective::kAllToAll, kFloat, {}, false, kEveryRank, {outputs}, {inputs}};
    const Failure failure = failure_of([&] { group.execute(call, hooks); });
    CHECK(says(failure, "rank 12: all_to_all sends 1 elements to rank 11"));
    CHECK(says(failure, "rank 11: all_to_all expects 2 elements from rank 12"));
  });
}

TEST(a_rank_that_left_or_is_late_is_named) {
  for (const bool leaves : {true, false}) {
    World world(3, {}, leaves ? 60 : 0.05);
    if (leaves) world.groups[1].reset();
    world.run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
      if (rank == 1) return;
      const Failure failure = failure_of([&] { group.execute(kBarrierCall, hooks); });
      CHECK(failure.kind == (leaves ? Kind::kPeer : Kind::kTimeout));
      CHECK(std::ranges::count(failure.ranks, 11) == 1);
    });
  }
}

TEST(an_interrupt_ends_the_call_here_and_on_the_peers) {
  struct ImpatientHooks final : WaitHooks {
    bool interrupted() override { return true; }
  };
  World(3).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    ImpatientHooks impatient;
    if (rank == 0) {
      try {
        group.execute(kBarrierCall, impatient);
        CHECK(false);
      } catch (const Interrupted&) {
      }
    } else if (rank == 1) {
      CHECK(
          says(failure_of([&] { group.execute(kBarrierCall, hooks); }), "rank 10 was interrupted"));
    }
  });
}

TEST(closing_wakes_the_threads_that_wait) {
  World world(2);
  ShmTransport& group = *world.groups[0];
  float value;
  NoHooks hooks;
  const auto receive = group.messenger().start({false, span_of(&value, 1), kFloat, 1, 0}, hooks);
  std::jthread in_collective(
      [&] { CHECK(says(failure_of([&] { group.execute(kBarrierCall, hooks); }), "destroyed")); });
  std::jthread in_receive([&] {
    CHECK(says(failure_of([&] { group.messenger().wait(*receive, hooks); }), "destroyed"));
  });
  std::this_thread::sleep_for(kTick);
  group.messenger().close();
}

TEST(a_file_that_could_fault_is_refused) {
  for (const bool sealed : {true, false}) {
    const int fd = memfd_create("test", MFD_ALLOW_SEALING);
    CHECK(ftruncate(fd, sealed ? 4096 : 8192) == 0);
    if (sealed) CHECK(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    try {
      Mapping(fd, 2, 4096);
      CHECK(false);
    } catch (const std::runtime_error&) {
      close(fd);
    }
  }
}

// In the rest, this thread plays a rank 1 whose memory has gone bad. The address sanitizer is the
// judge of whether rank 0 stays within its bounds.

TEST(corrupt_messages_fail_the_group) {
  using enum ControlMessage::Kind;
  const ControlMessage accepted_offer{kOffer, kFloat, 0, 0, 5, 16};
  for (const ControlMessage bad :
       std::initializer_list<ControlMessage>{{kFragment, kFloat, kBlocks, 0, 5, 16},
                                             {kFragment, kFloat, 0, 0, 5, 1 << 30},
                                             {kFragment, kFloat, 0, 0, 6, 16},
                                             {kAccept, kFloat, 0, 0, 5, 0},
                                             {kOffer, DType(200), 0, 0, 7, 16},
                                             {kInline, kFloat, 0, 0, 0, kRingPayloadBytes + 1},
                                             {kEager, kFloat, kBlocks - 1, 0, 0, kBlockBytes + 1},
                                             {kEager, kFloat, 0, 0, 0, kEagerBytes + 1},
                                             {ControlMessage::Kind(9), kFloat, 0, 0, 5, 16}}) {
    World world(2);
    std::vector<float> values(4);
    NoHooks hooks;
    ShmMessenger& p2p = world.groups[0]->messenger();
    const auto receive = p2p.start({false, span_of(values), kFloat, 1, 0}, hooks);
    const Segment segment(world.memory, 2, {});
    RingWriter ring(segment.ring(1, 0));
    for (const ControlMessage& message : {accepted_offer, bad}) {
      ring.next()->message = message;
      ring.publish(*ring.next());
    }
    segment.control(0).is_sender[1] = true;
    segment.control(0).sender_count = 1;
    CHECK(says(failure_of([&] { p2p.wait(*receive, hooks); }), "rank 11 wrote a corrupt message"));
  }
}

TEST(a_corrupt_header_or_failure_record_is_still_reported) {
  for (const bool in_record : {false, true}) {
    World world(2);
    const Segment segment(world.memory, 2, {});
    RankControl& bad = segment.control(1);
    Slot& slot = bad.lanes[0].slots[1];
    std::memset(static_cast<void*>(&slot.header), 0x7f, sizeof(Header));
    std::memset(&bad.failure, 0x7f, sizeof(FailureRecord));
    slot.flag = 2;
    if (in_record) segment.control(0).first_failure = 2;
    NoHooks hooks;
    const Failure failure = failure_of([&] { world.groups[0]->execute(kBarrierCall, hooks); });
    CHECK(in_record ? failure.ranks.size() == kMaxRanks : says(failure, "an unreadable call"));
  }
}

TEST(a_loan_out_of_bounds_is_not_followed) {
  for (const uint64_t offset : {uint64_t{1} << 40, uint64_t{(16 << 20) - 4}}) {
    World world(2);
    std::vector<float> values(64 << 10);
    RankControl& bad = Segment(world.memory, 2, {}).control(1);
    Slot& slot = bad.lanes[0].slots[1];
    slot.header = {Collective::kBroadcast, kFloat, {}, 1, values.size()};
    slot.notes.lends = true;
    bad.loans[0] = offset;
    slot.flag = 2;
    NoHooks hooks;
    const auto call = [&] {
      world.groups[0]->execute(Call::broadcast(span_of(values), kFloat, 1), hooks);
    };
    CHECK(says(failure_of(call), "rank 11 named memory outside its heap"));
  }
}

TEST(a_symmetric_offset_out_of_bounds_is_not_followed) {
  World world(2, {}, 0.05);
  NoHooks hooks;
  const size_t bytes = 64 << 10;
  const auto symmetric = new_memory(2, bytes);
  world.groups[0]->add_symmetric(symmetric);
  Slot& slot = Segment(world.memory, 2, {}).control(1).lanes[0].slots[1];
  const uint64_t address[] = {1, uint64_t{1} << 40};
  slot.header = {Collective::kAllReduce, kFloat, ReduceOp::kSum, -1, bytes / 4};
  std::memcpy(slot.payload, address, sizeof(address));
  slot.flag = 2;
  const Failure failure = failure_of([&] {
    world.groups[0]->execute(
        Call::all_reduce({symmetric->region(0), bytes}, kFloat, ReduceOp::kSum), hooks);
  });
  CHECK(failure.kind == Kind::kTimeout);  // it fell back on staging, which rank 1 never joins
}

}  // namespace
}  // namespace commbackend::shm::test
