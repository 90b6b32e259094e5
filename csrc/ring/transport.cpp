#include "ring/transport.h"

#include <stdexcept>

namespace overlap {

Transport::Transport(int rank, std::vector<uintptr_t> controls, uintptr_t status)
    : rank_(rank), controls_(std::move(controls)) {
  if (size() < 2 || size() > kMaxRanks) throw std::invalid_argument("a ring has 2 to 32 ranks");
  image_.status = status;
  for (int step = 0; step < size(); ++step) {
    uintptr_t receiver = controls_[(size() - step) % size()], sender = controls_[step];
    image_.arrival_route[step] = receiver + offsetof(Control, arrival) + step * sizeof(uint32_t);
    image_.credit_route[step] = sender + offsetof(Control, credit) + step * sizeof(uint32_t);
    image_.fault_route[step] = sender + offsetof(Control, fault);
    image_.credit[step] = kCredit;
  }
}

void Transport::reset() { store(field(0), &image_, sizeof image_); }

void Transport::set_timeout(uint32_t timeout_ms) {
  store(field(offsetof(Control, timeout_ms)), &timeout_ms, sizeof timeout_ms);
}

}  // namespace overlap
