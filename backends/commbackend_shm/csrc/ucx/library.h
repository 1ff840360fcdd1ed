// A copy of UCX, loaded at run time: the one that we bundle, or the system's.
#pragma once

#include <ucp/api/ucp.h>

#include <string>

namespace commbackend::ucx {

#define COMMBACKEND_UCX_FUNCTIONS(EACH) \
  EACH(ucp_am_send_nbx)                 \
  EACH(ucp_cleanup)                     \
  EACH(ucp_ep_close_nbx)                \
  EACH(ucp_ep_create)                   \
  EACH(ucp_ep_flush_nbx)                \
  EACH(ucp_get_version_string)          \
  EACH(ucp_init_version)                \
  EACH(ucp_request_check_status)        \
  EACH(ucp_request_free)                \
  EACH(ucp_worker_arm)                  \
  EACH(ucp_worker_create)               \
  EACH(ucp_worker_destroy)              \
  EACH(ucp_worker_get_address)          \
  EACH(ucp_worker_get_efd)              \
  EACH(ucp_worker_progress)             \
  EACH(ucp_worker_release_address)      \
  EACH(ucp_worker_set_am_recv_handler)  \
  EACH(ucs_status_string)

// The functions that we call. A library is never unloaded, so this can be copied freely.
struct Library {
  // `prefix` precedes the name of each symbol. It throws std::runtime_error.
  Library(const std::string& file, const std::string& prefix);

  // Throws std::runtime_error, which says that `what` failed, unless the status is UCS_OK.
  void check(ucs_status_t status, const char* what) const;

  std::string path;  // where the loader found it
#define COMMBACKEND_DECLARE(name) decltype(&::name) name;
  COMMBACKEND_UCX_FUNCTIONS(COMMBACKEND_DECLARE)
#undef COMMBACKEND_DECLARE
};

}  // namespace commbackend::ucx
