#include "python/libtorch.h"

#include <dlfcn.h>

#include <algorithm>
#include <span>

namespace shm {

namespace nb = nanobind;

void* find_symbol(nb::handle torch, const char* symbol) {
  const nb::str path(nb::getattr(torch.attr("_C"), "__file__", nb::str("")));
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, symbol) : nullptr;
}

std::optional<size_t> find_cdata_word(nb::handle sample) {
  const std::span words(reinterpret_cast<const uintptr_t*>(sample.ptr()),
                        Py_TYPE(sample.ptr())->tp_basicsize / sizeof(uintptr_t));
  const auto word = std::ranges::find(words, nb::cast<uintptr_t>(sample.attr("_cdata")));
  return word == words.end() ? std::nullopt : std::optional(word - words.begin());
}

const LibTorch* LibTorch::find(nb::handle torch) {
  static LibTorch lib;
  const auto load = [&](auto& function, const char* name) {
    return load_symbol(torch, function, name);
  };
  const auto word = find_cdata_word(torch.attr("empty")(1, nb::arg("device") = "cpu"));
  lib.handle_word = word.value_or(0);
  const bool complete =
      word && load(lib.device_type, "aoti_torch_get_device_type") &&
      load(lib.layout, "aoti_torch_get_layout") && load(lib.dtype, "aoti_torch_get_dtype") &&
      load(lib.dim, "aoti_torch_get_dim") && load(lib.sizes, "aoti_torch_get_sizes") &&
      load(lib.strides, "aoti_torch_get_strides") && load(lib.data, "aoti_torch_get_data_ptr") &&
      load(lib.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
      load(lib.is_conj, "_ZN2at6native7is_conjERKNS_6TensorE") &&
      load(lib.dispatch_mode_count, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv");
  load(lib.tracing_state, "_ZN5torch3jit6tracer15getTracingStateEv");
  return complete ? &lib : nullptr;
}

}  // namespace shm
