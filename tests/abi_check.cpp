// Compiles only if the extension's declarations agree with NVIDIA's headers.
#include "abi/cublaslt.h"
#include "abi/cublasmp.h"
#include "abi/driver.h"
#include "abi/nccl.h"

#include <cublasLt.h>
#include <cublasmp.h>
#include <cuda.h>
#include <nccl.h>

// A type as the calling convention sees it.
enum class Kind { kPointer, kInteger, kAggregate };
template <Kind, size_t>
struct Passed {};

template <typename T>
using PassedAs = Passed<std::is_pointer_v<T>                          ? Kind::kPointer
                        : std::is_integral_v<T> || std::is_enum_v<T> ? Kind::kInteger
                                                                      : Kind::kAggregate,
                        sizeof(T)>;

template <typename Function>
struct Convention;
template <typename Result, typename... Arguments>
struct Convention<Result(Arguments...)> {
  using type = PassedAs<Result>(PassedAs<Arguments>...);
};

#define CHECK_FUNCTION(name, ...) \
  static_assert(std::is_same_v<Convention<decltype(::name)>::type, Convention<__VA_ARGS__>::type>, #name);
#define CHECK_CONSTANT(name, value) static_assert(static_cast<int>(::name) == value, #name);
#define CHECK_LIBRARY(LIBRARY)                  \
  OVERLAP_##LIBRARY##_FUNCTIONS(CHECK_FUNCTION) \
  OVERLAP_##LIBRARY##_CONSTANTS(CHECK_CONSTANT)

CHECK_LIBRARY(DRIVER)
CHECK_LIBRARY(CUBLASLT)
CHECK_LIBRARY(NCCL)

// The product uses these only where the library that it finds is recent enough.
#if CUBLASMP_VERSION < 1200
constexpr int CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_POINTER_MODE =
    overlap::abi::CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_POINTER_MODE;
constexpr int CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_FAST_ACCUM =
    overlap::abi::CUBLASMP_MATMUL_DESCRIPTOR_ATTRIBUTE_FAST_ACCUM;
constexpr int CUBLASMP_POINTER_MODE_DEVICE = overlap::abi::CUBLASMP_POINTER_MODE_DEVICE;
#endif
#if CUBLASMP_VERSION < 1000
constexpr int CUBLASMP_MATMUL_ALGO_TYPE_FUSED = overlap::abi::CUBLASMP_MATMUL_ALGO_TYPE_FUSED;
#endif
CHECK_LIBRARY(CUBLASMP)

static_assert(sizeof(overlap::abi::Heuristic) == sizeof(cublasLtMatmulHeuristicResult_t));
static_assert(offsetof(overlap::abi::Heuristic, workspaceSize) ==
              offsetof(cublasLtMatmulHeuristicResult_t, workspaceSize));

#ifdef PLANT_MISTAKES
CHECK_FUNCTION(cuMemcpyAsync, int(uint64_t, uint64_t, int, void*))
CHECK_CONSTANT(CUDA_R_16BF, 2)
#endif
