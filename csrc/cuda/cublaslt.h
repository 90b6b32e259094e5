// One cuBLASLt product, in the library's own column-major terms.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <variant>

#include "abi/cublaslt.h"
#include "cuda/device.h"

namespace overlap {

struct LtLayout {
  int type;
  int64_t rows, columns, leading;
  int batch;
  int64_t batch_stride;
  uint32_t alignment;
};

// Descriptor attributes by number: the value, and its size in bytes.
using Attributes = std::map<int, std::pair<int64_t, size_t>>;

// Descriptors and the algorithm for one shape. Pointer attributes must be given a non-null,
// aligned stand-in, because the choice of algorithm looks at them.
class LtProduct {
 public:
  LtProduct(int device, int compute_type, const Attributes& attributes,
            const std::array<LtLayout, 4>& abcd);

  size_t workspace_bytes() const { return heuristic_.workspaceSize; }

 private:
  friend class LtWork;

  void* handle_;
  Handle operation_;
  std::vector<Handle> layouts_;
  abi::Heuristic heuristic_{};
  std::mutex mutex_;  // Pointer attributes are written into the shared descriptor.
};

// Alpha and beta, or where the device holds them side by side.
using Factors = std::variant<std::array<float, 2>, Address>;

class LtWork : public Work {
 public:
  LtWork(std::shared_ptr<LtProduct> product, std::array<Address, 4> abcd, Factors factors,
         std::map<int, Address> pointer_attributes, Address workspace)
      : product_(std::move(product)),
        abcd_(abcd),
        factors_(factors),
        pointer_attributes_(std::move(pointer_attributes)),
        workspace_(workspace) {}

  void enqueue(Stream stream, const Pointers& pointers) const override;

 private:
  std::shared_ptr<LtProduct> product_;
  std::array<Address, 4> abcd_;
  Factors factors_;
  std::map<int, Address> pointer_attributes_;
  Address workspace_;
};

}  // namespace overlap
