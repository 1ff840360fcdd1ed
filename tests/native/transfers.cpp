#include <numeric>

#include "harness.h"

namespace commbackend::shm::test {
namespace {

std::vector<uint32_t> message(int from, int to, int index) {
  const uint64_t seed = mix(from * 64 + to, index);
  const size_t most[] = {7 * kFragmentBytes, 8, kEagerBytes, 2 * kRingPayloadBytes, 64};
  std::vector<uint32_t> values(seed % (most[index % 5] / 4));
  for (size_t at = 0; at < values.size(); ++at) values[at] = seed + at;
  return values;
}

TEST(many_pending_messages_match_by_tag_and_keep_their_order) {
  constexpr int kSize = 3, kMessages = 2 * kRingSlots, kTags = 4;
  World(kSize).run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
    std::map<std::pair<int, int>, std::vector<uint32_t>> sent, received;
    std::vector<std::shared_ptr<Transfer>> transfers;
    for (const int peer : {(rank + 1) % kSize, (rank + 2) % kSize}) {
      for (int index = 0; index < kMessages; ++index) {
        const Span data = span_of(sent[{peer, index}] = message(rank, peer, index));
        transfers.push_back(
            group.messenger().start({true, data, kWord, peer, index % kTags}, hooks));
      }
      group.execute(kBarrierCall, hooks);  // pending sends hold up no collective
      for (int tag = kTags - 1; tag >= 0; --tag) {
        for (int index = tag; index < kMessages; index += kTags) {
          auto& values = received[{peer, index}];
          values.resize(message(peer, rank, index).size());
          transfers.push_back(
              group.messenger().start({false, span_of(values), kWord, peer, tag}, hooks));
        }
      }
    }
    for (const auto& transfer : transfers) group.messenger().wait(*transfer, hooks);
    for (const auto& [key, values] : received)
      CHECK(values == message(key.first, rank, key.second));
  });
}

TEST(streams_of_any_lengths_trade_their_fragments_and_give_them_all_back) {
  for (const int size : {1, 2}) {
    World(size).run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
      const int peer = size - 1 - rank;
      for (int round = 0; round < 40; ++round) {
        const auto stream = [&](int from) {
          std::vector<uint32_t> values(
              (kEagerBytes + mix(from, round) % (12 * kFragmentBytes)) / 4 + 1);
          std::iota(values.begin(), values.end(), mix(round, from));
          return values;
        };
        std::vector<uint32_t> sent = stream(rank), got(stream(peer).size());
        const auto receive = group.messenger().start({false, span_of(got), kWord, peer, 0}, hooks);
        group.messenger().wait(
            *group.messenger().start({true, span_of(sent), kWord, peer, 0}, hooks), hooks);
        group.messenger().wait(*receive, hooks);
        CHECK(got == stream(peer));
      }
    });
  }
}

TEST(aligned_streams_go_as_strings_in_one_direction_or_both) {
  constexpr size_t kWords = 10 * kFragmentBytes / 4;
  struct alignas(kLineBytes) Tensor {
    uint32_t words[kWords];
  };
  World world(2, {.string_copies = true});
  world.run([&](ShmTransport& group, int rank, WaitHooks& hooks) {
    const auto sent = std::make_unique<Tensor>(), got = std::make_unique<Tensor>();
    // Round 0, the last, is an aligned stream from rank 0.
    for (int round = 24; round >= 0; --round) {
      const size_t count = kWords - mix(round, 0) % 20000, from = round % 4 == 3, to = round % 5;
      const bool both = round % 3 == 1;
      std::ranges::fill(got->words, 0);
      std::iota(sent->words + from, std::end(sent->words), mix(round, rank));
      std::vector<std::shared_ptr<Transfer>> transfers;
      for (const bool sends : {false, true}) {
        if (!both && sends != (rank == round % 2)) continue;
        const Span data = span_of(sends ? sent->words + from : got->words + to, count - 8);
        transfers.push_back(group.messenger().start({sends, data, kWord, 1 - rank, 0}, hooks));
      }
      for (const auto& transfer : transfers) group.messenger().wait(*transfer, hooks);
      if (transfers[0]->is_send) continue;
      std::vector<uint32_t> expected(kWords);
      std::iota(&expected[to], &expected[to + count - 8], mix(round, 1 - rank));
      CHECK(std::ranges::equal(got->words, expected));
    }
  });
  CHECK(
      std::ranges::any_of(Segment(world.memory, 2, {}).ring(0, 1).slots, [](const RingSlot& slot) {
        return slot.message.kind == ControlMessage::kFragmentUnclaimed;
      }));
}

