#include "python/handles.h"

#include "python/pending.h"

namespace commbackend {
namespace {

nb::handle pending_name() {
  static PyObject* const name = intern("_pending");
  return name;
}

PyObject* wait_for_handle(PyObject* self, Arguments arguments, Py_ssize_t count,
                          PyObject* keywords) {
  return guarded([&] {
    if (!count && !keywords) try {
        const nb::object pending = nb::getattr(self, pending_name());
        return PyBool_FromLong(nb::inst_ptr<Pending>(pending)->wait({}));
      } catch (const Failure&) {  // the base meets it too, and knows how to raise it
      }
    const nb::object general =
        nb::getattr(reinterpret_cast<PyObject*>(Py_TYPE(self)->tp_base), "wait");
    return PyObject_Vectorcall(checked(PyMethod_New(general.ptr(), self)).ptr(), arguments, count,
                               keywords);
  });
}

}  // namespace

nb::object with_pending(nb::object handle, nb::handle pending) {
  nb::setattr(handle, pending_name(), pending);
  return handle;
}

nb::object new_handle(nb::handle type, nb::handle pending) {
  return with_pending(checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0)),
                      pending);
}

void give_native_wait(nb::handle type) {
  static PyMethodDef wait{
      "wait", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(wait_for_handle)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  type.attr("wait") =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &wait));
}

}  // namespace commbackend
