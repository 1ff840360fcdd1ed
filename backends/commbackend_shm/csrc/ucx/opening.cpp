#include "ucx/opening.h"

namespace commbackend::ucx {

Opening::Opening(Links& links, BufferPool& buffers, const GroupConfig& config)
    : links_(links), buffers_(buffers), rank_(config.rank), size_(config.size()), ends_{0} {
  rounds_ = std::vector<Round>(std::bit_width(static_cast<unsigned>(size_ - 1)));
  for (int hops = 1; Round& round : rounds_) round.hops = std::exchange(hops, 2 * hops);
  round_ = rounds_.size();
}

void Opening::begin(const CallSignature& signature, std::span<const Span> payload, Span piece) {
  ++number_;
  BlockFront own{signature, 0};
  for (const Span& span : payload) own.payload_bytes += span.size;
  blocks_.clear();
  append(bytes_of(own));
  for (const Span& span : payload) append(span);
  ends_ = {0, blocks_.size()};
  round_ = 0;
  continue_rounds(piece);
}

void Opening::continue_rounds(Span piece) {
  for (; round_ < rounds_.size(); piece = {}) {
    Round& round = rounds_[round_];
    round.mark = links_.send(rank_at(size_ - round.hops), Kind::kOpening,
                             {blocks_.data(), ends_[blocks_in(round)]}, piece);
    if (round.early.empty()) return;
    finish_round(round.early.front().span);
    round.early.pop_front();
  }
}

void Opening::receive(int sender, Span blocks) {
  const auto round = std::ranges::find(rounds_, hops_to(sender), &Round::hops);
  if (round == rounds_.end()) throw CorruptFrame();
  if (std::cmp_not_equal(round - rounds_.begin(), round_)) {
    return round->early.push_back(buffers_.copy_of(blocks));
  }
  finish_round(blocks);
  continue_rounds({});
}

void Opening::finish_round(Span blocks) {
  append(blocks);
  for (int count = blocks_in(rounds_[round_]); count > 0; --count) {
    const auto next = read_front<BlockFront>(take_front(blocks, sizeof(BlockFront)));
    if (take_front(blocks, next.payload_bytes).size != next.payload_bytes) throw CorruptFrame();
    ends_.push_back(ends_.back() + sizeof(BlockFront) + next.payload_bytes);
  }
  if (blocks.size) throw CorruptFrame();
  ++round_;
}

bool Opening::has_left_host() const {
  return std::ranges::all_of(rounds_, [&](const Round& round) {
    return links_.has_left_host(rank_at(size_ - round.hops), round.mark);
  });
}

std::vector<int> Opening::awaited() const {
  std::vector<int> ranks;
  for (size_t index = 0; const Round& round : rounds_) {
    if (index++ >= round_ && round.early.empty()) ranks.push_back(rank_at(round.hops));
    const int target = rank_at(size_ - round.hops);
    if (!links_.has_left_host(target, round.mark)) ranks.push_back(target);
  }
  return ranks;
}

Opening::BlockFront Opening::front(int rank) const {
  BlockFront front;
  std::memcpy(&front, blocks_.data() + ends_[hops_to(rank)], sizeof(front));
  return front;
}

Span Opening::payload(int rank) {
  const size_t start = ends_[hops_to(rank)] + sizeof(BlockFront);
  return {blocks_.data() + start, ends_[hops_to(rank) + 1] - start};
}

}  // namespace commbackend::ucx
