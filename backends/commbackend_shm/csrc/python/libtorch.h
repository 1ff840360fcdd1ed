// Functions that torch's libraries export, found at run time so that one build serves every torch.
// Asking the same through Python would cost several times a small all-reduce.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

namespace shm {

// Null if it is missing.
void* find_symbol(nanobind::handle torch, const char* symbol);

template <class Function>
bool load_symbol(nanobind::handle torch, Function& function, const char* symbol) {
  return (function = reinterpret_cast<Function>(find_symbol(torch, symbol))) != nullptr;
}

// Where a Python tensor or storage holds its C++ one, which is the pointer that it calls `_cdata`.
std::optional<size_t> find_cdata_word(nanobind::handle sample);

struct LibTorch {
  using Handle = const void*;  // to an at::Tensor

  // Null unless it finds every function but `tracing_state`.
  static const LibTorch* find(nanobind::handle torch);

  Handle handle(nanobind::handle tensor) const {
    return reinterpret_cast<void* const*>(tensor.ptr()) + handle_word;
  }

  // torch's stable C interface. Each returns zero on success.
  template <class T>
  using Getter = int32_t (*)(Handle, T*);
  Getter<int32_t> device_type, layout, dtype;
  Getter<int64_t> dim;
  Getter<const int64_t*> sizes, strides;
  Getter<std::byte*> data;

  // What that interface lacks.
  bool (*is_neg)(Handle), (*is_conj)(Handle);
  int64_t (*dispatch_mode_count)();
  const std::shared_ptr<void>& (*tracing_state)();  // it may go, as torch.jit.trace has

  size_t handle_word;
};

}  // namespace shm
