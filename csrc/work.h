// The pieces that a plan is made of. Python builds them once per shape; a call supplies pointers.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace overlap {

using Stream = void*;
using Pointers = std::vector<uintptr_t>;

// An offset from one of the call's pointers. Pointer 0 is always zero, for absolute values.
struct Address {
  size_t base = 0;
  int64_t offset = 0;

  uintptr_t in(const Pointers& pointers) const { return pointers.at(base) + offset; }
  void* pointer_in(const Pointers& pointers) const { return reinterpret_cast<void*>(in(pointers)); }
};

// One local step: a GEMM, a kernel, a copy or, on CPU, a callback.
class Work {
 public:
  virtual ~Work() = default;
  virtual void enqueue(Stream stream, const Pointers& pointers) const = 0;
};

using Works = std::vector<std::shared_ptr<Work>>;

inline void enqueue_all(const Works& works, Stream stream, const Pointers& pointers) {
  for (const auto& work : works) work->enqueue(stream, pointers);
}

}  // namespace overlap
