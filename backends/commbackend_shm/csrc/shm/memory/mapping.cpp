#include "shm/memory/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/resources.h"

namespace commbackend::shm {

int create_memory_file(size_t bytes, const char* name) {
  const int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd >= 0 && fchmod(fd, 0600) == 0 && ftruncate(fd, bytes) == 0 &&
      fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
    return fd;
  }
  const int error = errno;
  if (fd >= 0) close(fd);
  throw std::system_error(error, std::generic_category());
}

void reserve_pages(Span span, int ranks) {
  if (const size_t available = available_memory(); span.size > available / ranks) {
    throw std::runtime_error("only " + std::to_string(available) + " bytes are available");
  }
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which old headers lack
  const size_t before = reinterpret_cast<uintptr_t>(span.data) % getpagesize();
  // A kernel before 5.14 says EINVAL, and then allocates each page when it is touched.
  if (madvise(span.data - before, before + span.size, kPopulateWrite) != 0 && errno != EINVAL) {
    throw std::system_error(ENOMEM, std::generic_category());
  }
}

Mapping::Mapping(int fd, int regions, size_t region_bytes)
    : regions_(regions), region_bytes_(region_bytes) {
  struct stat status;
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || fstat(fd, &status) != 0) {
    throw std::system_error(errno, std::generic_category(), "not a memory file");
  }
  if (__builtin_mul_overflow(region_bytes, regions, &total_bytes_) || !(seals & F_SEAL_SHRINK) ||
      static_cast<size_t>(status.st_size) < total_bytes_) {
    throw std::runtime_error("the memory file is too small, or can still shrink");
  }
  void* base = mmap(nullptr, total_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (base == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  base_ = static_cast<byte*>(base);
}

Mapping::~Mapping() { munmap(base_, total_bytes_); }

void Mapping::leave_out_of_dumps() { madvise(base_, total_bytes_, MADV_DONTDUMP); }

void Mapping::hide_from_children() { madvise(base_, total_bytes_, MADV_DONTFORK); }

}  // namespace commbackend::shm
