// cuBLASMp on a communicator of our own, in the library's own column-major terms.
#pragma once

#include <string>

#include "abi/cublasmp.h"
#include "cuda/cublaslt.h"

namespace overlap {

std::string new_nccl_id();

// Every method but abort() is collective. The destructor frees nothing that is shared, since a rank
// may be alone in running it.
class MpSession {
 public:
  MpSession(int device, const std::string& nccl_id, int rank, int size);

  // Replaces the workspace. The old one is kept until close() if a graph may still use it.
  void resize(size_t bytes, bool keep_old);
  void all_gather(uintptr_t destination, uintptr_t source, size_t shard_bytes, uintptr_t stream);
  void close(bool keep_communicator);
  // Frees the communicator and the workspaces without the other ranks.
  void abort();

  size_t capacity() const { return capacity_; }

 private:
  friend class MpProduct;

  void free_newest();

  int device_;
  CallOrder order_;
  void* communicator_ = nullptr;
  void* handle_ = nullptr;
  void* column_grid_ = nullptr;  // P × 1
  void* row_grid_ = nullptr;     // 1 × P
  std::vector<void*> workspaces_;
  size_t capacity_ = 0;
};

struct MpLayout {
  int type;
  int64_t rows, columns, block_rows, block_columns, leading;
  bool on_row_grid;
};

class MpProduct {
 public:
  MpProduct(std::shared_ptr<MpSession> session, int compute_type, const Attributes& attributes,
            std::array<int64_t, 3> mnk, const std::array<MpLayout, 3>& abd);

  size_t workspace_bytes() const { return device_bytes_; }

  // `device_factors` holds alpha and beta; without it they are 1 and 0. After an all-gather,
  // copies `gathered_bytes` of the gathered B out of the workspace.
  void run(uintptr_t a, uintptr_t b, uintptr_t d, uintptr_t device_factors,
           const std::map<int, uintptr_t>& pointer_attributes, uintptr_t gathered,
           size_t gathered_bytes, uintptr_t stream);

 private:
  template <typename Function, typename... Rest>
  int invoke(Function function, const float* factors, uintptr_t a, uintptr_t b, uintptr_t d,
             Rest... rest);

  std::shared_ptr<MpSession> session_;
  std::array<int64_t, 3> mnk_;
  Handle operation_;
  std::vector<Handle> layouts_;
  size_t device_bytes_ = 0;
  std::vector<char> host_workspace_;
};

}  // namespace overlap
