#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/library.h"

#define OVERLAP_DRIVER_FUNCTIONS(X)                                                             \
  X(cuGetErrorString, int(int, const char**))                                                   \
  X(cuDeviceGet, int(int*, int))                                                                \
  X(cuDevicePrimaryCtxRetain, int(void**, int))                                                 \
  X(cuCtxGetCurrent, int(void**))                                                               \
  X(cuCtxPushCurrent_v2, int(void*))                                                            \
  X(cuCtxPopCurrent_v2, int(void**))                                                            \
  X(cuCtxGetStreamPriorityRange, int(int*, int*))                                               \
  X(cuStreamCreateWithPriority, int(void**, unsigned, int))                                     \
  X(cuStreamDestroy_v2, int(void*))                                                             \
  X(cuStreamSynchronize, int(void*))                                                            \
  X(cuStreamWaitEvent, int(void*, void*, unsigned))                                             \
  X(cuStreamWriteValue32_v2, int(void*, uint64_t, uint32_t, unsigned))                          \
  X(cuStreamWaitValue32_v2, int(void*, uint64_t, uint32_t, unsigned))                           \
  X(cuStreamGetCaptureInfo_v3, int(void*, int*, uint64_t*, void**, void*, void*, size_t*))      \
  X(cuEventCreate, int(void**, unsigned))                                                       \
  X(cuEventDestroy_v2, int(void*))                                                              \
  X(cuEventRecordWithFlags, int(void*, void*, unsigned))                                        \
  X(cuThreadExchangeStreamCaptureMode, int(int*))                                               \
  X(cuMemAlloc_v2, int(uint64_t*, size_t))                                                      \
  X(cuMemcpyAsync, int(uint64_t, uint64_t, size_t, void*))                                      \
  X(cuTensorMapEncodeTiled, int(void*, int, uint32_t, void*, const uint64_t*, const uint64_t*,  \
                                const uint32_t*, const uint32_t*, int, int, int, int))          \
  X(cuModuleLoadData, int(void**, const void*))                                                 \
  X(cuModuleGetFunction, int(void**, void*, const char*))                                       \
  X(cuFuncSetAttribute, int(void*, int, int))                                                   \
  X(cuLaunchKernel, int(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
                        unsigned, void*, void**, void**))

#define OVERLAP_DRIVER_CONSTANTS(X)        \
  X(CU_STREAM_NON_BLOCKING, 1)             \
  X(CU_STREAM_CAPTURE_STATUS_NONE, 0)      \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)     \
  X(CU_STREAM_WAIT_VALUE_GEQ, 0)           \
  X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)      \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2) \
  X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)  \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)      \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)     \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)     \
  X(CU_EVENT_DISABLE_TIMING, 2)            \
  X(CU_EVENT_RECORD_EXTERNAL, 1)           \
  X(CU_EVENT_WAIT_EXTERNAL, 1)             \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)

namespace overlap::abi {

OVERLAP_DRIVER_CONSTANTS(OVERLAP_DEFINE_CONSTANT)

struct Driver : Library {
  static constexpr const char* kName = "the CUDA driver";
  using Library::Library;
  OVERLAP_DRIVER_FUNCTIONS(OVERLAP_BIND_FUNCTION)

  void check(int status, const char* call) const {
    if (status == 0) return;
    const char* text = nullptr;
    cuGetErrorString(status, &text);
    throw LibraryError(std::string(call) + ": " + (text ? text : "unknown CUDA error"));
  }
};

}  // namespace overlap::abi
