#pragma once

#include <algorithm>

#include "calls/config.h"
#include "ucx/frames.h"

namespace commbackend::ucx {

// Every member of a group must have the same tuning, since it decides what is sent.
struct Tuning {
  size_t piece_bytes = kPieceBytes;  // a multiple of `kLineBytes`
  // What a rank may have to stage of one peer's stream. At least two pieces.
  size_t window_bytes = 2 << 20;
  // The largest input that rides in an opening. Above it, the bytes that each rank would pass on
  // take longer at 10 Gbit/s than a message to every peer does.
  size_t small_bytes = 8 << 10;

  // In a larger group the windows shrink, so that together they stay near 16 MiB.
  static Tuning for_size(int ranks) {
    Tuning tuning;
    while (tuning.window_bytes > 64 << 10 && tuning.window_bytes * (ranks - 1) > 16 << 20) {
      tuning.window_bytes /= 2;
    }
    tuning.piece_bytes = std::min(tuning.piece_bytes, tuning.window_bytes / 4);
    return tuning;
  }
};

// What each member tells the others before the group is made.
struct Member {
  std::string contact;  // its worker's
  uint64_t token;       // random, and new for each group
};

struct Config : GroupConfig {
  std::vector<Member> members;
  Tuning tuning;
};

}  // namespace commbackend::ucx
