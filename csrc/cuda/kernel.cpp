#include "cuda/kernel.h"

#include <stdexcept>

#include "cuda/device.h"

namespace overlap {

// Triton appends pointers to global and profiling scratch, which our kernels do not use.
constexpr size_t kTritonScratchArguments = 2;

constexpr size_t kAnchorBytes = 256 * 1024;

uintptr_t tensor_map_anchor(int device) {
  static std::map<int, uint64_t> anchors;  // Only plans ask, and they hold the GIL.
  uint64_t& anchor = anchors[device];
  if (anchor) return anchor;
  DeviceScope scope(device);
  // A call may first be planned while a graph is captured.
  int mode = abi::CU_STREAM_CAPTURE_MODE_RELAXED;
  const abi::Driver& driver = abi::Bound<abi::Driver>::get();
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  int status = driver.cuMemAlloc_v2(&anchor, kAnchorBytes);
  driver.cuThreadExchangeStreamCaptureMode(&mode);
  driver.check(status, "cuMemAlloc");
  return anchor;
}

TensorMap::TensorMap(int device, int element_bytes, const std::vector<uint64_t>& sizes,
                     const std::vector<uint64_t>& strides, const std::vector<uint32_t>& box,
                     int swizzle) {
  if (box.size() != sizes.size() || strides.size() + 1 != sizes.size()) {
    throw std::invalid_argument("malformed tensor map");
  }
  DeviceScope scope(device);
  // Loads and stores only move elements, so their size is all that matters.
  int type = element_bytes == 1   ? abi::CU_TENSOR_MAP_DATA_TYPE_UINT8
             : element_bytes == 2 ? abi::CU_TENSOR_MAP_DATA_TYPE_UINT16
                                  : abi::CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const std::vector<uint32_t> every_element(sizes.size(), 1);
  OVERLAP_CALL(Driver, cuTensorMapEncodeTiled, opaque, type, sizes.size(),
               reinterpret_cast<void*>(tensor_map_anchor(device)), sizes.data(), strides.data(),
               box.data(), every_element.data(), abi::CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
               abi::CU_TENSOR_MAP_L2_PROMOTION_L2_128B, abi::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

Kernel::Kernel(int device, const std::string& cubin, const std::string& name, unsigned threads,
               unsigned shared_bytes)
    : threads_(threads), shared_bytes_(shared_bytes) {
  DeviceScope scope(device);
  void* module;
  OVERLAP_CALL(Driver, cuModuleLoadData, &module, cubin.data());
  OVERLAP_CALL(Driver, cuModuleGetFunction, &function_, module, name.c_str());
  OVERLAP_CALL(Driver, cuFuncSetAttribute, function_,
               abi::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
}

void Kernel::launch(Stream stream, Grid grid, std::vector<uint64_t> arguments,
                    const TensorMaps& maps) const {
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  arguments.resize(arguments.size() + kTritonScratchArguments);
  std::vector<void*> slots;
  slots.reserve(arguments.size());
  for (uint64_t& argument : arguments) slots.push_back(&argument);
  for (const auto& [position, map] : maps) slots.at(position) = const_cast<TensorMap*>(&map);
  OVERLAP_CALL(Driver, cuLaunchKernel, function_, grid[0], grid[1], grid[2], threads_, 1, 1,
               shared_bytes_, stream, slots.data(), nullptr);
}

void KernelWork::enqueue(Stream stream, const Pointers& pointers) const {
  std::vector<uint64_t> values;
  values.reserve(arguments_.size() + kTritonScratchArguments);
  for (const Address& argument : arguments_) values.push_back(argument.in(pointers));
  kernel_.launch(stream, grid_, std::move(values), maps_);
}

}  // namespace overlap
