// Reads the options that torch.distributed passes to a process group, straight from their structs.
// Through pybind11, each field would cost as much as a small all-reduce.
#pragma once

#include "python/objects.h"

namespace shm {

// What a call's options say. An op that has no reduce op or root ignores those.
struct CallOptions {
  ReduceOp op = ReduceOp::kSum;
  int64_t root = 0;
  bool async_op = true;
};

// One of torch's classes of options.
class OptionsType {
 public:
  // Nothing, unless samples show that this torch lays the struct out as expected.
  static std::optional<OptionsType> find(const char* name);

  // Nothing if `object` is of another type, or asks for more: a timeout, devices or PREMUL_SUM.
  std::optional<CallOptions> read(nb::handle object) const;

 private:
  using Reader = std::optional<CallOptions> (*)(const void* fields);

  OptionsType(nb::handle type, Reader reader) : type_(type), reader_(reader) {}
  bool reads_samples() const;

  nb::handle type_;
  Reader reader_;
};

}  // namespace shm
