#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace commbackend {

// A group's failure. It is final: every later call on the group throws it again.
struct Failure : std::runtime_error {
  enum class Kind : uint32_t { kOther, kMismatch, kPeer, kTimeout };

  Failure(Kind kind, const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), kind(kind), ranks(std::move(ranks)) {}

  Kind kind;
  std::vector<int> ranks;  // the global ranks at fault
};

// Thrown out of a wait when the caller's `WaitHooks` says that it was interrupted.
struct Interrupted : std::exception {};

}  // namespace commbackend
