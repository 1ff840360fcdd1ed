#include "shm/collectives/lane_pool.h"

#include <utility>

namespace commbackend::shm {
namespace {

template <class Action>
std::exception_ptr caught(Action action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

}  // namespace

LanePool::~LanePool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void LanePool::run(int lanes, const std::function<void(int)>& work,
                   const std::function<void()>& on_tick) {
  std::unique_lock lock(mutex_);
  for (int lane = threads_.size() + 1; lane < lanes; ++lane) {
    threads_.push_back(
        start_thread("shm-lane", cpus_, [this, lane, round = round_] { serve(lane, round); }));
  }
  work_ = &work;
  lanes_ = lanes;
  running_ = lanes - 1;
  ++round_;
  lock.unlock();
  started_.notify_all();

  std::exception_ptr own = caught([&] { work(0); });
  lock.lock();
  while (!ended_.wait_for(lock, kTick, [&] { return running_ == 0; })) {
    lock.unlock();
    if (!own) own = caught(on_tick);
    lock.lock();
  }
  const std::exception_ptr others = std::exchange(error_, nullptr);
  if (own || others) std::rethrow_exception(own ? own : others);
}

void LanePool::serve(int lane, uint64_t round) {
  std::unique_lock lock(mutex_);
  while (true) {
    started_.wait(lock, [&] { return stopping_ || round_ != round; });
    if (stopping_) return;
    round = round_;
    if (lane >= lanes_) continue;
    lock.unlock();
    std::exception_ptr error = caught([&] { (*work_)(lane); });
    lock.lock();
    if (!error_) error_ = error;
    error = nullptr;
    if (--running_ == 0) ended_.notify_one();
  }
}

}  // namespace commbackend::shm
