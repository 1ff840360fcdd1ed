#pragma once

#include <span>

#include "base/error.h"
#include "sync/header.h"

namespace shm {

struct CallSignature {
  Header header;
  uint32_t skipped_calls;

  bool operator==(const CallSignature&) const = default;
};

// The error that shows each rank's call.
Failure mismatch(std::span<const CallSignature> calls, uint64_t call_number, const Config& config);

// As in "call 41 on group 'world' differs between ranks".
std::string mismatch_heading(uint64_t call_number, const Config& config);

}  // namespace shm
