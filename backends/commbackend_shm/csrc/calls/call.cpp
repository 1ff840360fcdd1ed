#include "calls/call.h"

#include <utility>

#include "kernels/copier.h"

namespace commbackend {
namespace {

// Copies what fits, and zeroes the rest.
void fill(Span output, Span input) {
  const size_t copied = std::min(output.size, input.size);
  if (output.data != input.data) copy_now(output.data, input.data, copied);
  std::fill(output.data + copied, output.data + output.size, byte{});
}

}  // namespace

uint64_t Parts::digest() const {
  uint64_t digest = 0;
  bool equal = true;
  for (const Span& part : list_) {
    digest = mix(digest, part.size);
    equal &= part.size == list_[0].size;
  }
  return equal ? 0 : digest;
}

void SpanList::spill(Span span) {
  if (size_ == kFew) {
    many_.reserve(32);
    many_.assign(few_, few_ + kFew);
  }
  many_.push_back(span);
}

bool Call::conflicts_with(Span memory, bool writes) const {
  const auto touches = [&](Span span) { return span.overlaps(memory); };
  return std::ranges::any_of(outputs, touches) || (writes && std::ranges::any_of(inputs, touches));
}

size_t Call::bytes() const {
  size_t written = 0, read = 0;
  for (const Span& span : outputs) written += span.size;
  for (const Span& span : inputs) read += span.size;
  return std::max(written, read);
}

std::optional<Collective> Call::coalesced_form() const {
  using enum Collective;
  for (const auto& [single, coalesced] : {std::pair{kAllReduce, kAllReduceCoalesced},
                                          {kBroadcast, kBroadcastCoalesced},
                                          {kAllGather, kAllGatherCoalesced},
                                          {kReduceScatter, kReduceScatterCoalesced}}) {
    if (collective == single || collective == coalesced) return coalesced;
  }
  return {};
}

void Call::fill_locally(int rank, int size) const {
  using enum Collective;
  const auto each_pair = [&](auto action) {
    for (size_t index = 0; index < outputs.size(); ++index) action(outputs[index], inputs[index]);
  };
  const auto fill_each = [&](Parts parts, Span input) {
    for (int peer = 0; peer < size; ++peer) fill(parts[peer], input);
  };
  switch (collective) {
    case kAllGather:
    case kGather:
      return fill_each(outputs.parts(size), inputs[0]);
    case kAllGatherCoalesced:
      return each_pair([&](Span whole, Span part) { fill_each({whole, size}, part); });
    case kReduceScatter:
    case kScatter:
      return fill(outputs[0], inputs.parts(size)[rank]);
    case kReduceScatterCoalesced:
      return each_pair([&](Span part, Span whole) { fill(part, Parts(whole, size)[rank]); });
    case kAllToAll:
      return each_pair(fill);
    default:
      return;
  }
}

}  // namespace commbackend
