#include "python/pins.h"

#include <algorithm>

#include "python/libtorch.h"
#include "python/objects.h"

namespace shm {

namespace {

PyObject *untyped_storage, *is_shared, *initialized, *accelerators[2];

// Sharing replaces the memory's deleter, by which torch knows what is mapped from a file, and its
// context, by which it follows the copies from page-locked memory.
bool may_share(nb::handle tensor, nb::handle storage) {
  const auto is_in_use = [](PyObject* module) {
    return PyDict_GetItem(PyModule_GetDict(module), initialized) == Py_True;
  };
  return checked(PyObject_CallOneArg(is_shared, storage.ptr())).ptr() == Py_False &&
         (std::ranges::none_of(accelerators, is_in_use) || !nb::bool_(tensor.attr("is_pinned")()));
}

}  // namespace

void Pins::look_up(nb::handle torch) {
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  untyped_storage = keep(torch.attr("Tensor").attr("untyped_storage"));
  is_shared = keep(torch.attr("_C").attr("StorageBase").attr("is_shared"));
  initialized = intern("_initialized");
  accelerators[0] = keep(torch.attr("cuda"));
  accelerators[1] = keep(torch.attr("xpu"));
  const auto word = find_cdata_word(torch.attr("UntypedStorage")(1, nb::arg("device") = "cpu"));
  // A debug build insists that only its own smart pointer deletes a storage.
  if (!word || nb::bool_(torch.attr("version").attr("debug"))) return;
  storage_word_ = *word;
  load_symbol(torch, share_, "_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE");
}

void Pins::add(nb::handle tensors) {
  if (!tensors.is_valid()) return;
  if (PyTuple_CheckExact(tensors.ptr()) || PyList_CheckExact(tensors.ptr())) {
    for (const nb::handle each : tensors) add(each);
    return;
  }
  Pin& pin = pins_.emplace_back();
  nb::object storage = checked(PyObject_CallOneArg(untyped_storage, tensors.ptr()));
  if (share_ && may_share(tensors, storage)) {
    try {
      pin.sharer = share_(reinterpret_cast<void* const*>(storage.ptr()) + storage_word_);
      return;
    } catch (const std::exception&) {  // it has no allocator, so it cannot be resized either
    }
  }
  pin.storage = std::move(storage);
}

}  // namespace shm
