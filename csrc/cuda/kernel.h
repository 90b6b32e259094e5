// Launches kernels that Python compiled with Triton.
#pragma once

#include <array>
#include <string>

#include "work.h"

namespace overlap {

using Grid = std::array<unsigned, 3>;

// Never unloaded, since a captured graph may outlive every plan that used it.
class Kernel {
 public:
  Kernel(int device, const std::string& cubin, const std::string& name, unsigned threads,
         unsigned shared_bytes);

  // Each argument fills the low bytes of one word.
  void launch(Stream stream, Grid grid, std::vector<uint64_t> arguments) const;

 private:
  void* function_;
  unsigned threads_, shared_bytes_;
};

class KernelWork : public Work {
 public:
  KernelWork(Kernel kernel, Grid grid, std::vector<Address> arguments)
      : kernel_(kernel), grid_(grid), arguments_(std::move(arguments)) {}

  void enqueue(Stream stream, const Pointers& pointers) const override;

 private:
  Kernel kernel_;
  Grid grid_;
  std::vector<Address> arguments_;
};

}  // namespace overlap
