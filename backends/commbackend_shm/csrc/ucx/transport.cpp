#include "ucx/transport.h"

#include "kernels/simd.h"

namespace commbackend::ucx {
namespace {

using namespace std::chrono_literals;

Config checked(Config config) {
  const Tuning& tuning = config.tuning;
  if (config.rank < 0 || config.rank >= config.size() ||
      std::ssize(config.members) != config.size()) {
    throw std::invalid_argument("the rank or the members do not fit the group's size");
  }
  if (!tuning.piece_bytes || tuning.piece_bytes % kLineBytes || tuning.piece_bytes > kPieceBytes ||
      tuning.window_bytes < 2 * tuning.piece_bytes || tuning.window_bytes > INT32_MAX) {
    throw std::invalid_argument("the tuning is out of range");
  }
  return config;
}

// For a count that only the holder of the worker's lock changes.
void increment(std::atomic<uint64_t>& count) {
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace

UcxTransport::UcxTransport(std::shared_ptr<Worker> worker, Config config)
    : worker_(std::move(worker)),
      config_(checked(std::move(config))),
      kernels_(*available_kernels().back()),
      health_(*worker_, config_),
      links_(*worker_, health_, config_),
      messenger_(*worker_, links_, health_, config_),
      opening_(links_, worker_->buffers(), config_),
      streams_(links_, worker_->buffers(), config_),
      coalescer_(config_, [this](const Call& single) {
        start_exchange(single);
        finish(*hooks_);
      }) {
  const std::lock_guard lock(*worker_);
  worker_->attach(config_.members[config_.rank].token, *this);
}

void UcxTransport::connect(WaitHooks& hooks) {
  const Call barrier;
  start_exchange(barrier);
  finish(hooks);
}

void UcxTransport::execute(const Call& call, WaitHooks& hooks) {
  hooks.will_block();  // even a send takes microseconds
  if (!call.is_coalesced()) {
    start(call);
    return finish(hooks);
  }
  number(call);
  hooks_ = &hooks;
  call.inputs.size() ? coalescer_.run(call) : connect(hooks);
}

void UcxTransport::count_skipped_call() {
  health_.throw_if_failed();
  ++numbered_.number;
  ++numbered_.skipped_calls;
}

void UcxTransport::number(const Call& call) {
  numbered_.header = header_of(call, config_.rank, config_.size());
  ++numbered_.number;
}

void UcxTransport::start(const Call& call) {
  if (phase_.load() != Phase::kPosted) number(call);
  start_exchange(call);
}

void UcxTransport::start_exchange(const Call& call) {
  const std::lock_guard lock(*worker_);
  health_.throw_if_failed();
  try {
    if (phase_.load() != Phase::kPosted) {
      plan_.make(call, config_, kernels_);
      begin();
    }
    streams_.start(plan_);
    call_ = &call;
    phase_.store(Phase::kOpening);
    update();
  } catch (const CorruptFrame&) {
    streams_.stop();
    throw health_.blame_one(config_.rank, "received a corrupt message");
  } catch (...) {
    streams_.stop();
    throw;
  }
}

void UcxTransport::begin() {
  streams_.start(plan_);
  opening_.begin({numbered_.header, numbered_.skipped_calls}, plan_.payload,
                 streams_.take_piece(opening_.first_target()));
}

Transport::Posted UcxTransport::post(const Call& call) {
  if (phase_.load() != Phase::kPosted && (call.is_coalesced() || call.bytes() > kEagerBytes)) {
    return Posted::kNothing;
  }
  const std::lock_guard lock(*worker_);
  health_.throw_if_failed();
  const Streams::Scope scope(streams_, plan_);
  if (phase_.load() != Phase::kPosted) {
    plan_.make(call, config_, kernels_);
    if (plan_.is_sliced) return Posted::kNothing;
    number(call);
    begin();
    phase_.store(Phase::kPosted);
  }
  while (streams_.advance()) {
  }
  // The service thread sends the later rounds of the opening, if nobody else does.
  return streams_.has_sent_all() ? Posted::kAll : Posted::kPart;
}

bool UcxTransport::can_finish_at_once() {
  worker_->poll();
  const std::lock_guard lock(*worker_);
  const Streams::Scope scope(streams_, plan_);
  if (!opening_.is_complete()) return false;
  // Describing the mismatch of an all-to-all takes another opening.
  if (!calls_agree()) return numbered_.header.collective != Collective::kAllToAll;
  return opening_.has_left_host() && streams_.has_sent_all() && streams_.has_arrived(opening_);
}

void UcxTransport::finish(WaitHooks& hooks) {
  try {
    // This rank's own part is copied between polls, which keeps the streams going.
    if (plan_.local_in.size) {
      wait_until([&] { return phase_.load() != Phase::kOpening; }, hooks);
      while (plan_.local_in.size && phase_.load() != Phase::kDiffers) {
        const Span piece = take_front(plan_.local_in, kPieceBytes);
        copy_now(take_front(plan_.local_out, piece.size).data, piece.data, piece.size);
        if (phase_.load() == Phase::kStreaming) worker_->poll();
      }
    }
    wait_until([&] { return phase_.load() >= Phase::kDone; }, hooks);
    if (phase_.load() == Phase::kDiffers) throw health_.fail(describe_mismatch(hooks));
    phase_.store(Phase::kIdle);
  } catch (...) {
    abandon();
    throw;
  }
}

void UcxTransport::abandon() {
  const std::lock_guard lock(*worker_);
  streams_.stop();
  phase_.store(Phase::kIdle);
  if (health_.has_failed()) links_.advance();  // the process may be about to exit
}

template <class Ready>
void UcxTransport::wait_until(Ready ready, WaitHooks& hooks) {
  if (ready()) return;
  const Waits::Timer timer(health_.waits());
  Waits::Listing listing(health_.waits());
  const auto check_call = [&](Clock::time_point since) {
    if (!ready()) check(since, listing, hooks);
  };
  worker_->wait(ready, moves_, check_call, hooks, config_.crowded);
}

void UcxTransport::check(Clock::time_point since, Waits::Listing& listing, WaitHooks& hooks) {
  std::unique_lock lock(*worker_);
  if (phase_.load() == Phase::kDone) return;
  health_.throw_if_failed();
  std::vector<int> awaited = opening_.awaited(), gone;
  std::ranges::copy(streams_.awaited(), std::back_inserter(awaited));
  // A rank that has died may have done its part first. The rank that still needs it will say so,
  // unless that one is late itself.
  const bool has_stalled = Clock::now() - since > 1s;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (std::ranges::count(awaited, rank)
            ? links_.is_gone(rank)
            : opening_.lacks(rank) && (links_.left_before(rank, opening_.number()) ||
                                       (has_stalled && health_.has_died(rank)))) {
      gone.push_back(rank);
    }
  }
  if (config_.size() > 2) links_.say_waiting(opening_.number(), since);
  awaited = whom_to_blame(awaited);
  lock.unlock();
  health_.check_collective(numbered_, since, awaited, gone, listing, hooks);
}

// The ranks that this one waits for may only be waiting for others.
std::vector<int> UcxTransport::whom_to_blame(const std::vector<int>& awaited) const {
  std::vector<int> needed, silent, needed_and_silent;
  for (int rank = 0; rank < config_.size(); ++rank) {
    if (rank == config_.rank) continue;
    const bool is_needed = opening_.lacks(rank) || std::ranges::count(awaited, rank);
    const bool is_silent = !links_.is_waiting(rank, opening_.number());
    if (is_needed) needed.push_back(rank);
    if (is_silent) silent.push_back(rank);
    if (is_needed && is_silent) needed_and_silent.push_back(rank);
  }
  return !needed_and_silent.empty() ? needed_and_silent : !silent.empty() ? silent : needed;
}

void UcxTransport::receive(const Frame& frame) {
  const int sender = frame.envelope.sender;
  if (sender < 0 || sender >= config_.size()) return;
  try {
    links_.receive(frame);
    switch (frame.envelope.kind) {
      case Kind::kOpening:
        opening_.receive(sender, frame.head);
        update();
        [[fallthrough]];
      case Kind::kStream:
        if (frame.body.size) streams_.receive_piece(sender, frame.body);
        break;
      case Kind::kResult:
        streams_.receive_result(sender, frame.body);
        break;
      case Kind::kOffer:
      case Kind::kAccept:
      case Kind::kMessage:
        return messenger_.receive(frame);
      default:
        return;
    }
    increment(moves_);
    update();
  } catch (const CorruptFrame&) {
    streams_.stop();
    health_.blame_one(sender, "sent a corrupt message");
  } catch (const Failure&) {  // it has been recorded
  } catch (const std::exception& error) {
    streams_.stop();
    health_.blame_one(config_.rank, std::string("failed with ") + error.what());
  }
}

bool UcxTransport::advance() try {
  bool moved = links_.advance();
  moved |= messenger_.advance();
  const Phase before = phase_.load(std::memory_order_relaxed);
  if (before != Phase::kOpening && before != Phase::kStreaming) return moved;
  if (streams_.advance()) {
    increment(moves_);
    moved = true;
  }
  update();
  return moved || phase_.load(std::memory_order_relaxed) != before;
} catch (const std::exception& error) {
  streams_.stop();
  health_.blame_one(config_.rank, std::string("failed with ") + error.what());
  return true;
}

void UcxTransport::update() {
  if (!streams_.is_started()) return;
  if (phase_.load() == Phase::kOpening && opening_.is_complete()) {
    if (!calls_agree()) {
      streams_.stop();
      return phase_.store(Phase::kDiffers);
    }
    streams_.open(opening_);
    phase_.store(Phase::kStreaming);
    increment(moves_);
  }
  if (phase_.load() == Phase::kStreaming && streams_.is_done() && opening_.has_left_host()) {
    streams_.stop();
    phase_.store(Phase::kDone);
  }
}

bool UcxTransport::calls_agree() const {
  const CallSignature own = opening_.signature(config_.rank);
  uint64_t sizes = 0;
  for (int rank = 0; rank < config_.size(); ++rank) {
    const CallSignature theirs = opening_.signature(rank);
    if (!own.header.agrees_with(theirs.header) || own.skipped_calls != theirs.skipped_calls) {
      return false;
    }
    sizes += theirs.header.sizes;
  }
  return own.header.collective != Collective::kAllToAll || sizes == 0;
}

Failure UcxTransport::describe_mismatch(WaitHooks& hooks) {
  const int size = config_.size();
  std::unique_lock lock(*worker_);
  std::vector<CallSignature> calls;
  for (int rank = 0; rank < size; ++rank) calls.push_back(opening_.signature(rank));
  if (!std::ranges::all_of(calls, [&](const CallSignature& call) {
        return call.header.agrees_with(calls[0].header) &&
               call.skipped_calls == calls[0].skipped_calls;
      })) {
    return mismatch(calls, numbered_.number, config_);
  }

  // An all-to-all whose sizes do not add up. Every rank has seen that, and opens again with them.
  const Parts inputs = call_->inputs.parts(size), outputs = call_->outputs.parts(size);
  const size_t unit = size_of(call_->dtype);
  std::vector<PairCounts> own;
  for (int rank = 0; rank < size; ++rank) {
    own.push_back({inputs[rank].size / unit, outputs[rank].size / unit});
  }
  const Span payload{reinterpret_cast<byte*>(own.data()), size * sizeof(PairCounts)};
  const CallSignature signature{Header(), 0};
  opening_.begin(signature, {&payload, 1}, {});
  plan_.make(Call(), config_, kernels_);
  streams_.start(plan_);
  phase_.store(Phase::kOpening);
  update();
  lock.unlock();
  wait_until([&] { return phase_.load() >= Phase::kDone; }, hooks);
  lock.lock();
  const auto counts = [&](int rank, int peer) {
    const Span row = opening_.payload(rank);
    return row.size == payload.size
               ? read_front<PairCounts>(row.clip(peer * sizeof(PairCounts), sizeof(PairCounts)))
               : PairCounts{};
  };
  return mismatch(counts, numbered_.number, config_);
}

SentCounts UcxTransport::sent() {
  const std::lock_guard lock(*worker_);
  return links_.sent();
}

void UcxTransport::close() {
  std::call_once(closed_, [&] {
    health_.close();
    std::unique_lock lock(*worker_);
    worker_->detach(*this);
    const std::vector<Peer*> peers = links_.say_goodbye(opening_.number());
    messenger_.fail_all();
    // The staging belongs to the worker, and may be freed only under its lock.
    streams_.discard();
    opening_.discard();
    worker_->wake_sleepers();
    lock.unlock();
    // Closing a socket can destroy what its peer has not yet read. A peer that has stopped will
    // never confirm, and after a failure that is likely.
    worker_->flush(peers, Clock::now() + (health_.has_failed() ? 500ms : 5000ms));
  });
}

}  // namespace commbackend::ucx
