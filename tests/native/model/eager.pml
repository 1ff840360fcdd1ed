/* shm/p2p/ring.h and p2p/pool.h: eager messages through a ring of two slots and a pool of one block.
 * Each is inline or in the block, and the receiver may leave the block unmatched while it goes on.
 * Faults: a relaxed 1, stamp store; 2, stamp load; 3, `read` store; 4, release of the block. */
#define RANKS 2
#define MESSAGES 5
#define ATOMICS 4
#define STORES MESSAGES
#define PLAINS 3
#include "memory.pml"

#define SENDER 0
#define RECEIVER 1
#define SLOT (number % 2)
#define STAMP ((number + 1) / 2)
#define READ 2
#define RELEASED 3
#define BLOCK 2

bit in_block[MESSAGES + 1];

active proctype sender() {
  byte number, taken = 0;
  for (number : 1 .. MESSAGES) {
    if
    :: number - SEEN(SENDER, READ) > 2 -> load(SENDER, READ, number - 2, true)
    :: else
    fi;
    if
    :: skip
    :: atomics[RELEASED].count == taken ->
       load(SENDER, RELEASED, taken, true);
       taken++;
       in_block[number] = true;
       write(SENDER, BLOCK, number)
    fi;
    write(SENDER, SLOT, number);
    store_next(SENDER, SLOT, UNLESS_FAULT(1))
  }
}

active proctype receiver() {
  byte number = 1, unmatched = 0;
  do
  :: number <= MESSAGES ->
     load(RECEIVER, SLOT, STAMP, UNLESS_FAULT(2));
     expect(RECEIVER, SLOT, number);
     unmatched = (in_block[number] -> number : unmatched);
     store_next(RECEIVER, READ, UNLESS_FAULT(3));
     number++
  :: unmatched ->
     expect(RECEIVER, BLOCK, unmatched);
     store_next(RECEIVER, RELEASED, UNLESS_FAULT(4));
     unmatched = 0
  :: number > MESSAGES && !unmatched -> break
  od
}
