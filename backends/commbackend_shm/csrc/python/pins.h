// Keeps tensors' memory allocated while a request uses it.
//
// Holding a tensor is not enough: `untyped_storage().resize_(0)`, which FSDP calls, frees its
// memory all the same, and so does assigning to its `data`.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

namespace shm {

class Pins {
 public:
  Pins() = default;
  Pins(Pins&&) = default;
  Pins& operator=(Pins&&) = default;

  // Comes before any other use.
  static void look_up(nanobind::handle torch);

  // A tensor, a tuple or list of the same, or null.
  void add(nanobind::handle tensors);
  void clear() { pins_.clear(); }

 private:
  struct StorageImpl {
    virtual ~StorageImpl() = 0;
  };
  // A second storage that shares the memory, or failing that, the tensor's own.
  struct Pin {
    std::unique_ptr<StorageImpl> sharer;
    nanobind::object storage;
  };

  // c10::newStorageImplFromRefcountedDataPtr. A c10::Storage is one pointer, as a unique_ptr is.
  static inline std::unique_ptr<StorageImpl> (*share_)(const void* storage) = nullptr;
  static inline size_t storage_word_ = 0;

  std::vector<Pin> pins_;
};

}  // namespace shm
