// The memory through which a host's ranks hand each other what crosses the network. It has no flags
// of its own: barriers of the host's shm transport order every access.
//
// A rank's region has its block and the table (opening.h), and then its rows (pipeline.h).
#pragma once

#include <memory>

#include "calls/mismatch.h"
#include "hybrid/config.h"
#include "shm/memory/mapping.h"

namespace commbackend::hybrid {

// What a rank says in an opening. In a block its payload follows it.
struct Entry {
  CallSignature signature;
  uint32_t rides;  // its input is its payload, even if that is empty
  uint32_t payload_bytes;
  uint64_t payload_offset;  // in the table
};

class BoardLayout {
 public:
  static constexpr int kRows = 4;

  BoardLayout(const Hosts& hosts, const Tuning& tuning)
      : block_bytes_(round_up(sizeof(Entry) + tuning.small_bytes, kLineBytes)),
        table_bytes_(hosts.ranks() * sizeof(Entry) + tuning.small_bytes),
        row_bytes_(tuning.row_bytes),
        front_bytes_(round_up(block_bytes_ + table_bytes_, kLargestPageBytes)) {}

  // The part of a region that is reserved at set-up. The rows are reserved on first use.
  size_t front_bytes() const { return front_bytes_; }
  size_t region_bytes() const {
    return front_bytes_ + round_up(kRows * row_bytes_ + shm::kSkewPeriod, kLargestPageBytes);
  }

 protected:
  static constexpr size_t kLargestPageBytes = 64 << 10;

  size_t block_bytes_, table_bytes_, row_bytes_, front_bytes_;
};

class Board : private BoardLayout {
 public:
  Board(std::shared_ptr<shm::Mapping> memory, const Hosts& hosts, const Tuning& tuning)
      : BoardLayout(hosts, tuning), memory_(std::move(memory)) {
    if (memory_->regions() != std::ssize(hosts.neighbours()) ||
        memory_->region_bytes() != region_bytes()) {
      throw std::invalid_argument("the memory does not have the host's layout");
    }
    memory_->hide_from_children();
    memory_->leave_out_of_dumps();
  }

  Span block(int position) const { return {memory_->region(position), block_bytes_}; }
  Span table() const { return {memory_->region(0) + block_bytes_, table_bytes_}; }
  Span rows(int position) const {
    return {memory_->region(position) + front_bytes_ + shm::skew_of(position), kRows * row_bytes_};
  }
  // Pieces take the rows in turn.
  Span row(int position, uint64_t piece) const {
    return rows(position).clip(piece % kRows * row_bytes_, row_bytes_);
  }

 private:
  const std::shared_ptr<shm::Mapping> memory_;
};

}  // namespace commbackend::hybrid
