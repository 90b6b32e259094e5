#include "cuda/kernel.h"

#include "cuda/device.h"

namespace overlap {

// Triton appends pointers to global and profiling scratch, which our kernels do not use.
constexpr size_t kTritonScratchArguments = 2;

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

void Kernel::launch(Stream stream, Grid grid, std::vector<uint64_t> arguments) const {
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  arguments.resize(arguments.size() + kTritonScratchArguments);
  std::vector<void*> slots;
  slots.reserve(arguments.size());
  for (uint64_t& argument : arguments) slots.push_back(&argument);
  OVERLAP_CALL(Driver, cuLaunchKernel, function_, grid[0], grid[1], grid[2], threads_, 1, 1,
               shared_bytes_, stream, slots.data(), nullptr);
}

void KernelWork::enqueue(Stream stream, const Pointers& pointers) const {
  std::vector<uint64_t> values;
  values.reserve(arguments_.size() + kTritonScratchArguments);
  for (const Address& argument : arguments_) values.push_back(argument.in(pointers));
  kernel_.launch(stream, grid_, std::move(values));
}

}  // namespace overlap
