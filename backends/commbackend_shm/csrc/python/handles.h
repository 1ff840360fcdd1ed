// The framework's handles, each of which holds a `Pending` in its attribute `_pending`.
#pragma once

#include "python/objects.h"

namespace commbackend {

// Returns `handle`.
nb::object with_pending(nb::object handle, nb::handle pending);

// An instance of `type`, a subclass of `object`, on which neither `__new__` nor `__init__` has run.
nb::object new_handle(nb::handle type, nb::handle pending);

// Its `wait` then runs no Python, but for a call with arguments or one that fails: those go on to
// the `wait` of its base. `type` must have no subclasses.
void give_native_wait(nb::handle type);

}  // namespace commbackend
