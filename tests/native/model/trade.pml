/* shm/p2p/protocol.cpp: a block goes back and forth with a pair's messages, until the rank that last read
 * it releases it, and its owner takes it again.
 * Faults: a relaxed 1, stamp store; 2, stamp load; 3, release of the block; 4, collection of it. */
#define RANKS 2
#define MESSAGES 5
#define ATOMICS 3
#define STORES MESSAGES
#define PLAINS 1
#include "memory.pml"

#define OWNER 0
#define STAMP(rank) (rank)
#define RELEASED 2
#define BLOCK 0

byte sent;

inline send() {
  sent++;
  write(self, BLOCK, sent);
  store_next(self, STAMP(self), UNLESS_FAULT(1))
}

proctype member(byte self) {
  byte received = 0, collected = 0;
  if
  :: self == OWNER -> send()
  :: else
  fi;
end:
  do
  :: atomics[STAMP(1 - self)].count > received ->
     received++;
     load(self, STAMP(1 - self), received, UNLESS_FAULT(2));
     expect(self, BLOCK, sent);
     if
     :: sent < MESSAGES -> send()
     :: self != OWNER -> store_next(self, RELEASED, UNLESS_FAULT(3))
     :: sent == MESSAGES
     fi
  :: self == OWNER && atomics[RELEASED].count > collected && sent < MESSAGES ->
     collected++;
     load(self, RELEASED, collected, UNLESS_FAULT(4));
     send()
  od
}

init { atomic { run member(0); run member(1) } }
