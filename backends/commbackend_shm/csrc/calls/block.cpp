#include "calls/block.h"

#include <utility>

namespace commbackend {
namespace {

bool can_fuse(const Call& first, const Call& next) {
  const auto form = first.coalesced_form();
  return form && form == next.coalesced_form() && first.op == next.op && first.root == next.root &&
         !first.is_list_form && !next.is_list_form;
}

// For each call, the last earlier one that it conflicts with, or -1.
std::vector<int> latest_conflicts(std::span<const Call> calls) {
  struct Access {
    Span span;
    int call;
    bool writes;
  };
  std::vector<Access> accesses;
  accesses.reserve(2 * calls.size());
  for (int index = 0; const Call& call : calls) {
    for (const Span& span : call.outputs) accesses.push_back({span, index, true});
    const bool in_place = call.coalesced_form() == Collective::kAllReduceCoalesced;
    for (const Span& span : call.inputs) {
      if (!in_place) accesses.push_back({span, index, false});
    }
    ++index;
  }
  std::ranges::sort(accesses, {}, [](const Access& access) { return access.span.data; });

  std::vector<int> latest(calls.size(), -1);
  for (auto first = accesses.begin(); first != accesses.end(); ++first) {
    const byte* const end = first->span.data + first->span.size;
    for (auto next = first + 1; next != accesses.end() && next->span.data < end; ++next) {
      if (first->call == next->call || !next->span.size || !(first->writes || next->writes))
        continue;
      const auto [earlier, later] = std::minmax(first->call, next->call);
      latest[later] = std::max(latest[later], earlier);
    }
  }
  return latest;
}

// One coalesced call for each dtype, in the order of their first appearance.
void execute_fused(Transport& transport, std::span<const Call> calls, WaitHooks& hooks) {
  if (calls.size() == 1) return transport.execute(calls[0], hooks);
  bool seen[kDTypeCount] = {};
  for (const Call& first : calls) {
    if (std::exchange(seen[static_cast<size_t>(first.dtype)], true)) continue;
    Call fused{*first.coalesced_form(), first.dtype, first.op, false, first.root, {}, {}};
    for (const Call& call : calls) {
      if (call.dtype != first.dtype) continue;
      for (const Span& span : call.outputs) fused.outputs.push_back(span);
      for (const Span& span : call.inputs) fused.inputs.push_back(span);
    }
    transport.execute(fused, hooks);
  }
}

}  // namespace

// A peer may be running the same block in Python, so this must make the very same exchanges.
void execute_block(Transport& transport, std::span<const Call> calls, WaitHooks& hooks) {
  while (!calls.empty()) {
    size_t length = 1;
    while (length < calls.size() && can_fuse(calls[0], calls[length])) ++length;
    const std::span run = calls.first(length);
    calls = calls.subspan(length);

    // A call that depends on an earlier one, on any rank, starts a new exchange.
    std::vector<uint8_t> cuts(length);
    if (length > 1) {
      int start = 0;
      for (int index = 0; const int needed : latest_conflicts(run)) {
        if (needed >= start) cuts[start = index] = 1;
        ++index;
      }
      const Span flags{reinterpret_cast<byte*>(cuts.data()), length};
      transport.execute(Call::all_reduce(flags, DType::kUInt8, ReduceOp::kMax), hooks);
    }
    for (size_t start = 0, end = 1; start < length; ++end) {
      if (end < length && !cuts[end]) continue;
      execute_fused(transport, run.subspan(start, end - start), hooks);
      start = end;
    }
  }
}

}  // namespace commbackend
