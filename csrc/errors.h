#pragma once

#include <stdexcept>

namespace overlap {

// A CUDA library is missing or refused a call. Python sees overlap.LibraryError.
struct LibraryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The library works but cannot run this configuration. Python sees overlap.UnsupportedError.
struct UnsupportedError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace overlap
