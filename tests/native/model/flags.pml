/* shm/sync/channel.h: three ranks in lock step, with two sets of slots and buffers.
 * With -DDOMAINS, rank 0 leads ranks 0 and 1, and rank 2 is a domain of its own.
 * Faults: 1, a relaxed flag store; 2, a relaxed flag load; 3, one buffer. */
#define RANKS 3
#define STEPS 4
#define ATOMICS 12
#define STORES 2
#define PLAINS 12
#include "memory.pml"

#define SLOT(rank) (2 * rank + step % 2)
#define SUMMARY(rank) (6 + SLOT(rank))
#define BUFFER(rank) (2 * rank + (FAULT == 3 -> 0 : step % 2))
#define STAMP ((step + 1) / 2)

active [RANKS] proctype member() {
  byte me = _pid, step, peer;
  for (step : 1 .. STEPS) {
    write(me, BUFFER(me), step);
    store_next(me, SLOT(me), UNLESS_FAULT(1));
#ifdef DOMAINS
    if
    :: me == 0 -> load(me, SLOT(1), STAMP, true); expect(me, BUFFER(1), step)
    :: else
    fi;
    if
    :: me != 1 -> write(me, SUMMARY(me), step); store_next(me, SUMMARY(me), true)
    :: else
    fi;
    load(me, SUMMARY(0), STAMP, true);
    load(me, SUMMARY(2), STAMP, UNLESS_FAULT(2));
    expect(me, SUMMARY(0), step);
    expect(me, SUMMARY(2), step);
#else
    for (peer : 0 .. RANKS - 1) { load(me, SLOT(peer), STAMP, UNLESS_FAULT(2)) }
#endif
    for (peer : 0 .. RANKS - 1) { expect(me, BUFFER(peer), step) }
  }
}
