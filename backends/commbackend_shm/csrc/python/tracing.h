#pragma once

namespace shm {

// Comes before `is_traced`.
void look_up_tracers();

// Whether a torch dispatch mode is active on this thread, or torch.jit.trace is running.
bool is_traced();

}  // namespace shm
