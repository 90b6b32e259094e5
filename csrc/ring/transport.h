// What the ring schedule needs from a machine: queues, copies and flags.
#pragma once

#include <mutex>

#include "ring/control.h"
#include "work.h"

namespace overlap {

// Queues that run in order. Chunks alternate between the first two.
enum class Lane { kCaller, kHelper, kSend };

// A point in a lane that another lane can wait for. Only the latest few stay valid.
using Mark = uint64_t;

struct Piece {
  uintptr_t destination;  // In the receiver's slot.
  Address source;
  int64_t bytes;
};

// Pieces that share one flag.
using Message = std::vector<Piece>;

struct Span {
  uintptr_t address = 0;
  int64_t bytes = 0;
};

class Transport {
 public:
  // `controls[s]` is the control block of the rank s places after this one. `status` is a zeroed
  // word of host memory, which is set once a call of this rank has run into a fault.
  Transport(int rank, std::vector<uintptr_t> controls, uintptr_t status);
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(controls_.size()); }
  uintptr_t field(size_t offset) const { return controls_[0] + offset; }
  std::mutex& mutex() { return mutex_; }

  // Every rank must have done this before any rank runs a schedule.
  void reset();
  void set_timeout(uint32_t timeout_ms);

  // The fault word as of the last call that has finished. Does not wait.
  virtual uint32_t fault() const = 0;

  // `crowds` says that the call's kernels may fill the device while they wait.
  virtual void begin(Stream caller, bool crowds) = 0;
  virtual void end() = 0;
  // Replaces end() when enqueueing failed half-way: tells every rank, and rejoins the lanes.
  virtual void abandon(uint32_t fault) noexcept = 0;

  virtual Mark mark(Lane lane) = 0;
  virtual void after(Lane lane, Mark mark) = 0;
  virtual void run(Lane lane, const Works& works, const Pointers& pointers) = 0;

  // On the send lane: copies the message, then sets the receiver's flag to `signature`.
  virtual void send(int step, const Message& message, const Pointers& pointers,
                    uint32_t signature) = 0;
  virtual void take(Lane lane, const Take& take) = 0;
  // Holds the send lane until local work, which is already enqueued, has counted this far.
  virtual void await_progress(int step, uint32_t count) = 0;

  // On the caller's lane: after a fault fills `output` with NaN; otherwise, if `release`, tells
  // the senders that our slots are free.
  virtual void finish(Span output, bool release) = 0;

  // Writes to memory of this rank and waits for that.
  virtual void store(uintptr_t destination, const void* source, size_t bytes) = 0;

 protected:
  uintptr_t progress(int step) const {
    return field(offsetof(Control, progress)) + step * sizeof(uint32_t);
  }

  Control image_{};

 private:
  int rank_;
  std::vector<uintptr_t> controls_;
  std::mutex mutex_;
};

}  // namespace overlap
