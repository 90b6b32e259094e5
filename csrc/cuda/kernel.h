// Launches kernels that Python compiled with Triton.
#pragma once

#include <array>
#include <map>
#include <string>

#include "work.h"

namespace overlap {

using Grid = std::array<unsigned, 3>;

// Where a device's tensor maps start. Hardware may touch the start of a large tensor for a tile that
// lies outside it, so this is real memory. It is never freed.
uintptr_t tensor_map_anchor(int device);

// Tells the tensor memory accelerator a layout that starts at the anchor. Dimensions are listed
// innermost first; `strides` are in bytes and leave that one out.
struct alignas(64) TensorMap {
  TensorMap(int device, int element_bytes, const std::vector<uint64_t>& sizes,
            const std::vector<uint64_t>& strides, const std::vector<uint32_t>& box, int swizzle);

  uint64_t opaque[16];
};

using TensorMaps = std::map<size_t, TensorMap>;

// Never unloaded, since a captured graph may outlive every plan that used it.
class Kernel {
 public:
  Kernel(int device, const std::string& cubin, const std::string& name, unsigned threads,
         unsigned shared_bytes);

  // Each argument fills the low bytes of one word, unless `maps` has one for its position.
  void launch(Stream stream, Grid grid, std::vector<uint64_t> arguments,
              const TensorMaps& maps = {}) const;

 private:
  void* function_;
  unsigned threads_, shared_bytes_;
};

class KernelWork : public Work {
 public:
  KernelWork(Kernel kernel, Grid grid, std::vector<Address> arguments, TensorMaps maps)
      : kernel_(kernel), grid_(grid), arguments_(std::move(arguments)), maps_(std::move(maps)) {}

  void enqueue(Stream stream, const Pointers& pointers) const override;

 private:
  Kernel kernel_;
  Grid grid_;
  std::vector<Address> arguments_;
  TensorMaps maps_;
};

}  // namespace overlap
