// A process group's methods, with c10d's arguments, as calls of the native entries.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace commbackend {

// `NativePath.c10d_method`: see `_core.pyi`.
nanobind::object make_c10d_method(std::string_view name, nanobind::callable general,
                                  nanobind::object bridge, nanobind::type_object handle_type,
                                  nanobind::type_object finished_type);

void bind_c10d(nanobind::module_& module);

}  // namespace commbackend
