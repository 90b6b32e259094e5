// The ring over shared memory. The calling thread computes; a second thread copies.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "ring/transport.h"

namespace overlap {

class HostTransport : public Transport {
 public:
  // `check_interrupt` runs now and then during a long wait, and may throw.
  HostTransport(int rank, std::vector<uintptr_t> controls, uintptr_t status,
                std::function<void()> check_interrupt);
  ~HostTransport() override;

  uint32_t fault() const override;
  void begin(Stream, bool) override {}
  void end() override {}
  void abandon(uint32_t fault) noexcept override;
  Mark mark(Lane lane) override { return lane == Lane::kSend ? queued_ : 0; }
  void after(Lane lane, Mark mark) override;
  void run(Lane, const Works& works, const Pointers& pointers) override;
  void send(int step, const Message& message, const Pointers& pointers, uint32_t signature) override;
  void take(Lane, const Take& take) override;
  void await_progress(int step, uint32_t count) override;
  void finish(Span output, bool release) override;

 private:
  void store(uintptr_t destination, const void* source, size_t bytes) override;
  void report(uint32_t fault);
  bool notice_fault();
  void copy_until_stopped();

  std::function<void()> check_interrupt_;
  std::mutex queue_mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  Mark queued_ = 0, done_ = 0;
  bool stopping_ = false;
  std::thread copier_;
};

}  // namespace overlap
