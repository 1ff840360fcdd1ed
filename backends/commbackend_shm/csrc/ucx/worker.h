// A UCX context and worker, which a process's groups share, with an endpoint for each peer in use.
//
// Memory. UCX never keeps a pointer to a tensor: a frame that cannot leave at once is copied, and
// one that arrives is lent to its group. UCX cannot cancel a send without closing its endpoint,
// which other groups need. This way a failed call is free of UCX at once, whatever its peers do.
//
// Threads. The worker's lock guards UCX, and the state of every group on it. Whichever thread holds
// it makes progress for all groups. A thread that waits for a call polls, and later sleeps on UCX's
// descriptor. While nobody does, the service thread takes over, so that a rank that is computing
// still accepts connections, moves its transfers and passes on failures. Nobody takes the GIL while
// holding the lock.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "calls/request.h"
#include "ucx/buffers.h"
#include "ucx/frames.h"
#include "ucx/library.h"
#include "ucx/sockets.h"

namespace commbackend::ucx {

// Another worker, or this one. It lives as long as this worker does.
struct Peer {
  std::string address;
  ucp_ep_h endpoint = nullptr;               // made for the first frame
  std::optional<Clock::time_point> broke;    // when its connection was lost or refused
  uint64_t frames_sent = 0, frames_out = 0;  // given to `send`, and taken by the network
  uint64_t first_dropped = UINT64_MAX;       // a broken connection takes frames too, from this one
};

// One group's side of the worker. It is called with the lock held, and must not throw.
class Client {
 public:
  // The frame's bytes are valid only during the call.
  virtual void receive(const Frame& frame) = 0;
  virtual void peer_broke(const Peer& peer) = 0;
  // Does a little of whatever it can do now. Returns whether there was anything.
  virtual bool advance() = 0;

 protected:
  ~Client() = default;
};

class Worker {
 public:
  // The process's worker with these `settings`, which is made if there is none. UCX reads the
  // settings from the environment, so here they only tell workers apart. `cpus` is for its thread.
  static std::shared_ptr<Worker> shared(const Library& library, const std::string& settings,
                                        std::span<const int> cpus);
  // Whether this process was forked while a worker was open. UCX's own thread does not survive
  // that, so the child can make no worker.
  static bool is_lost_to_fork();

  Worker(const Library& library, std::span<const int> cpus);
  ~Worker();

  uint64_t id() const { return id_; }
  // What another worker needs in order to reach this one.
  const std::string& contact() const { return contact_; }

  void lock();
  void unlock() { mutex_.unlock(); }

  // These need the lock.
  Peer& peer(const std::string& contact);
  void attach(uint64_t token, Client& client) { clients_.emplace_back(token, &client); }
  void detach(const Client& client);
  BufferPool& buffers() { return buffers_; }
  // It does not block. A frame for a peer whose connection has broken is dropped.
  void send(Peer& peer, const Envelope& envelope, Span head, Span body);
  // Returns whether anything happened.
  bool progress();
  // Has every sleeping `wait` look at its condition again.
  void wake_sleepers();

  // These must be called without the lock.

  // Makes progress, unless another thread has the lock.
  void poll();
  // Makes progress until `ready()`, and returns false if the deadline comes first. It sleeps once
  // `moves` has stood still for a while. About once per tick it calls `check(since)`, which may
  // throw, with the time at which `moves` last changed.
  template <class Ready, class Check>
  bool wait(Ready ready, const std::atomic<uint64_t>& moves, Check check, WaitHooks& hooks,
            bool crowded, Deadline deadline = {});
  // Waits until these peers have received all frames, or have gone, or the deadline has passed.
  void flush(std::span<Peer* const> peers, Clock::time_point deadline);

  // Has the service thread make progress now. It takes no lock, so it may be called with any.
  void hurry();

 private:
  struct Outgoing {
    Peer* peer;
    Buffer frame;
    size_t header_bytes;
  };

  static void before_fork();
  static void after_fork(bool in_child);

  void open();
  void release();
  bool send_at_once(Peer& peer, Span header, Span data);
  void transmit(Outgoing outgoing);
  void connect(Peer& peer);
  void on_frame(Span header, Span body);
  void on_broken(Peer& peer);
  void close_endpoint(Peer& peer);
  void attend();
  void sleep(const std::function<bool()>& ready, Clock::duration limit);
  void wake_service();
  void serve();

  const Library ucx_;
  const uint64_t id_;
  std::string contact_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  int events_fd_ = -1;

  std::mutex mutex_;
  std::atomic<int> lock_waiters_ = 0;  // pollers stand back for them
  BufferPool buffers_;
  std::vector<std::pair<uint64_t, Client*>> clients_;
  std::vector<std::unique_ptr<Peer>> peers_;
  std::unordered_map<uint64_t, Peer*> peers_by_id_;
  std::map<void*, Outgoing> in_flight_;  // by UCX's request
  std::set<SocketAddress> listeners_;    // of this worker and of its peers
  // UCX's callbacks leave their errors, and sends that cannot leave at once, for afterwards.
  bool in_callbacks_ = false;
  std::vector<Outgoing> deferred_;
  std::vector<Peer*> newly_broken_;
  std::vector<int> sleepers_, spare_wakers_;  // eventfds

  enum class Service { kDozing, kDozingLong, kWatching };
  std::atomic<Service> service_ = Service::kDozing;
  std::atomic<bool> attended_ = false, urgent_ = false, stopping_ = false;
  std::atomic<bool> has_sleepers_ = false, has_new_sockets_ = true;
  Word doorbell_ = 0;
  int service_waker_ = -1;
  std::thread thread_;
};

uint64_t random_token();

template <class Ready, class Check>
bool Worker::wait(Ready ready, const std::atomic<uint64_t>& moves, Check check, WaitHooks& hooks,
                  bool crowded, Deadline deadline) {
  struct Leave {
    Worker& worker;
    ~Leave() {
      if (worker.service_.load() == Service::kDozingLong) worker.wake_service();
    }
  } leave{*this};

  auto now = Clock::now(), since = now, next_check = now + kTick / 2;
  uint64_t seen = moves.load(std::memory_order_relaxed);
  const auto has_moved = [&] { return moves.load(std::memory_order_relaxed) != seen; };
  const auto has_news = [&] {
    poll();
    return ready() || has_moved() || (deadline && Clock::now() >= *deadline);
  };
  for (bool awake = true; !ready();) {
    if (awake) {
      spin_until(has_news, hooks, crowded);
    } else {
      sleep(ready, deadline ? std::clamp<Clock::duration>(*deadline - now, {}, kTick) : kTick);
    }
    if (ready()) break;
    now = Clock::now();
    if ((awake = has_moved())) {
      seen = moves.load(std::memory_order_relaxed);
      since = now;
    }
    if (now >= next_check) {
      check(since);
      next_check = Clock::now() + kTick / 2;
    }
    if (deadline && now >= *deadline) return ready();
  }
  return true;
}

}  // namespace commbackend::ucx
