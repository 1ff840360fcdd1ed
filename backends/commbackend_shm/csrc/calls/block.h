#pragma once

#include "calls/transport.h"

namespace commbackend {

// Runs the calls of a coalescing block, and fuses the neighbours that allow it into coalesced
// calls. The caller must be the transport's only user: see `CallQueue::run`.
void execute_block(Transport& transport, std::span<const Call> calls, WaitHooks& hooks);

}  // namespace commbackend
