/* shm/sync/channel.cpp and p2p/progress.cpp: a rank falls asleep while its peer publishes news. A lost
 * wake-up is a deadlock here. Faults: no fence 1, in the sleeper; 2, in the publisher. */
#define RANKS 2
#define ATOMICS 2
#define STORES 1
#define PLAINS 1
#include "memory.pml"

#define NEWS 0
#define SLEEPERS 1

bit doorbell;

inline store_and_look(me, mine, theirs) {
  store_next(me, mine, true);
  if
  :: FAULT != me + 1 -> fence(me)
  :: else
  fi;
  load(me, theirs, 0, true)
}

active proctype sleeper() {
  store_and_look(0, SLEEPERS, NEWS);
  SEEN(0, NEWS) || doorbell
}

active proctype publisher() {
  store_and_look(1, NEWS, SLEEPERS);
  doorbell = SEEN(1, SLEEPERS)
}
