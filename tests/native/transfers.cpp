#include "harness.h"

namespace shm::test {
namespace {

constexpr DType kType = DType::kUInt32;

std::vector<uint32_t> message(int from, int to, int index) {
  const uint64_t seed = mix(from * 64 + to, index);
  std::vector<uint32_t> values(index % 8 == 0 ? seed % (5 * kFragmentBytes / 4) : seed % 3 * 10);
  for (size_t at = 0; at < values.size(); ++at) values[at] = seed + at;
  return values;
}

TEST(many_pending_messages_match_by_tag_and_keep_their_order) {
  constexpr int kSize = 3, kMessages = 4 * kRingMessages, kTags = 4;
  World(kSize).run([&](Group& group, int rank, WaitHooks& hooks) {
    std::map<std::pair<int, int>, std::vector<uint32_t>> sent, received;
    std::vector<std::shared_ptr<Transfer>> transfers;
    for (const int peer : {(rank + 1) % kSize, (rank + 2) % kSize}) {
      for (int index = 0; index < kMessages; ++index) {
        const Span data = span_of(sent[{peer, index}] = message(rank, peer, index));
        transfers.push_back(group.p2p().start(true, data, kType, peer, index % kTags));
      }
      group.barrier(hooks);  // pending sends hold up no collective
      for (int tag = kTags - 1; tag >= 0; --tag) {
        for (int index = tag; index < kMessages; index += kTags) {
          auto& values = received[{peer, index}];
          values.resize(message(peer, rank, index).size());
          transfers.push_back(group.p2p().start(false, span_of(values), kType, peer, tag));
        }
      }
    }
    for (const auto& transfer : transfers) group.p2p().wait(*transfer, hooks);
    for (const auto& [key, values] : received)
      CHECK(values == message(key.first, rank, key.second));
  });
}

TEST(a_receive_from_any_source_learns_its_sender) {
  World(4).run([](Group& group, int rank, WaitHooks& hooks) {
    uint32_t value = rank, senders = 0;
    for (int count = rank ? 1 : 3; count > 0; --count) {
      const auto transfer =
          group.p2p().start(rank != 0, span_of(&value, 1), kType, rank ? 0 : kAnySource, 7);
      group.p2p().wait(*transfer, hooks);
      if (rank == 0) CHECK(transfer->peer == static_cast<int>(value));
      senders |= 1 << value;
    }
    if (rank == 0) CHECK(senders == 0b1110);
  });
}

TEST(a_transfer_ends_without_a_waiter) {
  World(2).run([](Group& group, int rank, WaitHooks&) {
    const auto expected = message(0, 1, 0);
    auto values = rank == 0 ? expected : std::vector<uint32_t>(expected.size());
    const auto transfer = group.p2p().start(rank == 0, span_of(values), kType, 1 - rank, 0);
    while (!transfer->done) std::this_thread::yield();
    CHECK(values == expected);
  });
}

}  // namespace
}  // namespace shm::test
