// `_core.NativePath`: the entries that the framework's gate calls. `_core.pyi` is their contract.
#pragma once

#include <nanobind/nanobind.h>

namespace shm {

void bind_native_path(nanobind::module_& module);

}  // namespace shm
