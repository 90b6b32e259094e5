// Owners for the CUDA driver's objects.
#pragma once

#include <atomic>
#include <memory>

#include "abi/driver.h"
#include "work.h"

namespace overlap {

using Handle = std::unique_ptr<void, int (*)(void*)>;

// Makes a device's primary context, which torch uses too, current on this thread.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

Handle make_event(int device);
Handle make_stream(int device, bool urgent);

void record(const Handle& event, Stream stream, unsigned flags = 0);
void wait_for(const Handle& event, Stream stream, unsigned flags = 0);
void copy(uintptr_t destination, uintptr_t source, int64_t bytes, Stream stream);

// Runs the calls that share a workspace one after another, whichever stream or graph each is on.
class CallOrder {
 public:
  explicit CallOrder(int device);
  void enter(Stream stream);
  void leave(Stream stream);
  // Makes another group's call wait for the latest of these, unless only it is being captured: its
  // graph could outlive our event. Any thread may do this.
  void hold_back(Stream stream) const;

 private:
  Handle finished_;          // Seen by eager calls and, through event nodes, by graph replays.
  Handle finished_in_graph_;  // An edge between two calls of one capture.
  Stream last_stream_ = nullptr;
  uint64_t capture_ = 0;
  std::atomic<uint64_t> last_capture_ = 0;
};

class CopyWork : public Work {
 public:
  CopyWork(Address destination, Address source, int64_t bytes)
      : destination_(destination), source_(source), bytes_(bytes) {}

  void enqueue(Stream stream, const Pointers& pointers) const override {
    copy(destination_.in(pointers), source_.in(pointers), bytes_, stream);
  }

 private:
  Address destination_, source_;
  int64_t bytes_;
};

}  // namespace overlap
