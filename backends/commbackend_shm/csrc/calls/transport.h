// What a native backend implements. The queue, coalescing blocks, handles, entries and c10d's
// methods are written against this interface alone.
//
// A transport is one rank's end of one group. Every rank of the group builds its own, and no rank
// makes a call before all of them have done so. A `Communicator` then owns it.
//
// Threads. `execute`, `post`, `can_finish_at_once` and `count_skipped_call` are called by one
// thread at a time, in the same order on every rank. It is not always the same thread, but
// `CallQueue` orders each call after the one before it, so the state that only they use needs no
// lock. The `Health` and the `Messenger` are used by any thread at any time, also during `execute`.
// No thread of a transport's own may touch Python.
//
// Waiting. A call that has to wait for more than a few microseconds first tells
// `WaitHooks::will_block`, which gives up the GIL. `spin_until` does that. While it sleeps, it
// wakes at least once per `kTick` and calls `Health::check_collective`, which ends the wait for an
// interrupt, a lost peer or the timeout.
//
// Failure. The first failure is final: the transport records it with `Health::fail` and throws what
// that returns, and every later call throws it again. When a call has thrown, the transport no
// longer touches its memory, and the contents of its outputs are undefined.
#pragma once

#include "calls/call.h"
#include "calls/health.h"
#include "calls/messenger.h"

namespace commbackend {

class Transport {
 public:
  // It closes the transport if nobody has.
  virtual ~Transport() = default;

  // The backend's name, for the names of threads. These four are valid for the transport's life.
  virtual const char* name() const = 0;
  virtual const GroupConfig& config() const = 0;
  virtual Health& health() = 0;
  virtual Messenger& messenger() = 0;

  // Runs a collective to its end. It throws `Failure` or `Interrupted`.
  //
  // The ranks compare `header_of(call)` and their counts of skipped calls before any output is
  // written, and fail with `mismatch` if those differ. Reductions combine the inputs in rank order.
  // `Coalescer` turns a coalesced call into single ones, for a transport that has no better way.
  virtual void execute(const Call& call, WaitHooks& hooks) = 0;

  // Counts a call that was switched off, so that the next live call exposes a rank that skipped
  // alone. It sends nothing, and throws if the group has failed.
  virtual void count_skipped_call() = 0;

  // How much of a call `post` has done.
  enum class Posted {
    kNothing,
    kPart,
    kAll,  // the peers can finish the call without any more help from this rank
  };
  // Optional. Sends this rank's side of a small call without waiting for any peer, so that an async
  // call needs no other thread. Unless it answers `kNothing`, the next call to be executed is this
  // one, and posting it again before then does nothing more. If the group fails in between, the
  // call is never executed, and its memory may be freed: keep no pointer into it.
  virtual Posted post(const Call&) { return Posted::kNothing; }
  // Whether executing the posted call would not have to wait. It does not block.
  virtual bool can_finish_at_once() { return false; }

  // Closes the `Health`, ends each pending transfer as failed, stops the transport's threads, and
  // lets the peers see that this rank has left. Any thread may call it, more than once. Other
  // threads may still be inside a call or a wait, which must then throw within a `kTick`; the
  // transport is destroyed only after they have returned.
  virtual void close() = 0;
};

}  // namespace commbackend
