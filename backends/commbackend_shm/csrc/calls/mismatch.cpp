#include "calls/mismatch.h"

#include <algorithm>

namespace commbackend {
namespace {

struct Wording {
  const char* name;
  bool reduces;
  const char* count_unit;
};

constexpr Wording kWordings[] = {
    {"barrier", false, nullptr},
    {"all_reduce", true, " elements"},
    {"all_reduce_coalesced", true, " elements"},
    {"reduce", true, " elements"},
    {"reduce_scatter", true, " elements per rank"},
    {"broadcast", false, " elements"},
    {"all_gather", false, " elements per rank"},
    {"gather", false, " elements per rank"},
    {"scatter", false, " elements per rank"},
    {"all_to_all", false, " elements per rank"},
    {"broadcast_coalesced", false, " elements"},
    {"all_gather_coalesced", false, " elements per rank"},
    {"reduce_scatter_coalesced", true, " elements per rank"},
};

constexpr size_t kMostLines = 16;

std::string mismatch_heading(uint64_t call_number, const GroupConfig& config) {
  return "call " + std::to_string(call_number) + " on group '" + config.name +
         "' differs between ranks";
}

}  // namespace

std::string describe(const Header& header, const GroupConfig& config) {
  const auto collective = static_cast<size_t>(header.collective);
  const auto dtype = static_cast<size_t>(header.dtype);
  const auto op = static_cast<size_t>(header.op);
  if (collective >= std::size(kWordings) || dtype >= kDTypeCount || op >= kReduceOpCount ||
      header.root >= config.size()) {
    return "an unreadable call";
  }
  const Wording& wording = kWordings[collective];
  std::string text = std::string(wording.name) + "(";
  if (wording.reduces) text += std::string(kReduceOpNames[op]) + ", ";
  if (wording.count_unit) {
    text += std::string(kDTypes[dtype].name) + ", ";
    if (header.sizes && !std::string_view(wording.name).ends_with("coalesced")) text += "up to ";
    text += std::to_string(header.count) + wording.count_unit;
  }
  if (header.root >= 0) text += ", root " + std::to_string(config.global_ranks[header.root]);
  return text + ")";
}

std::string describe(const Message& message) {
  return std::string(message.is_send ? "send(" : "recv(") +
         kDTypes[static_cast<size_t>(message.dtype)].name + ", " +
         std::to_string(message.data.size / size_of(message.dtype)) + " elements, tag " +
         std::to_string(message.tag) + ")";
}

Failure mismatch(std::span<const CallSignature> calls, uint64_t call_number,
                 const GroupConfig& config) {
  const uint32_t fewest_skipped =
      std::ranges::min(calls, {}, &CallSignature::skipped_calls).skipped_calls;
  std::vector<std::string> lines;
  for (const CallSignature& call : calls) {
    lines.push_back(describe(call.header, config));
    if (const uint32_t more = call.skipped_calls - fewest_skipped) {
      lines.back() += ", after comm_off skipped " + std::to_string(more) + " more of its calls";
    }
  }
  if (static_cast<size_t>(std::ranges::count(lines, lines[0])) == lines.size()) {
    for (size_t rank = 1; rank < lines.size(); ++rank) {
      if (calls[rank] != calls[0]) lines[rank] += ", in tensors of other sizes";
    }
  }

  // In a large group, each distinct call is shown once.
  const bool brief = lines.size() > kMostLines;
  std::string text = mismatch_heading(call_number, config);
  for (size_t rank = 0, shown = 0; rank < lines.size() && shown < kMostLines; ++rank) {
    if (brief && std::ranges::find(lines, lines[rank]) != lines.begin() + rank) continue;
    const auto others = brief ? std::ranges::count(lines, lines[rank]) - 1 : 0;
    text += "\n  " + config.name_of(rank);
    if (others) text += " and " + std::to_string(others) + " more";
    text += ": " + lines[rank];
    ++shown;
  }
  return Failure(Failure::Kind::kMismatch, text);
}

Failure mismatch(const std::function<PairCounts(int, int)>& counts, uint64_t call_number,
                 const GroupConfig& config) {
  const std::string heading = mismatch_heading(call_number, config);
  for (int from = 0; from < config.size(); ++from) {
    for (int to = 0; to < config.size(); ++to) {
      const uint64_t sent = counts(from, to).sends, expected = counts(to, from).expects;
      if (sent == expected) continue;
      const std::string sender = config.name_of(from), receiver = config.name_of(to);
      return Failure(Failure::Kind::kMismatch,
                     heading + "\n  " + sender + ": all_to_all sends " + std::to_string(sent) +
                         " elements to " + receiver + "\n  " + receiver + ": all_to_all expects " +
                         std::to_string(expected) + " elements from " + sender);
    }
  }
  return Failure(Failure::Kind::kMismatch, heading);
}

Failure mismatch(const Message& receive, int sender, DType sent_dtype, size_t sent_bytes,
                 const GroupConfig& config) {
  const Message send{true, {nullptr, sent_bytes}, sent_dtype, config.rank, receive.tag};
  return Failure(Failure::Kind::kMismatch,
                 "a message on group '" + config.name + "' differs between ranks\n  " +
                     config.name_of(sender) + ": " + describe(send) + "\n  " +
                     config.name_of(config.rank) + ": " + describe(receive));
}

}  // namespace commbackend
