// What ranks send each other. A frame is one active message of UCX's: an envelope, a head whose
// meaning depends on the kind, and a body. Frames between two ranks keep their order.
#pragma once

#include <cstring>
#include <stdexcept>

#include "base/types.h"

namespace commbackend::ucx {

// Tensors are streamed in pieces that Linux sends as one packet, before the network card divides
// it. Pieces of 64 KiB and more took up to twice as long, under BBR's pacing.
inline constexpr size_t kPieceBytes = 60 << 10;
// The longest message that is sent whole, in one frame. UCX's TCP segments are set a
// little longer, so that it hands over even such a frame where it has received it.
inline constexpr size_t kEagerBytes = 256 << 10;

enum class Kind : uint32_t {
  // links.h
  kHello,    // the first frame on a link. Head: `Hello`
  kGoodbye,  // the last one. Head: the number of the sender's last opening
  kCredit,   // only the envelope
  kWaiting,  // the sender is asleep in a collective. Head: the number of its opening
  kDied,     // head: the rank
  kFailed,   // head: the failure's kind, and then its ranks. Body: its text
  // opening.h and streams.h
  kOpening,  // head: blocks. Body: the first piece of a stream, or nothing
  kStream,   // body: a piece of the sender's input
  kResult,   // body: a piece of the slice that the sender owns
  // messenger.h
  kOffer,    // head: `Offer`. Body: the start of the message, or nothing
  kAccept,   // head: the id of an offer
  kMessage,  // body: the next piece of the earliest accepted message
};

// What a receiver may have to stage. Each has its own flow control, so neither blocks the other.
enum Traffic { kStreams, kOffers, kTrafficCount };

struct Envelope {
  uint64_t token;  // the random number by which the receiver knows its group
  int32_t sender;
  uint32_t sequence;
  uint32_t freed[kTrafficCount];  // how many of the receiver's bytes the sender has consumed
  Kind kind;
  uint32_t head_bytes;
};

// Enough to answer for a group that has been closed.
struct Hello {
  uint64_t worker, token;  // the sender's
  int64_t receiver;
};

struct Frame {
  Envelope envelope;
  Span head, body;
};

// Thrown for a frame that has the right token, but makes no sense.
struct CorruptFrame : std::runtime_error {
  CorruptFrame() : std::runtime_error("a corrupt message") {}
};

template <class T>
Span bytes_of(const T& value) {
  return {reinterpret_cast<byte*>(const_cast<T*>(&value)), sizeof(T)};
}

template <class T>
T read_front(Span bytes) {
  if (bytes.size < sizeof(T)) throw CorruptFrame();
  T value;
  std::memcpy(&value, bytes.data, sizeof(T));
  return value;
}

// Removes up to `count` bytes from the front of `span`, and returns them.
inline Span take_front(Span& span, size_t count) {
  const Span front = span.clip(0, count);
  span = span.clip(front.size, span.size);
  return front;
}

}  // namespace commbackend::ucx
