#include "python/pins.h"

#include <algorithm>
#include <span>

#include "python/libtorch.h"
#include "python/objects.h"

namespace shm {

namespace {

PyObject *tensor_type, *untyped_storage, *is_shared, *initialized, *accelerators[2];

// c10::isSharedStorageAlias, and where a tensor holds its TensorImpl and that its c10::Storage.
bool (*are_sharers)(const void* storage, const void* other);
size_t impl_word, impl_storage_word;

void* const* words_of(const void* object) { return static_cast<void* const*>(object); }

void find_tensors_storages(nb::handle torch) {
  const nb::object sample = torch.attr("empty")(1, nb::arg("device") = "cpu");
  const auto word = find_cdata_word(sample);
  if (!word) return;
  impl_word = *word;
  const auto storage = nb::cast<uintptr_t>(sample.attr("untyped_storage")().attr("_cdata"));
  const std::span first_members(words_of(words_of(sample.ptr())[impl_word]), 4);
  const auto member = std::ranges::find(first_members, reinterpret_cast<void*>(storage));
  if (member == first_members.end()) return;
  impl_storage_word = member - first_members.begin();
  load_symbol(torch, are_sharers, "_ZN3c1020isSharedStorageAliasERKNS_7StorageES2_");
}

// The tensor's c10::Storage if its memory has been shared before, and else null. Asking Python
// whether it may be shared takes longer than a small collective.
const void* storage_shared_before(nb::handle tensor) {
  if (!are_sharers ||
      !PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type)))
    return nullptr;
  void* const* const storage = words_of(words_of(tensor.ptr())[impl_word]) + impl_storage_word;
  return *storage && are_sharers(storage, storage) ? storage : nullptr;
}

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
  tensor_type = keep(torch.attr("Tensor"));
  untyped_storage = keep(torch.attr("Tensor").attr("untyped_storage"));
  is_shared = keep(torch.attr("_C").attr("StorageBase").attr("is_shared"));
  initialized = intern("_initialized");
  accelerators[0] = keep(torch.attr("cuda"));
  accelerators[1] = keep(torch.attr("xpu"));
  const auto word = find_cdata_word(torch.attr("UntypedStorage")(1, nb::arg("device") = "cpu"));
  // A debug build insists that only its own smart pointer deletes a storage.
  if (!word || nb::bool_(torch.attr("version").attr("debug"))) return;
  storage_word_ = *word;
  if (load_symbol(torch, share_, "_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE")) {
    find_tensors_storages(torch);
  }
}

void Pins::add(nb::handle tensors) {
  if (!tensors.is_valid()) return;
  if (PyTuple_CheckExact(tensors.ptr()) || PyList_CheckExact(tensors.ptr())) {
    for (const nb::handle each : tensors) add(each);
    return;
  }
  Pin& pin = pins_.emplace_back();
  const auto share = [&](const void* storage) {
    try {
      pin.sharer = share_(storage);
    } catch (const std::exception&) {  // it has no allocator, so it cannot be resized either
    }
    return pin.sharer != nullptr;
  };
  if (const void* const known = storage_shared_before(tensors); known && share(known)) return;
  nb::object storage = checked(PyObject_CallOneArg(untyped_storage, tensors.ptr()));
  if (share_ && may_share(tensors, storage) && share(words_of(storage.ptr()) + storage_word_))
    return;
  pin.storage = std::move(storage);
}

}  // namespace shm
