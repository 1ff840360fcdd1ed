// Instances of one subclass of torch's `Work`, kept for use again once Python has let go of them.
// pybind11 takes longer to make and free one than a small collective takes to run.
#pragma once

#include <nanobind/nanobind.h>

namespace shm {

// From now on no instance of `type` is freed: it only loses its attributes. That is so for the
// first type given, and only on a torch where it can be seen whether C++ still holds a `Work`.
void keep_spare_works(nanobind::handle type);

// An instance of `type` with no attributes, on which only `Work.__init__` has run.
nanobind::object blank_work(nanobind::handle type);

}  // namespace shm
