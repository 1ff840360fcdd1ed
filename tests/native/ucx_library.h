// The bundled UCX, kept to loopback.
#pragma once

#include <cstdlib>

#include "ucx/library.h"

namespace commbackend::ucx::test {

inline const Library& library() {
  static const Library loaded = [] {
    for (const char* setting :
         {"UCX_NET_DEVICES=lo", "UCX_TLS=tcp", "UCX_TCP_CONN_NB=y", "UCX_RNDV_THRESH=inf",
          "UCX_MEM_EVENTS=n", "UCX_MEM_MALLOC_HOOKS=n", "UCX_HANDLE_ERRORS=none",
          "UCX_VFS_ENABLE=n", "UCX_LOG_LEVEL=fatal"}) {
      putenv(const_cast<char*>(setting));
    }
    return Library(UCX_LIBRARY, "commbackend_");
  }();
  return loaded;
}

}  // namespace commbackend::ucx::test
