#pragma once

#include <cstddef>

#include "abi/library.h"

#define OVERLAP_NCCL_FUNCTIONS(X)                                          \
  X(ncclGetErrorString, const char*(int))                                  \
  X(ncclGetUniqueId, int(overlap::abi::UniqueId*))                         \
  X(ncclCommInitRank, int(void**, int, overlap::abi::UniqueId, int))       \
  X(ncclCommDestroy, int(void*))                                           \
  X(ncclCommAbort, int(void*))                                             \
  X(ncclMemFree, int(void*))                                               \
  X(ncclAllGather, int(const void*, void*, size_t, int, void*, void*))

#define OVERLAP_NCCL_CONSTANTS(X) X(ncclUint8, 1)

namespace overlap::abi {

OVERLAP_NCCL_CONSTANTS(OVERLAP_DEFINE_CONSTANT)

struct UniqueId {
  char bytes[128];
};

struct Nccl : Library {
  static constexpr const char* kName = "NCCL";
  using Library::Library;
  OVERLAP_NCCL_FUNCTIONS(OVERLAP_BIND_FUNCTION)

  void check(int status, const char* call) const {
    if (status != 0) throw LibraryError(std::string(call) + ": " + ncclGetErrorString(status));
  }
};

}  // namespace overlap::abi
