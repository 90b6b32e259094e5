// The ring over peer-mapped GPU memory: copy engines move data, stream writes set flags, and
// one-warp kernels wait.
#pragma once

#include <optional>

#include "cuda/device.h"
#include "cuda/kernel.h"
#include "ring/transport.h"

namespace overlap {

class CudaTransport : public Transport {
 public:
  // `status` must be pinned.
  CudaTransport(int rank, std::vector<uintptr_t> controls, int device, uintptr_t status,
                Kernel take, Kernel finish);

  uint32_t fault() const override;
  void begin(Stream caller, bool crowds) override;
  void end() override;
  void abandon(uint32_t fault) noexcept override;
  Mark mark(Lane lane) override;
  void after(Lane lane, Mark mark) override;
  void run(Lane lane, const Works& works, const Pointers& pointers) override;
  void send(int step, const Message& message, const Pointers& pointers, uint32_t signature) override;
  void take(Lane lane, const Take& take) override;
  void await_progress(int step, uint32_t count) override;
  void finish(Span output, bool release) override;

 protected:
  Stream stream(Lane lane) const;
  const Handle& event(Mark mark) const { return events_[mark % events_.size()]; }

 private:
  void store(uintptr_t destination, const void* source, size_t bytes) override;
  void follow_other_groups();

  int device_;
  Kernel take_, finish_;
  std::shared_ptr<CallOrder> order_;
  Handle helper_, sender_;
  Stream caller_ = nullptr;
  std::optional<DeviceScope> scope_;
  std::vector<Handle> events_;
  Mark marks_ = 0;
};

}  // namespace overlap
