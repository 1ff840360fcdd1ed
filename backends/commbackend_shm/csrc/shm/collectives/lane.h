// What one thread needs to take part in a collective.
#pragma once

#include "kernels/copier.h"
#include "shm/collectives/loans.h"
#include "shm/sync/channel.h"
#include "shm/sync/route.h"

namespace commbackend::shm {

// How a call's copies treat the cache, going by the size of its tensors. The fields are `Copy`'s.
struct CachePolicy {
  bool cold, past_cache;
};

struct Lane {
  Channel channel;
  Copier copier;
  RouteSelector route;
  Loans& loans;
  std::vector<const byte*> inputs;  // a reducer's
  // A call that is posted runs twice: up to its flag, and then from there on.
  enum Phase { kWhole, kPosting, kResuming } phase = kWhole;

  // Begins a step, whose data `fill` stages. Returns false if the call ends here for now.
  // `common_bytes` is `Channel::next_step`'s.
  template <class Fill>
  bool step(size_t width, bool reduces, Fill fill, size_t common_bytes = SIZE_MAX) {
    if (phase == kResuming) {
      phase = kWhole;
      await_peers();
      return true;
    }
    channel.next_step(common_bytes);
    fill();
    if (phase == kWhole) return sync(width, reduces), true;
    copier.flush();
    channel.publish();
    channel.wake_sleepers();
    phase = kResuming;
    return false;
  }

  void stage(byte* outbox, Span data, CachePolicy policy) {
    copier.add({outbox, data.data, data.size, policy.cold, route.via_memory(data.size)});
  }
  void unstage(Span output, byte* outbox, CachePolicy policy) {
    const bool claims = channel.claims() && output.size > kInlineBytes;
    copier.add({output.data, outbox, output.size, policy.cold, policy.past_cache, claims});
  }
  // The bytes from `at` on of what `peer` has for this rank, from its `outbox` unless it lends
  // them.
  void receive(Span output, int peer, size_t at, byte* outbox, CachePolicy policy) {
    if (!loans.from(peer)) return unstage(output, outbox, policy);
    copy(output, loans.borrow(peer, at, output.size), policy);
  }
  // From a tensor, which can be the output itself.
  void copy(Span output, byte* source, CachePolicy policy) {
    if (output.data == source) return;
    copier.add({output.data, source, output.size, policy.cold, policy.past_cache});
  }
  // The flag says that this rank has both filled its buffer and finished with its peers' last
  // ones. `width` is the size of the step's parts.
  void sync(size_t width, bool reduces = false) {
    copier.flush();
    const bool samples = route.wants_sample(width, reduces);
    if (samples) channel.write_probe();
    channel.publish();
    await_peers();
    if (samples) route.sample(channel.peer_probe());
  }
  void barrier() {
    channel.next_step(0);
    sync(0);
  }
  void await_peers() {
    const bool announced = channel.announcing();
    channel.await_peers();
    if (announced) loans.collect(channel);
  }
};

}  // namespace commbackend::shm
