// How every collective starts: each rank learns every rank's signature of the user's call and, if
// the call is small, its input.
//
// Each rank writes its block to the board. After a barrier, the hosts' first ranks gather all
// blocks over the first rail, and each lays them out in its host's table. After another barrier,
// every rank reads the table. The steps are the same whatever the call is, so ranks whose calls
// differ still meet. A block is read only between the two barriers, and the table is written only
// there, so one of each is enough.
#pragma once

#include "hybrid/board.h"
#include "hybrid/health.h"

namespace commbackend::hybrid {

// One thread uses it at a time.
class Opening {
 public:
  Opening(Components& components, HybridHealth& health, const Board& board, const Hosts& hosts,
          const GroupConfig& config, const Tuning& tuning);

  // Ranks whose calls agree give the same answer, except in an all-to-all.
  bool is_small(const Call& call) const;
  // Throws if the ranks' calls differ, other than in the sizes of an all-to-all. With `small`, this
  // rank's input rides along. Returns whether every rank's has.
  bool run(const NumberedCall& numbered, const Call* small, WaitHooks& hooks);

  // These two read the last opening's table.
  bool sizes_add_up() const;
  // Fills the outputs from the inputs that have ridden along. `reduce` is null if the call has
  // none.
  void complete(const Call& call, Reducer reduce);

 private:
  Entry& entry(int rank) const { return reinterpret_cast<Entry*>(board_.table().data)[rank]; }
  // The `bytes` from `offset` on.
  byte* payload(int rank, size_t offset, size_t bytes) const;
  void write_block(const NumberedCall& numbered, const Call* small);
  void gather_blocks(WaitHooks& hooks);

  Components& components_;
  HybridHealth& health_;
  const Board& board_;
  const Hosts& hosts_;
  const GroupConfig& config_;
  const size_t small_bytes_;
  std::vector<const byte*> addends_;
};

}  // namespace commbackend::hybrid
