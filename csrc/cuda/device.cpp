#include "cuda/device.h"

#include <map>

namespace overlap {
namespace {

const abi::Driver& driver() { return abi::Bound<abi::Driver>::get(); }

void* primary_context(int ordinal) {
  thread_local std::map<int, void*> contexts;
  void*& context = contexts[ordinal];
  if (!context) {
    int device;
    OVERLAP_CALL(Driver, cuDeviceGet, &device, ordinal);
    OVERLAP_CALL(Driver, cuDevicePrimaryCtxRetain, &context, device);
  }
  return context;
}

// Zero unless the stream is being captured.
uint64_t capture_of(Stream stream) {
  int status;
  uint64_t id = 0;
  OVERLAP_CALL(Driver, cuStreamGetCaptureInfo_v3, stream, &status, &id, nullptr, nullptr, nullptr,
               nullptr);
  return status == abi::CU_STREAM_CAPTURE_STATUS_NONE ? 0 : id + 1;
}

}  // namespace

DeviceScope::DeviceScope(int device) {
  void* wanted = primary_context(device);
  void* current;
  OVERLAP_CALL(Driver, cuCtxGetCurrent, &current);
  if (current == wanted) return;
  OVERLAP_CALL(Driver, cuCtxPushCurrent_v2, wanted);
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  void* popped;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

Handle make_event(int device) {
  DeviceScope scope(device);
  void* event;
  OVERLAP_CALL(Driver, cuEventCreate, &event, abi::CU_EVENT_DISABLE_TIMING);
  return {event, driver().cuEventDestroy_v2};
}

Handle make_stream(int device, bool urgent) {
  DeviceScope scope(device);
  int least, greatest;
  OVERLAP_CALL(Driver, cuCtxGetStreamPriorityRange, &least, &greatest);
  void* stream;
  OVERLAP_CALL(Driver, cuStreamCreateWithPriority, &stream, abi::CU_STREAM_NON_BLOCKING,
               urgent ? greatest : least);
  return {stream, driver().cuStreamDestroy_v2};
}

void record(const Handle& event, Stream stream, unsigned flags) {
  OVERLAP_CALL(Driver, cuEventRecordWithFlags, event.get(), stream, flags);
}

void wait_for(const Handle& event, Stream stream, unsigned flags) {
  OVERLAP_CALL(Driver, cuStreamWaitEvent, stream, event.get(), flags);
}

void copy(uintptr_t destination, uintptr_t source, int64_t bytes, Stream stream) {
  if (bytes > 0) OVERLAP_CALL(Driver, cuMemcpyAsync, destination, source, bytes, stream);
}

CallOrder::CallOrder(int device)
    : finished_(make_event(device)), finished_in_graph_(make_event(device)) {}

void CallOrder::enter(Stream stream) {
  capture_ = capture_of(stream);
  if (!capture_) {
    // A replay could have come in between on any stream.
    if (stream != last_stream_ || last_capture_) wait_for(finished_, stream);
    last_stream_ = stream;
  } else if (capture_ == last_capture_) {
    wait_for(finished_in_graph_, stream);
  } else {
    wait_for(finished_, stream, abi::CU_EVENT_WAIT_EXTERNAL);
  }
}

void CallOrder::hold_back(Stream stream) const {
  uint64_t capture = capture_of(stream);
  if (!capture) {
    wait_for(finished_, stream);
  } else if (capture == last_capture_) {
    wait_for(finished_in_graph_, stream);
  }
}

void CallOrder::leave(Stream stream) {
  record(finished_, stream, capture_ ? abi::CU_EVENT_RECORD_EXTERNAL : 0);
  if (!capture_) return;
  record(finished_in_graph_, stream);
  last_capture_ = capture_;
}

}  // namespace overlap
