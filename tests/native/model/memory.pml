/* C++'s release, acquire and relaxed orders, and its fences, for atomics with one writer each.
 *
 * Each rank has a vector clock of what happens before it. An atomic keeps its whole history, and a
 * load may return any store that is not older than one that the rank has read, or that happens
 * before it. A plain access asserts that each conflicting one happens before it, so a model that
 * passes has no data race, and its plain reads see the latest write.
 *
 * A model defines RANKS, ATOMICS, STORES (the most to one atomic) and PLAINS. An atomic counts up:
 * its n-th store has the value n. With -DFAULT=n, a model has a deliberate fault that must be found.
 */
#ifndef FAULT
#define FAULT 0
#endif
#define UNLESS_FAULT(n) (FAULT != n)

typedef Clock { byte at[RANKS] };
typedef Store { byte time; Clock released };
typedef Atomic { byte writer; byte count; Store stores[STORES + 1]; byte seen[RANKS] };
typedef Plain { byte value; byte writer; byte written; byte read[RANKS] };

Clock clocks[RANKS];
Clock fences;
Atomic atomics[ATOMICS];
Plain plains[PLAINS];
hidden byte i;

/* A rank's own entry counts its finished epochs, so its present one is the next. */
#define NOW(me) (clocks[me].at[me] + 1)
#define PRECEDES(who, time, me) (who == me || time <= clocks[me].at[who])

inline join(into, from) {
  for (i : 0 .. RANKS - 1) {
    into.at[i] = (from.at[i] > into.at[i] -> from.at[i] : into.at[i])
  }
  skip
}

inline store_next(me, a, release) {
  d_step {
    clocks[me].at[me]++;
    atomics[a].writer = me;
    atomics[a].count++;
    atomics[a].stores[atomics[a].count].time = clocks[me].at[me];
    if
    :: release -> join(atomics[a].stores[atomics[a].count].released, clocks[me])
    :: else
    fi
  }
}

/* Returns any value that it may and that is at least `least`, in atomics[a].seen[me]. It blocks
 * until there is one, as a polling loop does. */
#define SEEN(me, a) atomics[a].seen[me]
#define HAS_NEWER(me, a) (SEEN(me, a) < atomics[a].count)
#define IS_STALE(me, a) \
  PRECEDES(atomics[a].writer, atomics[a].stores[SEEN(me, a) + 1].time, me)
inline load(me, a, least, acquire) {
  atomic {
    atomics[a].count >= least;
    do
    :: HAS_NEWER(me, a) -> SEEN(me, a)++
    :: SEEN(me, a) >= least && !(HAS_NEWER(me, a) && IS_STALE(me, a)) -> break
    od;
    if
    :: acquire -> d_step { join(clocks[me], atomics[a].stores[SEEN(me, a)].released) }
    :: else
    fi
  }
}

/* It orders plain accesses too, which C++'s does not, so only wake.pml uses it. */
inline fence(me) {
  d_step { join(fences, clocks[me]); join(clocks[me], fences) }
}

inline expect(me, p, expected) {
  d_step {
    assert(PRECEDES(plains[p].writer, plains[p].written, me));
    assert(plains[p].value == expected);
    plains[p].read[me] = NOW(me)
  }
}

inline write(me, p, next) {
  d_step {
    assert(PRECEDES(plains[p].writer, plains[p].written, me));
    for (i : 0 .. RANKS - 1) {
      assert(PRECEDES(i, plains[p].read[i], me));
      plains[p].read[i] = 0
    }
    plains[p].value = next;
    plains[p].writer = me;
    plains[p].written = NOW(me)
  }
}
