#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace commbackend {

// The kernels that this CPU can run, the fastest last.
std::vector<const Kernels*> available_kernels();

// Throws std::invalid_argument if this CPU lacks them.
const Kernels& kernels_named(std::string_view name);

}  // namespace commbackend
