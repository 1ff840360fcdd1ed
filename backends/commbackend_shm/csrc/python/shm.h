#pragma once

#include <memory>

#include "shm/memory/mapping.h"

namespace commbackend::shm {

// `_core.Mapping`.
struct PyMapping {
  std::shared_ptr<Mapping> memory;
};

}  // namespace commbackend::shm
