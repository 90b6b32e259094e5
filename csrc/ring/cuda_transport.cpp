#include "ring/cuda_transport.h"

namespace overlap {

constexpr int kLiveMarks = 8;

CudaTransport::CudaTransport(int rank, std::vector<uintptr_t> controls, int device,
                             uintptr_t status, Kernel take, Kernel finish)
    : Transport(rank, std::move(controls), status),
      device_(device),
      take_(take),
      finish_(finish),
      order_(std::make_shared<CallOrder>(device)),
      helper_(make_stream(device, /*urgent=*/false)),
      // Where ranks share a GPU, copies are kernels and must not queue behind GEMMs.
      sender_(make_stream(device, /*urgent=*/true)) {
  for (int index = 0; index < kLiveMarks; ++index) events_.push_back(make_event(device));
}

Stream CudaTransport::stream(Lane lane) const {
  if (lane == Lane::kCaller) return caller_;
  return lane == Lane::kHelper ? helper_.get() : sender_.get();
}

uint32_t CudaTransport::fault() const {
  return *reinterpret_cast<volatile uint32_t*>(image_.status);
}

void CudaTransport::store(uintptr_t destination, const void* source, size_t bytes) {
  DeviceScope scope(device_);
  copy(destination, reinterpret_cast<uintptr_t>(source), bytes, sender_.get());
  OVERLAP_CALL(Driver, cuStreamSynchronize, sender_.get());
}

void CudaTransport::begin(Stream caller, bool crowds) {
  scope_.emplace(device_);
  caller_ = caller;
  order_->enter(caller);
  if (crowds) follow_other_groups();
}

// If two groups' kernels filled their GPUs in different orders, each would wait for the other.
void CudaTransport::follow_other_groups() {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<CallOrder>> latest_by_device;
  std::lock_guard lock(mutex);
  std::weak_ptr<CallOrder>& latest = latest_by_device[device_];
  std::shared_ptr<CallOrder> before = latest.lock();
  if (before == order_) return;
  if (before) before->hold_back(caller_);
  latest = order_;
}

void CudaTransport::end() {
  order_->leave(caller_);
  scope_.reset();
}

void CudaTransport::abandon(uint32_t word) noexcept {
  if (!fault()) *reinterpret_cast<volatile uint32_t*>(image_.status) = word;
  try {
    for (int step = 0; step < size(); ++step) {
      OVERLAP_CALL(Driver, cuStreamWriteValue32_v2, caller_, image_.fault_route[step], word, 0);
    }
    after(Lane::kCaller, mark(Lane::kHelper));
    after(Lane::kCaller, mark(Lane::kSend));
  } catch (const LibraryError&) {
    // The context is lost. The caller gets the first error, and peers time out.
  }
  scope_.reset();
}

Mark CudaTransport::mark(Lane lane) {
  record(event(marks_), stream(lane));
  return marks_++;
}

void CudaTransport::after(Lane lane, Mark mark) { wait_for(event(mark), stream(lane)); }

void CudaTransport::run(Lane lane, const Works& works, const Pointers& pointers) {
  enqueue_all(works, stream(lane), pointers);
}

void CudaTransport::send(int step, const Message& message, const Pointers& pointers,
                         uint32_t signature) {
  for (const Piece& piece : message) {
    copy(piece.destination, piece.source.in(pointers), piece.bytes, sender_.get());
  }
  // A flag set by a kernel or a small copy would hold up the GEMMs when there is one hardware queue.
  OVERLAP_CALL(Driver, cuStreamWriteValue32_v2, sender_.get(), image_.arrival_route[step],
               signature, 0);
}

void CudaTransport::take(Lane lane, const Take& take) {
  take_.launch(stream(lane), {1, 1, 1},
               {field(0), uint64_t(size()), take.flags, uint64_t(take.first), uint64_t(take.last),
                take.expected, take.late, take.wrong});
}

void CudaTransport::await_progress(int step, uint32_t count) {
  OVERLAP_CALL(Driver, cuStreamWaitValue32_v2, sender_.get(), progress(step), count,
               abi::CU_STREAM_WAIT_VALUE_GEQ);
}

void CudaTransport::finish(Span output, bool release) {
  finish_.launch(caller_, {1, 1, 1},
                 {field(0), uint64_t(release ? size() : 0), output.address, uint64_t(output.bytes)});
}

}  // namespace overlap
