#include "cuda/cublaslt.h"

namespace overlap {
namespace {

constexpr uint64_t kWorkspaceLimit = 32 << 20;

const abi::CublasLt& library() { return abi::Bound<abi::CublasLt>::get(); }

void* handle_for(int device) {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  std::lock_guard lock(mutex);
  void*& handle = handles[device];
  if (!handle) OVERLAP_CALL(CublasLt, cublasLtCreate, &handle);
  return handle;
}

Handle make_operation(int compute_type, const Attributes& attributes) {
  void* raw;
  OVERLAP_CALL(CublasLt, cublasLtMatmulDescCreate, &raw, compute_type, abi::CUDA_R_32F);
  Handle operation(raw, library().cublasLtMatmulDescDestroy);
  for (const auto& [attribute, value] : attributes) {
    OVERLAP_CALL(CublasLt, cublasLtMatmulDescSetAttribute, raw, attribute, &value.first,
                 value.second);
  }
  return operation;
}

Handle make_layout(const LtLayout& layout) {
  void* raw;
  OVERLAP_CALL(CublasLt, cublasLtMatrixLayoutCreate, &raw, layout.type, layout.rows, layout.columns,
               layout.leading);
  Handle owned(raw, library().cublasLtMatrixLayoutDestroy);
  auto set = [&](int attribute, auto value) {
    OVERLAP_CALL(CublasLt, cublasLtMatrixLayoutSetAttribute, raw, attribute, &value, sizeof value);
  };
  if (layout.batch > 1) {
    set(abi::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, layout.batch);
    set(abi::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, layout.batch_stride);
  }
  return owned;
}

Handle make_preference(const std::array<LtLayout, 4>& abcd) {
  void* raw;
  OVERLAP_CALL(CublasLt, cublasLtMatmulPreferenceCreate, &raw);
  Handle owned(raw, library().cublasLtMatmulPreferenceDestroy);
  auto set = [&](int attribute, auto value) {
    OVERLAP_CALL(CublasLt, cublasLtMatmulPreferenceSetAttribute, raw, attribute, &value,
                 sizeof value);
  };
  set(abi::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceLimit);
  // The other split-k schemes round each partial sum to the output type.
  set(abi::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, abi::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, abcd[0].alignment);
  set(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, abcd[1].alignment);
  set(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, abcd[2].alignment);
  set(abi::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, abcd[3].alignment);
  return owned;
}

}  // namespace

LtProduct::LtProduct(int device, int compute_type, const Attributes& attributes,
                     const std::array<LtLayout, 4>& abcd)
    : operation_(make_operation(compute_type, attributes)) {
  DeviceScope scope(device);
  handle_ = handle_for(device);
  for (const LtLayout& layout : abcd) layouts_.push_back(make_layout(layout));
  int found = 0;
  OVERLAP_CALL(CublasLt, cublasLtMatmulAlgoGetHeuristic, handle_, operation_.get(),
               layouts_[0].get(), layouts_[1].get(), layouts_[2].get(), layouts_[3].get(),
               make_preference(abcd).get(), 1, &heuristic_, &found);
  if (found == 0) throw UnsupportedError("cuBLASLt has no kernel for this product");
}

void LtWork::enqueue(Stream stream, const Pointers& pointers) const {
  LtProduct& product = *product_;
  std::lock_guard lock(product.mutex_);
  for (const auto& [attribute, address] : pointer_attributes_) {
    void* pointer = address.pointer_in(pointers);
    OVERLAP_CALL(CublasLt, cublasLtMatmulDescSetAttribute, product.operation_.get(), attribute,
                 &pointer, sizeof pointer);
  }
  auto data = [&](int index) { return abcd_[index].pointer_in(pointers); };
  auto layout = [&](int index) { return product.layouts_[index].get(); };
  const Address* on_device = std::get_if<Address>(&factors_);
  const float* factors = on_device ? static_cast<float*>(on_device->pointer_in(pointers))
                                   : std::get<0>(factors_).data();
  OVERLAP_CALL(CublasLt, cublasLtMatmul, product.handle_, product.operation_.get(), factors,
               data(0), layout(0), data(1), layout(1), factors + 1, data(2), layout(2), data(3),
               layout(3), product.heuristic_.algo, workspace_.pointer_in(pointers),
               product.workspace_bytes(), stream);
}

}  // namespace overlap
