// The flags that ranks exchange. docs/architecture.md explains the protocol.
#pragma once

#include <cstddef>
#include <cstdint>

namespace overlap {

constexpr int kMaxRanks = 32;  // One lane of a warp watches each peer.
constexpr uint32_t kCredit = 1;

// One per rank, mapped by every peer. Flags are indexed by ring step: at step s a rank sends to
// rank - s and receives from rank + s. A flag is zero, or holds one signal that its owner takes by
// clearing it. There is no counter to reset, to wrap, or to be frozen into a graph.
struct Control {
  uint32_t arrival[kMaxRanks];  // The signature of the message in slot s.
  uint32_t credit[kMaxRanks];   // The slot that step s writes to is free.
  uint32_t fault;               // The first sign of trouble on any rank; never cleared.
  uint32_t timeout_ms;
  // Counters of the fused kernel, which leaves them at zero. No peer touches them.
  uint32_t counters[6];
  uint32_t progress[kMaxRanks];  // How much of the message of step s is ready.
  uint64_t status;               // Where a call that runs into a fault tells the hosts.
  // Where this rank signals, as this process maps it.
  uint64_t arrival_route[kMaxRanks];
  uint64_t credit_route[kMaxRanks];
  uint64_t fault_route[kMaxRanks];
};

// A fault word is: step | reporter << 8 | operation << 16 | cause << 24.
enum class Cause : uint32_t { kNoArrival = 1, kNoCredit = 2, kMismatch = 3, kAbandoned = 4 };

// A signature's low bits name the operation, so that a fault can too.
constexpr uint32_t kOperationMask = 0x7;

constexpr uint32_t fault_word(Cause cause, uint32_t signature, int reporter) {
  return static_cast<uint32_t>(cause) << 24 | (signature & kOperationMask) << 16 | reporter << 8;
}

// Wait until flags [first, last) are all set, then clear them. If one is late or holds another
// value, add its step to the matching fault word and tell every rank.
struct Take {
  uintptr_t flags;
  int first, last;
  uint32_t expected;
  uint32_t late, wrong;
};

}  // namespace overlap
