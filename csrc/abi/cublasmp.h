#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/library.h"

// handle, descriptor, m, n, k, alpha, A, B, beta, C, D; each matrix is pointer, row, column, layout.
#define OVERLAP_MATMUL_ARGUMENTS                                                                  \
  void*, void*, int64_t, int64_t, int64_t, const void*, const void*, int64_t, int64_t, void*,     \
      const void*, int64_t, int64_t, void*, const void*, const void*, int64_t, int64_t, void*,    \
      void*, int64_t, int64_t, void*

#define OVERLAP_CUBLASMP_FUNCTIONS(X)                                                             \
  X(cublasMpGetStatusString, const char*(int))                                                    \
  X(cublasMpCreate, int(void**, void*))                                                           \
  X(cublasMpDestroy, int(void*))                                                                  \
  X(cublasMpSetStream, int(void*, void*))                                                         \
  X(cublasMpGridCreate, int(int64_t, int64_t, int, void*, void**))                                \
  X(cublasMpGridDestroy, int(void*))                                                              \
  X(cublasMpMalloc, int(void*, void**, size_t))                                                   \
  X(cublasMpFree, int(void*, void*))                                                              \
  X(cublasMpBufferRegister, int(void*, void*, size_t))                                            \
  X(cublasMpBufferDeregister, int(void*, void*))                                                  \
  X(cublasMpMatrixDescriptorCreate,                                                               \
    int(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int, void*, void**))       \
  X(cublasMpMatrixDescriptorDestroy, int(void*))                                                  \
  X(cublasMpMatmulDescriptorCreate, int(void**, int))                                             \
  X(cublasMpMatmulDescriptorDestroy, int(void*))                                                  \
  X(cublasMpMatmulDescriptorSetAttribute, int(void*, int, const void*, size_t))                   \
  X(cublasMpMatmul_bufferSize, int(OVERLAP_MATMUL_ARGUMENTS, size_t*, size_t*))                   \
  X(cublasMpMatmul, int(OVERLAP_MATMUL_ARGUMENTS, void*, size_t, void*, size_t))

#define OVERLAP_CUBLASMP_CONSTANTS(X)                            \
  X(CUBLASMP_STATUS_NOT_SUPPORTED, 7)                            \
  X(CUBLASMP_GRID_LAYOUT_COL_MAJOR, 0)                           \
  X(CUBLASMP_GRID_LAYOUT_ROW_MAJOR, 1)                           \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_TRANSA, 0)              \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_TRANSB, 1)              \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_ALGO_TYPE, 3)           \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_EPILOGUE, 5)            \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_BIAS_POINTER, 6)        \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_BIAS_DATA_TYPE, 8)      \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_A_SCALE_POINTER, 16)    \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_A_SCALE_MODE, 17)       \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_B_SCALE_POINTER, 18)    \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_B_SCALE_MODE, 19)       \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_COMMUNICATION_TYPE, 27) \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_POINTER_MODE, 29)       \
  X(CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_FAST_ACCUM, 30)         \
  X(CUBLASMP_POINTER_MODE_DEVICE, 1)                             \
  X(CUBLASMP_MATMUL_MATRIX_SCALE_VEC32_UE8M0, 2)                 \
  X(CUBLASMP_MATMUL_EPILOGUE_ALLREDUCE, 1)                       \
  X(CUBLASMP_MATMUL_EPILOGUE_BIAS, 4)                            \
  X(CUBLASMP_MATMUL_ALGO_TYPE_DEFAULT, 0)                        \
  X(CUBLASMP_MATMUL_ALGO_TYPE_SPLIT_P2P, 1)                      \
  X(CUBLASMP_MATMUL_ALGO_TYPE_SPLIT_MULTICAST, 2)                \
  X(CUBLASMP_MATMUL_ALGO_TYPE_NO_OVERLAP, 5)                     \
  X(CUBLASMP_MATMUL_ALGO_TYPE_FUSED, 6)

namespace overlap::abi {

OVERLAP_CUBLASMP_CONSTANTS(OVERLAP_DEFINE_CONSTANT)

struct CublasMp : Library {
  static constexpr const char* kName = "cuBLASMp";
  using Library::Library;
  OVERLAP_CUBLASMP_FUNCTIONS(OVERLAP_BIND_FUNCTION)

  void check(int status, const char* call) const {
    if (status == 0) return;
    std::string message = std::string(call) + ": " + cublasMpGetStatusString(status);
    if (status == CUBLASMP_STATUS_NOT_SUPPORTED) throw UnsupportedError(message);
    throw LibraryError(message);
  }
};

}  // namespace overlap::abi
