#include "ring/slow_link.h"

#include <algorithm>

namespace overlap {

void SlowLinkTransport::send(int step, const Message& message, const Pointers& pointers,
                             uint32_t signature) {
  wait_for(event(mark(Lane::kSend)), peers_.get());
  Stream theirs = route_.both_ways ? peers_.get() : stream(Lane::kSend);
  for (const Piece& piece : message) {
    int64_t offset = piece.destination - route_.outbound;
    int64_t bytes = std::min(piece.bytes, route_.crossing_bytes - offset % route_.slot_bytes);
    if (route_.both_ways) {
      copy(piece.destination, piece.source.in(pointers), bytes, stream(Lane::kSend));
    }
    copy(route_.inbox + offset, route_.inbound + offset, bytes, theirs);
  }
  OVERLAP_CALL(Driver, cuStreamWriteValue32_v2, theirs, image_.arrival_route[step], signature, 0);
}

// The flags have long ordered this. A graph still needs every stream joined.
void SlowLinkTransport::end() {
  record(delivered_, peers_.get());
  wait_for(delivered_, stream(Lane::kCaller));
  CudaTransport::end();
}

}  // namespace overlap
