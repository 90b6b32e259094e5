// Stand-in peers behind PCIe, for measuring overlap with one GPU.
//
// Each peer mirrors this rank: when our message of step s starts out to pinned memory, the peer's
// starts in from there, and its flag follows it. Credits come back as we give them.
#pragma once

#include "ring/cuda_transport.h"

namespace overlap {

class SlowLinkTransport : public CudaTransport {
 public:
  // Three buffers with the same slots, and how much of each slot crosses the link.
  struct Route {
    uintptr_t outbound = 0, inbound = 0, inbox = 0;
    int64_t slot_bytes = 1, crossing_bytes = 0;
    bool both_ways = true;  // Or else only what arrives crosses.
  };

  SlowLinkTransport(int size, uintptr_t control, int device, uintptr_t status, Kernel take,
                    Kernel finish)
      : CudaTransport(0, std::vector<uintptr_t>(size, control), device, status, take, finish),
        peers_(make_stream(device, /*urgent=*/true)),
        delivered_(make_event(device)) {}

  void set_route(Route route) { route_ = route; }

  void send(int step, const Message& message, const Pointers& pointers, uint32_t signature) override;
  void end() override;

 private:
  Handle peers_, delivered_;
  Route route_;
};

}  // namespace overlap
