// The ring schedule, the same on every transport.
#pragma once

#include "ring/transport.h"

namespace overlap {

// One message to each peer, and one chunk of local work per rank.
struct Exchange {
  enum class Kind {
    kGather,   // Chunk s consumes the message that arrives at step s.
    kScatter,  // Chunk s produces the message that leaves at step s.
    kPushed,   // A gather whose prologue takes the credits and sends, in a fused kernel.
    // In these, chunk 0 is all of the work. Fused kernels take the arrivals and give the credits.
    kDirect,   // They also take the credits and send.
    kGated,    // They wait for each message while the copy engines send.
    kCounted,  // They count the progress of each message, which leaves when it reaches `count`.
  };

  Kind kind;
  uint32_t signature;
  int lanes;                      // 1, or 2 to let each chunk fill the last wave of the one before.
  Works prologue;                 // Runs before any chunk, while the first message travels.
  std::vector<Works> chunks;      // By step; step 0 is this rank's own.
  std::vector<Message> messages;  // By step; step 0 is unused.
  Works epilogue;                 // Runs when every chunk is done and every message is in.
  uint32_t count = 0;

  bool fused() const { return kind >= Kind::kDirect; }
};

class Schedule {
 public:
  // `outputs` are filled with NaN after a fault, unless fused kernels see to that.
  Schedule(std::shared_ptr<Transport> transport, std::vector<Exchange> exchanges,
           std::vector<std::pair<Address, int64_t>> outputs);

  void enqueue(Stream caller, const Pointers& pointers) const;

 private:
  void gather(const Exchange& exchange, const Pointers& pointers) const;
  void consume(const Exchange& exchange, const Pointers& pointers) const;
  void scatter(const Exchange& exchange, const Pointers& pointers) const;
  void send_beside(const Exchange& exchange, const Pointers& pointers) const;
  void take_credits(const Exchange& exchange) const;
  void take_arrivals(Lane lane, const Exchange& exchange, int first, int last) const;
  void finish(const Pointers& pointers) const;

  std::shared_ptr<Transport> transport_;
  std::vector<Exchange> exchanges_;
  std::vector<std::pair<Address, int64_t>> outputs_;
};

}  // namespace overlap
