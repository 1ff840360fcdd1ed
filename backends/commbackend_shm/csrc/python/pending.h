// `_core.Pending`: an async collective or a transfer, with the tensors that it must keep alive.
#pragma once

#include "python/group.h"

namespace commbackend {

// What `commbackend._base.pins.pin` has given for each of a request's tensors.
using Pins = std::vector<nb::object>;

class Pending {
 public:
  // `group` is a `_core.BaseGroup`.
  Pending(nb::handle group, const char* name, Operands operands, std::shared_ptr<Job> job = {})
      : group_(nb::borrow(group)),
        name_(name),
        operands_(std::move(operands)),
        request_(std::move(job)) {}
  Pending(Pending&&) = default;
  ~Pending();

  static Pending submit(nb::handle group, const char* name, Operands operands,
                        std::shared_ptr<Job> job);
  static Pending start(nb::handle group, const Message& message, nb::handle tensor);

  nb::object into_object() &&;

  const char* name() const { return name_; }
  nb::list result() const;
  bool wait(std::optional<double> seconds) const;
  bool done() const;
  void hurry() const;
  bool has_succeeded() const { return request_->succeeded(); }
  // The group rank of a finished receive's sender.
  std::optional<int> sender() const;
  // The group rank that a transfer names, if it names one.
  std::optional<int> peer() const { return peer_; }
  const PyGroup& group() const { return *nb::inst_ptr<PyGroup>(group_); }

 private:
  void pin();
  template <class Action>
  bool with_request(Action action) const;

  nb::object group_;
  const char* name_;
  Operands operands_;
  std::shared_ptr<Request> request_;
  bool is_transfer_ = false;
  std::optional<int> peer_;
  mutable Pins pins_;  // until the request is seen to have ended
};

// Appends a call's outputs, or its inputs if it has none.
void append_result(nb::list& tensors, const Operands& operands);

// Lets go of the tensors of requests that outlived their `Pending`, and have ended since.
void release_ended_operands();

void bind_pending(nb::module_& module);

}  // namespace commbackend
