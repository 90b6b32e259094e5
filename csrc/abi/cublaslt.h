#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/library.h"

#define OVERLAP_CUBLASLT_FUNCTIONS(X)                                                            \
  X(cublasLtGetStatusString, const char*(int))                                                   \
  X(cublasLtCreate, int(void**))                                                                 \
  X(cublasLtMatmulDescCreate, int(void**, int, int))                                             \
  X(cublasLtMatmulDescDestroy, int(void*))                                                       \
  X(cublasLtMatmulDescSetAttribute, int(void*, int, const void*, size_t))                        \
  X(cublasLtMatrixLayoutCreate, int(void**, int, uint64_t, uint64_t, int64_t))                   \
  X(cublasLtMatrixLayoutDestroy, int(void*))                                                     \
  X(cublasLtMatrixLayoutSetAttribute, int(void*, int, const void*, size_t))                      \
  X(cublasLtMatmulPreferenceCreate, int(void**))                                                 \
  X(cublasLtMatmulPreferenceDestroy, int(void*))                                                 \
  X(cublasLtMatmulPreferenceSetAttribute, int(void*, int, const void*, size_t))                  \
  X(cublasLtMatmulAlgoGetHeuristic,                                                              \
    int(void*, void*, void*, void*, void*, void*, void*, int, void*, int*))                      \
  X(cublasLtMatmul, int(void*, void*, const void*, const void*, void*, const void*, void*,       \
                        const void*, const void*, void*, void*, void*, const void*, void*,       \
                        size_t, void*))

#define OVERLAP_CUBLASLT_CONSTANTS(X)                 \
  X(CUDA_R_32F, 0)                                    \
  X(CUDA_R_16F, 2)                                    \
  X(CUDA_R_16BF, 14)                                  \
  X(CUDA_R_8F_E4M3, 28)                               \
  X(CUDA_R_8F_E5M2, 29)                               \
  X(CUBLAS_STATUS_NOT_SUPPORTED, 15)                  \
  X(CUBLAS_OP_N, 0)                                   \
  X(CUBLAS_OP_T, 1)                                   \
  X(CUBLAS_COMPUTE_32F, 68)                           \
  X(CUBLAS_COMPUTE_32F_FAST_TF32, 77)                 \
  X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)            \
  X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)   \
  X(CUBLASLT_MATMUL_DESC_POINTER_MODE, 2)             \
  X(CUBLASLT_MATMUL_DESC_TRANSA, 3)                   \
  X(CUBLASLT_MATMUL_DESC_TRANSB, 4)                   \
  X(CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                 \
  X(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)             \
  X(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 17)         \
  X(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 18)         \
  X(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, 20)         \
  X(CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, 21)          \
  X(CUBLASLT_MATMUL_DESC_FAST_ACCUM, 25)              \
  X(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 26)          \
  X(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, 31)            \
  X(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, 32)            \
  X(CUBLASLT_POINTER_MODE_DEVICE, 1)                  \
  X(CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0, 2)      \
  X(CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, 3)    \
  X(CUBLASLT_EPILOGUE_BIAS, 4)                        \
  X(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)        \
  X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)      \
  X(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)    \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)    \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)    \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)    \
  X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

namespace overlap::abi {

OVERLAP_CUBLASLT_CONSTANTS(OVERLAP_DEFINE_CONSTANT)

struct Heuristic {
  uint64_t algo[8];
  size_t workspaceSize;
  int state;
  float wavesCount;
  int reserved[4];
};

struct CublasLt : Library {
  static constexpr const char* kName = "cuBLASLt";
  using Library::Library;
  OVERLAP_CUBLASLT_FUNCTIONS(OVERLAP_BIND_FUNCTION)

  void check(int status, const char* call) const {
    if (status == 0) return;
    std::string message = std::string(call) + ": " + cublasLtGetStatusString(status);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) throw UnsupportedError(message);
    throw LibraryError(message);
  }
};

}  // namespace overlap::abi
