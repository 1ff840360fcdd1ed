#include "python/spare_works.h"

#include <atomic>
#include <deque>
#include <string_view>

#include "python/objects.h"

namespace shm {
namespace {

// Never destroyed: at exit there is no interpreter left to give them back to.
std::deque<PyObject*>& spare_works = *new std::deque<PyObject*>;
PyObject *kept_type, *construct_work;
uint32_t holders_of_new_work;

// A pybind11 instance starts with the address of its C++ object, and in an intrusive_ptr_target the
// count of references follows the vtable's address.
uint32_t cpp_holders(nb::handle work) {
  void** const object = *reinterpret_cast<void***>(work.ptr() + 1);
  return reinterpret_cast<std::atomic<uint32_t>*>(object + 1)->load(std::memory_order_acquire);
}

bool sees_cpp_holders(nb::handle work_type) {
  if (std::string_view(Py_TYPE(work_type.ptr())->tp_name) != "pybind11_type") return false;
  const nb::object work = work_type();
  if (!nb::hasattr(work, "boxed")) return false;
  holders_of_new_work = cpp_holders(work);
  const nb::object second_holder = work.attr("boxed")();
  return cpp_holders(work) == holders_of_new_work + 1;
}

void keep_as_spare(PyObject* work) {
  PyObject_GC_UnTrack(work);  // a callback could start the collector
  PyObject_ClearWeakRefs(work);
  Py_SET_REFCNT(work, 1);
  PyObject_GC_Track(work);
  const nb::object attributes = nb::steal(PyObject_GenericGetDict(work, nullptr));
  PyDict_Clear(attributes.ptr());
  try {
    spare_works.push_back(work);
  } catch (const std::bad_alloc&) {  // it stays where it is
  }
}

}  // namespace

void keep_spare_works(nb::handle type) {
  if (construct_work) return;
  const nb::object work_type = nb::module_::import_("torch.distributed").attr("Work");
  construct_work = nb::object(work_type.attr("__init__")).release().ptr();
  if (!sees_cpp_holders(work_type)) return;
  kept_type = type.inc_ref().ptr();
  reinterpret_cast<PyTypeObject*>(kept_type)->tp_dealloc = keep_as_spare;
}

nb::object blank_work(nb::handle type) {
  if (type.ptr() == kept_type && !spare_works.empty()) {
    PyObject* const spare = spare_works.back();
    spare_works.pop_back();
    // Whoever still holds it would take the next call's end for that of its own.
    if (Py_REFCNT(spare) == 1 && cpp_holders(spare) == holders_of_new_work) return nb::steal(spare);
    spare_works.push_front(spare);
  }
  auto* const kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  nb::object work = checked(kind->tp_new(kind, nb::tuple().ptr(), nullptr));
  // One that could not be constructed must not become a spare.
  if (!nb::steal(PyObject_CallOneArg(construct_work, work.ptr())).is_valid()) {
    work.release();
    throw nb::python_error();
  }
  return work;
}

}  // namespace shm
