#include "ucx/worker.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <random>
#include <system_error>

namespace commbackend::ucx {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kFrameHandler = 0;
constexpr size_t kShortHeadBytes = 128;
constexpr unsigned kOldestMinorVersion = 13;
// How often the service thread looks whether the program still polls. If it slept on UCX's
// descriptor meanwhile, every frame would wake it for nothing.
constexpr auto kDoze = 2ms;

// The front of a contact. The listeners follow, and then UCX's address.
struct ContactHead {
  uint64_t id, listeners;
};

struct Registry {
  std::mutex mutex;
  std::vector<Worker*> open;
  std::map<std::string, std::weak_ptr<Worker>> shared;
  bool is_lost_to_fork = false;
};

Registry& registry() {
  static Registry& forever = *new Registry;
  return forever;
}

void append(std::string& text, Span bytes) {
  text.append(reinterpret_cast<const char*>(bytes.data), bytes.size);
}

int new_waker() { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

// Until UCX has an event, or somebody writes to the waker.
void sleep_on(int events_fd, int waker, std::chrono::nanoseconds limit) {
  pollfd fds[] = {{events_fd, POLLIN, 0}, {waker, POLLIN, 0}};
  const timespec time{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
  eventfd_t count;
  if (ppoll(fds, 2, &time, nullptr) > 0 && fds[1].revents) eventfd_read(waker, &count);
}

}  // namespace

uint64_t random_token() {
  std::random_device device("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>()(device);
}

std::shared_ptr<Worker> Worker::shared(const Library& library, const std::string& settings,
                                       std::span<const int> cpus) {
  const std::string key = library.path + "\n" + settings;
  std::unique_lock lock(registry().mutex);
  if (auto worker = registry().shared[key].lock()) return worker;
  lock.unlock();
  auto worker = std::make_shared<Worker>(library, cpus);
  lock.lock();
  registry().shared[key] = worker;
  return worker;
}

bool Worker::is_lost_to_fork() { return registry().is_lost_to_fork; }

void Worker::before_fork() {
  registry().mutex.lock();
  for (Worker* const worker : registry().open) worker->lock();
}

void Worker::after_fork(bool in_child) {
  for (Worker* const worker : registry().open) {
    if (in_child) std::ranges::for_each(sockets_at(worker->listeners_), ::close);
    worker->unlock();
  }
  if (in_child && !registry().open.empty()) {
    registry().is_lost_to_fork = true;
    registry().open.clear();
    registry().shared.clear();
  }
  registry().mutex.unlock();
}

Worker::Worker(const Library& library, std::span<const int> cpus)
    : ucx_(library), id_(random_token()) {
  static const int registered [[maybe_unused]] =
      pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  if (is_lost_to_fork()) throw std::runtime_error("the parent process had UCX open at the fork");
  try {
    open();
    thread_ = start_thread("ucx-service", cpus, [this] { serve(); });
  } catch (...) {
    release();
    throw;
  }
  const std::lock_guard lock(registry().mutex);
  registry().open.push_back(this);
}

void Worker::open() {
  service_waker_ = new_waker();
  if (service_waker_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  const std::set<SocketAddress> others = listening_addresses();

  ucp_params_t context{};
  context.field_mask = UCP_PARAM_FIELD_FEATURES;
  context.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucx_.check(ucx_.ucp_init_version(1, kOldestMinorVersion, &context, nullptr, &context_),
             "ucp_init");
  ucp_worker_params_t worker{};
  worker.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  worker.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucx_.check(ucx_.ucp_worker_create(context_, &worker, &worker_), "ucp_worker_create");
  ucx_.check(ucx_.ucp_worker_get_efd(worker_, &events_fd_), "ucp_worker_get_efd");

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kFrameHandler;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.arg = this;
  handler.cb = [](void* self, const void* header, size_t header_bytes, void* data, size_t bytes,
                  const ucp_am_recv_param_t* about) noexcept {
    if (!(about->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
      static_cast<Worker*>(self)->on_frame(
          {static_cast<byte*>(const_cast<void*>(header)), header_bytes},
          {static_cast<byte*>(data), bytes});
    }
    return UCS_OK;
  };
  ucx_.check(ucx_.ucp_worker_set_am_recv_handler(worker_, &handler), "setting a handler");

  ucp_address_t* address;
  size_t address_bytes;
  ucx_.check(ucx_.ucp_worker_get_address(worker_, &address, &address_bytes), "getting an address");
  listeners_ = listening_addresses();
  std::erase_if(listeners_, [&](const SocketAddress& each) { return others.contains(each); });
  append(contact_, bytes_of(ContactHead{id_, listeners_.size()}));
  for (const SocketAddress& listener : listeners_) append(contact_, bytes_of(listener));
  append(contact_, {reinterpret_cast<byte*>(address), address_bytes});
  ucx_.ucp_worker_release_address(worker_, address);
}

Worker::~Worker() {
  stopping_.store(true);
  hurry();
  thread_.join();
  const std::lock_guard lock(registry().mutex);  // no fork must see half of UCX
  std::erase(registry().open, this);
  for (const auto& peer : peers_) close_endpoint(*peer);
  // That has cancelled the sends, whose callbacks may be yet to come.
  for (const auto end = Clock::now() + 100ms; progress() || !in_flight_.empty();) {
    if (Clock::now() > end) break;
  }
  release();
}

void Worker::release() {
  if (worker_) ucx_.ucp_worker_destroy(worker_);
  if (context_) ucx_.ucp_cleanup(context_);
  std::ranges::for_each(spare_wakers_, ::close);
  ::close(service_waker_);
}

void Worker::lock() {
  if (mutex_.try_lock()) return;
  ++lock_waiters_;
  mutex_.lock();
  --lock_waiters_;
}

Peer& Worker::peer(const std::string& contact) {
  Span rest{reinterpret_cast<byte*>(const_cast<char*>(contact.data())), contact.size()};
  const auto head = read_front<ContactHead>(take_front(rest, sizeof(ContactHead)));
  Peer*& known = peers_by_id_[head.id];
  // A new group tries again where the network has failed an earlier one.
  if (known && !known->broke) return *known;
  for (uint64_t index = 0; index < head.listeners; ++index) {
    listeners_.insert(read_front<SocketAddress>(take_front(rest, sizeof(SocketAddress))));
  }
  known = peers_.emplace_back(std::make_unique<Peer>()).get();
  append(known->address, rest);
  return *known;
}

void Worker::detach(const Client& client) {
  std::erase_if(clients_, [&](const auto& entry) { return entry.second == &client; });
}

void Worker::send(Peer& peer, const Envelope& envelope, Span head, Span body) {
  // UCX's header holds the envelope and a short head. A long head precedes the body instead.
  byte header[sizeof(envelope) + kShortHeadBytes];
  const Span short_head = take_front(head, head.size <= kShortHeadBytes ? head.size : 0);
  const size_t header_bytes = sizeof(envelope) + short_head.size;
  copy_now(header, bytes_of(envelope).data, sizeof(envelope));
  copy_now(header + sizeof(envelope), short_head.data, short_head.size);
  const bool is_next = peer.frames_sent++ == peer.frames_out;
  if (is_next && !(head.size && body.size) &&
      send_at_once(peer, {header, header_bytes}, head.size ? head : body)) {
    return;
  }

  Buffer frame = buffers_.take(header_bytes + head.size + body.size);
  copy_now(frame.span.data, header, header_bytes);
  copy_now(frame.span.data + header_bytes, head.data, head.size);
  copy_now(frame.span.data + header_bytes + head.size, body.data, body.size);
  Outgoing outgoing{&peer, std::move(frame), header_bytes};
  in_callbacks_ ? deferred_.push_back(std::move(outgoing)) : transmit(std::move(outgoing));
}

// Returns false, having sent nothing, if UCX would have to keep the pointers.
bool Worker::send_at_once(Peer& peer, Span header, Span data) {
  if (!peer.endpoint || peer.broke) return false;
  ucp_request_param_t options;
  options.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
  options.flags = UCP_AM_SEND_FLAG_EAGER;
  void* const result = ucx_.ucp_am_send_nbx(peer.endpoint, kFrameHandler, header.data, header.size,
                                            data.data, data.size, &options);
  const ucs_status_t status = UCS_PTR_STATUS(result);
  if (status == UCS_ERR_NO_RESOURCE) return false;
  if (status != UCS_OK) on_broken(peer);
  ++peer.frames_out;
  return true;
}

void Worker::transmit(Outgoing outgoing) {
  Peer& peer = *outgoing.peer;
  if (!peer.endpoint && !peer.broke) connect(peer);
  if (peer.broke) return void(++peer.frames_out);

  ucp_request_param_t options;
  options.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS;
  options.flags = UCP_AM_SEND_FLAG_EAGER;
  options.user_data = this;
  options.cb.send = [](void* request, ucs_status_t status, void* user_data) noexcept {
    Worker& self = *static_cast<Worker*>(user_data);
    Peer& peer = *self.in_flight_.extract(request).mapped().peer;
    if (status != UCS_OK) self.on_broken(peer);
    ++peer.frames_out;
    self.ucx_.ucp_request_free(request);
  };
  Span data = outgoing.frame.span;
  const Span header = take_front(data, outgoing.header_bytes);
  void* const request = ucx_.ucp_am_send_nbx(peer.endpoint, kFrameHandler, header.data, header.size,
                                             data.data, data.size, &options);
  if (UCS_PTR_IS_PTR(request)) return void(in_flight_.emplace(request, std::move(outgoing)));
  if (UCS_PTR_IS_ERR(request)) on_broken(peer);
  ++peer.frames_out;
}

void Worker::connect(Peer& peer) {
  ucp_ep_params_t options{};
  options.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                       UCP_EP_PARAM_FIELD_ERR_HANDLER;
  options.address = reinterpret_cast<const ucp_address_t*>(peer.address.data());
  options.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  options.err_handler.arg = this;
  options.err_handler.cb = [](void* user_data, ucp_ep_h endpoint, ucs_status_t) noexcept {
    Worker& self = *static_cast<Worker*>(user_data);
    for (const auto& peer : self.peers_) {
      if (peer->endpoint == endpoint) self.on_broken(*peer);
    }
  };
  if (ucx_.ucp_ep_create(worker_, &options, &peer.endpoint) == UCS_OK) return;
  peer.endpoint = nullptr;
  on_broken(peer);
}

void Worker::on_frame(Span header, Span body) {
  if (header.size < sizeof(Envelope)) return;
  const auto envelope = read_front<Envelope>(take_front(header, sizeof(Envelope)));
  const Span head = header.size ? header : take_front(body, envelope.head_bytes);
  if (envelope.kind == Kind::kHello) has_new_sockets_.store(true);
  for (const auto& [token, client] : clients_) {
    if (token == envelope.token) return client->receive({envelope, head, body});
  }

  // The group has been closed here. A member that had no link to it does not know that yet.
  if (envelope.kind != Kind::kHello || head.size != sizeof(Hello)) return;
  const auto hello = read_front<Hello>(head);
  const auto sender = peers_by_id_.find(hello.worker);
  if (sender == peers_by_id_.end()) return;
  const uint64_t unknown_opening = UINT64_MAX;
  send(*sender->second,
       {hello.token, static_cast<int32_t>(hello.receiver), 0, {}, Kind::kGoodbye, sizeof(uint64_t)},
       bytes_of(unknown_opening), {});
}

void Worker::on_broken(Peer& peer) {
  if (peer.broke) return;
  peer.broke = Clock::now();
  peer.first_dropped = peer.frames_out + 1;
  newly_broken_.push_back(&peer);
}

void Worker::close_endpoint(Peer& peer) {
  if (!peer.endpoint) return;
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  options.flags = UCP_EP_CLOSE_FLAG_FORCE;
  if (!peer.broke) peer.broke = Clock::now();
  void* const request = ucx_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &options);
  if (UCS_PTR_IS_PTR(request)) ucx_.ucp_request_free(request);
}

bool Worker::progress() {
  in_callbacks_ = true;
  bool happened = ucx_.ucp_worker_progress(worker_);
  in_callbacks_ = false;
  for (Outgoing& outgoing : deferred_) transmit(std::move(outgoing));
  deferred_.clear();
  while (!newly_broken_.empty()) {
    Peer& peer = *newly_broken_.back();
    newly_broken_.pop_back();
    close_endpoint(peer);
    for (const auto& [token, client] : clients_) client->peer_broke(peer);
    happened = true;
  }
  for (const auto& [token, client] : clients_) happened |= client->advance();
  if (happened) wake_sleepers();
  return happened;
}

void Worker::wake_sleepers() {
  for (const int waker : sleepers_) eventfd_write(waker, 1);
}

// Says that the program makes progress itself, and may leave work that causes no event.
void Worker::attend() {
  attended_.store(true, std::memory_order_relaxed);
  if (service_.load(std::memory_order_relaxed) == Service::kWatching) wake_service();
}

void Worker::poll() {
  attended_.store(true, std::memory_order_relaxed);
  if (lock_waiters_.load(std::memory_order_relaxed)) return;
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
    attend();
    progress();
  }
}

void Worker::sleep(const std::function<bool()>& ready, Clock::duration limit) {
  std::unique_lock lock(*this);
  attend();
  if (progress() || ready() || ucx_.ucp_worker_arm(worker_) != UCS_OK) return;
  // Without a descriptor to spare, another thread's progress is seen only at the limit.
  const int waker = spare_wakers_.empty() ? new_waker() : spare_wakers_.back();
  if (!spare_wakers_.empty()) spare_wakers_.pop_back();
  sleepers_.push_back(waker);
  has_sleepers_.store(true);
  lock.unlock();
  sleep_on(events_fd_, waker, limit);
  lock.lock();
  sleepers_.erase(std::ranges::find(sleepers_, waker));
  has_sleepers_.store(!sleepers_.empty());
  if (waker >= 0) spare_wakers_.push_back(waker);
  attend();
  progress();
}

void Worker::flush(std::span<Peer* const> peers, Clock::time_point deadline) {
  std::vector<void*> requests;
  std::unique_lock lock(*this);
  for (const Peer* const peer : peers) {
    if (peer->broke || !peer->endpoint) continue;
    const ucp_request_param_t options{};
    void* const request = ucx_.ucp_ep_flush_nbx(peer->endpoint, &options);
    if (UCS_PTR_IS_PTR(request)) requests.push_back(request);
  }
  const auto has_ended = [&](void* request) {
    return ucx_.ucp_request_check_status(request) != UCS_INPROGRESS;
  };
  const auto all_ended = [&] { return std::ranges::all_of(requests, has_ended); };
  while (!all_ended() && Clock::now() < deadline) {
    lock.unlock();
    sleep(all_ended, kTick);
    lock.lock();
  }
  std::ranges::for_each(requests, ucx_.ucp_request_free);
}

void Worker::hurry() {
  urgent_.store(true);
  doorbell_.fetch_add(1);
  futex_wake_all(doorbell_);
  eventfd_write(service_waker_, 1);
}

void Worker::wake_service() {
  const Service before = service_.exchange(Service::kDozing);
  if (before == Service::kWatching) eventfd_write(service_waker_, 1);
  if (before != Service::kDozingLong) return;
  doorbell_.fetch_add(1);
  futex_wake_all(doorbell_);
}

void Worker::serve() {
  for (uint32_t seen = doorbell_.load(); !stopping_.load(); seen = doorbell_.load()) {
    if (has_new_sockets_.exchange(false)) {
      const std::lock_guard lock(*this);
      for (const int fd : sockets_at(listeners_)) fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
    const bool urgent = urgent_.exchange(false);
    if (!urgent && attended_.exchange(false, std::memory_order_relaxed)) {
      futex_wait(doorbell_, seen, kDoze);
    } else if (!urgent && has_sleepers_.load()) {
      service_.store(Service::kDozingLong);
      if (has_sleepers_.load()) futex_wait(doorbell_, seen, kTick);
      service_.store(Service::kDozing);
    } else if (!urgent && lock_waiters_.load()) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(*this);
      if (progress() || ucx_.ucp_worker_arm(worker_) != UCS_OK) continue;
      service_.store(Service::kWatching);
      lock.unlock();
      sleep_on(events_fd_, service_waker_, 1s);
      service_.store(Service::kDozing);
    }
  }
}

}  // namespace commbackend::ucx