TEST(a_pair_trades_eager_blocks_and_keeps_room_for_four_of_the_largest) {
  World world(2);
  NoHooks hooks;
  // One thread plays both ranks, so every send must end without its receive.
  const auto pass = [&](int from, size_t bytes, int count, uint32_t seed) {
    ShmMessenger &sender = world.groups[from]->messenger(),
                 &receiver = world.groups[1 - from]->messenger();
    std::vector<uint32_t> sent(bytes / 4), got(bytes / 4);
    for (int index = 0; index < count; ++index) {
      std::iota(sent.begin(), sent.end(), seed + index);
      const auto send = sender.start({true, span_of(sent), kWord, 1 - from, 0}, hooks);
      CHECK(sender.wait(*send, hooks, deadline_in(10)));
    }
    for (int index = 0; index < count; ++index) {
      receiver.wait(*receiver.start({false, span_of(got), kWord, from, 0}, hooks), hooks);
      std::iota(sent.begin(), sent.end(), seed + index);
      CHECK(got == sent);
    }
  };

  pass(0, kBlockBytes, 1, 0);
  pass(1, kBlockBytes - 4, 1, 1);
  const ControlMessage reply = Segment(world.memory, 2, {}).ring(1, 0).slots[0].message;
  CHECK(reply.kind == ControlMessage::kEagerTraded);
  for (int round = 0; round < 300; ++round) {
    const uint64_t seed = mix(round, 1);
    const size_t bytes = kEagerBytes - mix(round / 4, 2) % 8 * kBlockBytes - seed % 64 * 4;
    round % 7 ? pass(seed >> 20 & 1, bytes, 1 + (seed >> 30) % 2, seed)
              : pass(seed >> 20 & 1, kEagerBytes, 4, seed);
  }
}

TEST(a_receive_from_any_source_learns_its_sender) {
  World(4).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    uint32_t value = rank, senders = 0;
    for (int count = rank ? 1 : 3; count > 0; --count) {
      const auto transfer = group.messenger().start(
          {rank != 0, span_of(&value, 1), kWord, rank ? 0 : kAnySource, 7}, hooks);
      group.messenger().wait(*transfer, hooks);
      if (rank == 0) CHECK(transfer->peer == static_cast<int>(value));
      senders |= 1 << value;
    }
    if (rank == 0) CHECK(senders == 0b1110);
  });
}

TEST(a_transfer_ends_without_a_waiter) {
  World(2).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    for (int index = 0; index < 10; ++index) {
      const auto expected = message(0, 1, index);
      auto values = rank == 0 ? expected : std::vector<uint32_t>(expected.size());
      // For the first few, the receiver's thread has stopped ticking.
      if (rank == 0 && index < 3) std::this_thread::sleep_for(2 * kIdleTicks * kProgressTick);
      const auto transfer =
          group.messenger().start({rank == 0, span_of(values), kWord, 1 - rank, 0}, hooks);
      while (!transfer->ended()) std::this_thread::yield();
      CHECK(values == expected);
    }
  });
}

