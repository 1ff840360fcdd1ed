#include "ucx/library.h"

#include <dlfcn.h>

#include <stdexcept>

namespace commbackend::ucx {

Library::Library(const std::string& file, const std::string& prefix) {
  const auto found = [](void* pointer) {
    return pointer ? pointer : throw std::runtime_error(dlerror());
  };
  void* const handle = found(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL));
#define COMMBACKEND_LOOK_UP(name) \
  name = reinterpret_cast<decltype(name)>(found(dlsym(handle, (prefix + #name).c_str())));
  COMMBACKEND_UCX_FUNCTIONS(COMMBACKEND_LOOK_UP)
#undef COMMBACKEND_LOOK_UP
  Dl_info info;
  path = dladdr(reinterpret_cast<void*>(ucp_cleanup), &info) ? info.dli_fname : file;
}

void Library::check(ucs_status_t status, const char* what) const {
  if (status == UCS_OK) return;
  throw std::runtime_error(std::string(what) + " failed: " + ucs_status_string(status));
}

}  // namespace commbackend::ucx
