/* shm/sync/channel.h: a pair trades its buffers in each round of a step, which has one or two.
 * A step that uses no buffer has one, which trades nothing.
 * Faults: 1, a relaxed flag store; 2, a relaxed flag load; 3, a write after the flag. */
#define RANKS 2
#define STEPS 4
#define ATOMICS 4
#define STORES 4
#define PLAINS 4
#include "memory.pml"

#define SLOT(rank) (2 * rank + step % 2)
#define HELD ((me + round) % 2)

byte rounds[STEPS + 1];
bool keeps[STEPS + 1];

proctype member(byte me) {
  byte step, half, round = 0, stamps[2];
  write(me, HELD, 1);
  for (step : 1 .. STEPS) {
    for (half : 1 .. rounds[step]) {
      store_next(me, SLOT(me), UNLESS_FAULT(1));
      if
      :: FAULT == 3 -> write(me, HELD, round + 1)
      :: else
      fi;
      stamps[step % 2]++;
      load(me, SLOT((1 - me)), stamps[step % 2], UNLESS_FAULT(2));
      if
      :: keeps[step] -> expect(me, HELD, round + 1)
      :: else -> round++; expect(me, HELD, round)
      fi;
      write(me, HELD, round + 1)
    }
  }
}

init {
  byte step;
  atomic {
    for (step : 1 .. STEPS) {
      if
      :: rounds[step] = 1
      :: rounds[step] = 2
      :: rounds[step] = 1; keeps[step] = true
      fi
    }
    run member(0);
    run member(1)
  }
}