TEST(unmatched_eager_messages_are_bounded_and_outlive_their_sender) {
  for (const size_t count : {size_t{1}, kEagerBytes / 4}) {
    World world(2);
    NoHooks hooks;
    ShmMessenger &sender = world.groups[0]->messenger(), &receiver = world.groups[1]->messenger();
    const size_t eager = count == 1 ? RingWriter::kInlineCredits + 3 * kBlocks / 4 : 6;
    std::vector<uint32_t> values(count);
    const Message send{true, span_of(values), kWord, 1, 0};
    for (values[0] = 0; values[0] < eager; ++values[0])
      sender.wait(*sender.start(send, hooks), hooks);
    CHECK(!sender.wait(*sender.start(send, hooks), hooks, deadline_in(0.02)));
    world.groups[0].reset();

    const auto receive = [&] {
      receiver.wait(*receiver.start({false, span_of(values), kWord, 0, 0}, hooks), hooks);
    };
    for (size_t index = 0; index < eager; ++index) {
      receive();
      CHECK(values[0] == index);
    }
    CHECK(says(failure_of(receive), "rank 10 had left"));
  }
}

TEST(a_message_in_the_heap_is_copied_from_there_while_its_sender_stays) {
  for (const bool stays : {true, false}) {
    World world(2);
    NoHooks hooks;
    std::vector<uint32_t> expected(300'001), got(expected.size());
    std::iota(expected.begin(), expected.end(), 1);
    const Span lent{world.heaps[0]->allocate(4 * expected.size()), 4 * expected.size()};
    std::memcpy(lent.data, expected.data(), lent.size);
    const auto send = world.groups[0]->messenger().start({true, lent, kWord, 1, 0}, hooks);
    CHECK(Segment(world.memory, 2, {}).ring(0, 1).slots[0].message.kind == ControlMessage::kLoan);
    if (!stays) world.groups[0].reset();
    ShmMessenger& p2p = world.groups[1]->messenger();
    const auto receive = [&] {
      p2p.wait(*p2p.start({false, span_of(got), kWord, 0, 0}, hooks), hooks);
    };
    if (stays) {
      receive();
      CHECK(got == expected && world.groups[0]->messenger().wait(*send, hooks));
    } else {
      CHECK(says(failure_of(receive), "rank 10 had left"));
    }
  }
}

TEST(a_dozing_thread_takes_over_whether_the_peer_waits_polls_or_does_neither) {
  World(2).run([](ShmTransport& group, int rank, WaitHooks& hooks) {
    ShmMessenger& engine = group.messenger();
    engine.set_cores(Cores::kTaken);
    std::vector<uint32_t> out(kEagerBytes), in(kEagerBytes);
    for (uint32_t round = 0; round < 9; ++round) {
      std::ranges::fill(out, 2 * round + rank);
      for (int streak = 30; streak >= 0; --streak) {
        const auto receive = engine.start({false, span_of(in), kWord, 1 - rank, 0}, hooks);
        const auto send = engine.start({true, span_of(out), kWord, 1 - rank, 0}, hooks);
        const int way = streak ? 0 : rank ? round % 3 : 2;
        for (const auto& each : {receive, send}) {
          if (way == 0) engine.wait(*each, hooks);
          while (way == 1 ? !engine.poll(*each) : !each->ended()) std::this_thread::yield();
        }
      }
      CHECK(in == std::vector<uint32_t>(kEagerBytes, 2 * round + 1 - rank));
    }
  });
}

TEST(threads_share_an_engine) {
  World(2).run([](ShmTransport& group, int rank, WaitHooks&) {
    const auto ping_pong = [&](int tag) {
      NoHooks hooks;
      for (int index = 0; index < 100; ++index) {
        const bool sends = index % 2 == rank;
        const auto expected = message(tag, 0, index);
        auto values = sends ? expected : std::vector<uint32_t>(expected.size());
        const Message one{sends, span_of(values), kWord, 1 - rank, tag};
        group.messenger().wait(*group.messenger().start(one, hooks, /*attended=*/true), hooks);
        CHECK(values == expected);
      }
    };
    std::jthread other(ping_pong, 1);
    ping_pong(0);
  });
}

}  // namespace
}  // namespace commbackend::shm::test
