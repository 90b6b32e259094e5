#include "cuda/cublasmp.h"

#include <utility>

#include "abi/nccl.h"

namespace overlap {
namespace {

constexpr float kPlainFactors[] = {1, 0};
constexpr uintptr_t kAlignedStandIn = 256;

const abi::CublasMp& library() { return abi::Bound<abi::CublasMp>::get(); }

void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

Handle make_operation(int compute_type, const Attributes& attributes) {
  void* raw;
  OVERLAP_CALL(CublasMp, cublasMpMatmulDescriptorCreate, &raw, compute_type);
  Handle operation(raw, library().cublasMpMatmulDescriptorDestroy);
  for (const auto& [attribute, value] : attributes) {
    OVERLAP_CALL(CublasMp, cublasMpMatmulDescriptorSetAttribute, raw, attribute, &value.first,
                 value.second);
  }
  return operation;
}

}  // namespace

std::string new_nccl_id() {
  abi::UniqueId id;
  OVERLAP_CALL(Nccl, ncclGetUniqueId, &id);
  return {id.bytes, sizeof id.bytes};
}

MpSession::MpSession(int device, const std::string& nccl_id, int rank, int size)
    : device_(device), order_(device) {
  DeviceScope scope(device);
  abi::UniqueId id{};
  nccl_id.copy(id.bytes, sizeof id.bytes);
  OVERLAP_CALL(Nccl, ncclCommInitRank, &communicator_, size, id, rank);
  OVERLAP_CALL(CublasMp, cublasMpCreate, &handle_, nullptr);
  OVERLAP_CALL(CublasMp, cublasMpGridCreate, size, 1, abi::CUBLASMP_GRID_LAYOUT_COL_MAJOR,
               communicator_, &column_grid_);
  OVERLAP_CALL(CublasMp, cublasMpGridCreate, 1, size, abi::CUBLASMP_GRID_LAYOUT_ROW_MAJOR,
               communicator_, &row_grid_);
}

void MpSession::resize(size_t bytes, bool keep_old) {
  DeviceScope scope(device_);
  if (capacity_ > 0 && !keep_old) free_newest();
  capacity_ = 0;
  // Without registration on the output's grid, cuBLASMp silently stops overlapping.
  void* workspace;
  OVERLAP_CALL(CublasMp, cublasMpMalloc, column_grid_, &workspace, bytes);
  OVERLAP_CALL(CublasMp, cublasMpBufferRegister, row_grid_, workspace, bytes);
  workspaces_.push_back(workspace);
  capacity_ = bytes;
}

void MpSession::free_newest() {
  void* workspace = workspaces_.back();
  workspaces_.pop_back();
  OVERLAP_CALL(CublasMp, cublasMpBufferDeregister, row_grid_, workspace);
  OVERLAP_CALL(CublasMp, cublasMpFree, column_grid_, workspace);
}

void MpSession::all_gather(uintptr_t destination, uintptr_t source, size_t shard_bytes,
                           uintptr_t stream) {
  DeviceScope scope(device_);
  order_.enter(as_pointer(stream));
  OVERLAP_CALL(Nccl, ncclAllGather, as_pointer(source), as_pointer(destination), shard_bytes,
               abi::ncclUint8, communicator_, as_pointer(stream));
  order_.leave(as_pointer(stream));
}

void MpSession::close(bool keep_communicator) {
  DeviceScope scope(device_);
  while (!workspaces_.empty()) free_newest();
  capacity_ = 0;
  if (keep_communicator) return;
  OVERLAP_CALL(CublasMp, cublasMpGridDestroy, row_grid_);
  OVERLAP_CALL(CublasMp, cublasMpGridDestroy, column_grid_);
  OVERLAP_CALL(CublasMp, cublasMpDestroy, handle_);
  OVERLAP_CALL(Nccl, ncclCommDestroy, communicator_);
}

void MpSession::abort() {
  DeviceScope scope(device_);
  capacity_ = 0;
  OVERLAP_CALL(Nccl, ncclCommAbort, communicator_);
  // cublasMpFree is collective.
  for (void* workspace : std::exchange(workspaces_, {})) OVERLAP_CALL(Nccl, ncclMemFree, workspace);
  OVERLAP_CALL(CublasMp, cublasMpDestroy, handle_);
}

template <typename Function, typename... Rest>
int MpProduct::invoke(Function function, const float* factors, uintptr_t a, uintptr_t b,
                      uintptr_t d, Rest... rest) {
  return function(session_->handle_, operation_.get(), mnk_[0], mnk_[1], mnk_[2], factors,
                  as_pointer(a), 1, 1, layouts_[0].get(), as_pointer(b), 1, 1, layouts_[1].get(),
                  factors + 1, nullptr, 1, 1, layouts_[2].get(), as_pointer(d), 1, 1,
                  layouts_[2].get(), rest...);
}

MpProduct::MpProduct(std::shared_ptr<MpSession> session, int compute_type,
                     const Attributes& attributes, std::array<int64_t, 3> mnk,
                     const std::array<MpLayout, 3>& abd)
    : session_(std::move(session)), mnk_(mnk), operation_(make_operation(compute_type, attributes)) {
  DeviceScope scope(session_->device_);
  for (const MpLayout& layout : abd) {
    void* raw;
    OVERLAP_CALL(CublasMp, cublasMpMatrixDescriptorCreate, layout.rows, layout.columns,
                 layout.block_rows, layout.block_columns, 0, 0, layout.leading, layout.type,
                 layout.on_row_grid ? session_->row_grid_ : session_->column_grid_, &raw);
    layouts_.emplace_back(raw, library().cublasMpMatrixDescriptorDestroy);
  }
  size_t host_bytes = 0;
  library().check(invoke(library().cublasMpMatmul_bufferSize, kPlainFactors, kAlignedStandIn,
                         kAlignedStandIn, kAlignedStandIn, &device_bytes_, &host_bytes),
                  "cublasMpMatmul_bufferSize");
  host_workspace_.resize(host_bytes);
}

void MpProduct::run(uintptr_t a, uintptr_t b, uintptr_t d, uintptr_t device_factors,
                    const std::map<int, uintptr_t>& pointer_attributes, uintptr_t gathered,
                    size_t gathered_bytes, uintptr_t stream_address) {
  MpSession& session = *session_;
  if (session.capacity_ == 0 || session.capacity_ < device_bytes_) {
    throw LibraryError("the cuBLASMp workspace is closed or too small");
  }
  DeviceScope scope(session.device_);
  Stream stream = as_pointer(stream_address);
  for (const auto& [attribute, pointer] : pointer_attributes) {
    OVERLAP_CALL(CublasMp, cublasMpMatmulDescriptorSetAttribute, operation_.get(), attribute,
                 &pointer, sizeof pointer);
  }
  void* workspace = session.workspaces_.back();
  session.order_.enter(stream);
  OVERLAP_CALL(CublasMp, cublasMpSetStream, session.handle_, stream);
  auto factors = device_factors ? reinterpret_cast<const float*>(device_factors) : kPlainFactors;
  library().check(invoke(library().cublasMpMatmul, factors, a, b, d, workspace, device_bytes_,
                         static_cast<void*>(host_workspace_.data()), host_workspace_.size()),
                  "cublasMpMatmul");
  copy(gathered, reinterpret_cast<uintptr_t>(workspace), gathered_bytes, stream);
  session.order_.leave(stream);
}

}  // namespace overlap
