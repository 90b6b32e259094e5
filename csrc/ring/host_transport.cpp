#include "ring/host_transport.h"

#include <chrono>
#include <cstring>
#include <stdexcept>

namespace overlap {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

uint32_t acquire(uintptr_t word) {
  return __atomic_load_n(reinterpret_cast<uint32_t*>(word), __ATOMIC_ACQUIRE);
}

void publish(uintptr_t word, uint32_t value) {
  __atomic_store_n(reinterpret_cast<uint32_t*>(word), value, __ATOMIC_RELEASE);
}

}  // namespace

HostTransport::HostTransport(int rank, std::vector<uintptr_t> controls, uintptr_t status,
                             std::function<void()> check_interrupt)
    : Transport(rank, std::move(controls), status),
      check_interrupt_(std::move(check_interrupt)),
      copier_([this] { copy_until_stopped(); }) {}

HostTransport::~HostTransport() {
  {
    std::lock_guard lock(queue_mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  copier_.join();
}

void HostTransport::copy_until_stopped() {
  std::unique_lock lock(queue_mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto transfer = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    transfer();
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}

uint32_t HostTransport::fault() const { return acquire(field(offsetof(Control, fault))); }

void HostTransport::store(uintptr_t destination, const void* source, size_t bytes) {
  std::memcpy(reinterpret_cast<void*>(destination), source, bytes);
}

void HostTransport::report(uint32_t word) {
  if (notice_fault()) return;
  publish(image_.status, word);
  for (int step = 0; step < size(); ++step) publish(image_.fault_route[step], word);
}

bool HostTransport::notice_fault() {
  uint32_t word = fault();
  if (word) publish(image_.status, word);
  return word != 0;
}

void HostTransport::abandon(uint32_t word) noexcept {
  report(word);
  after(Lane::kCaller, queued_);  // The copier may still be reading the caller's tensors.
}

void HostTransport::after(Lane lane, Mark mark) {
  // Whatever the calling thread did is already done, so only the copier is ever waited for.
  if (lane == Lane::kSend) return;
  std::unique_lock lock(queue_mutex_);
  changed_.wait(lock, [&] { return done_ >= mark; });
}

void HostTransport::run(Lane, const Works& works, const Pointers& pointers) {
  enqueue_all(works, nullptr, pointers);
}

void HostTransport::send(int step, const Message& message, const Pointers& pointers,
                         uint32_t signature) {
  {
    std::lock_guard lock(queue_mutex_);
    queue_.push_back([this, step, &message, &pointers, signature] {
      for (const Piece& piece : message) {
        if (piece.bytes > 0) store(piece.destination, piece.source.pointer_in(pointers), piece.bytes);
      }
      publish(image_.arrival_route[step], signature);
    });
    ++queued_;
  }
  changed_.notify_all();
}

void HostTransport::take(Lane, const Take& take) {
  const auto start = Clock::now();
  const std::chrono::milliseconds timeout(acquire(field(offsetof(Control, timeout_ms))));
  auto next_interrupt_check = 50ms;
  for (int step = take.first; step < take.last; ++step) {
    uintptr_t flag = take.flags + step * sizeof(uint32_t);
    uint32_t seen;
    while ((seen = acquire(flag)) == 0) {
      if (notice_fault()) return;
      auto waited = Clock::now() - start;
      if (waited > timeout) return report(take.late | step);
      if (waited > next_interrupt_check) {
        check_interrupt_();
        next_interrupt_check += 50ms;
      }
      // Ranks may outnumber cores, so give ours away.
      if (waited < 100us) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(waited < 10ms ? 20us : 1000us);
      }
    }
    if (seen != take.expected) return report(take.wrong | step);
    publish(flag, 0);
  }
}

// The work that counts ran on this thread.
void HostTransport::await_progress(int step, uint32_t count) {
  if (acquire(progress(step)) != count) throw std::logic_error("a message was miscounted");
}

void HostTransport::finish(Span output, bool release) {
  if (notice_fault()) {
    if (output.bytes > 0) std::memset(reinterpret_cast<void*>(output.address), 0xFF, output.bytes);
  } else if (release) {
    for (int step = 1; step < size(); ++step) publish(image_.credit_route[step], kCredit);
  }
}

}  // namespace overlap
