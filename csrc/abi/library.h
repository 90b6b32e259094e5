// Run-time binding, so that the extension builds and imports without CUDA.
//
// Each header in this folder lists the functions and constants that we use from one library, with
// handles as void* and enums as int. tests/test_abi.py compiles the lists against NVIDIA's headers.
#pragma once

#include <dlfcn.h>

#include <string>
#include <type_traits>

#include "errors.h"

namespace overlap::abi {

// Finds a library among those that the process has loaded. Python locates and loads them, so we
// always share torch's copy.
class Library {
 public:
  explicit Library(const std::string& path) : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw LibraryError(dlerror());
  }

 protected:
  void* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw LibraryError(path_ + " lacks " + name + "; it is too old");
    return symbol;
  }

 private:
  std::string path_;
  void* handle_;
};

// The process-wide binding of one library.
template <typename Api>
class Bound {
 public:
  static void load(const std::string& path) {
    if (!api_) api_ = new Api(path);
  }

  static const Api& get() {
    if (!api_) throw LibraryError(std::string(Api::kName) + " has not been loaded");
    return *api_;
  }

 private:
  static inline const Api* api_ = nullptr;
};

}  // namespace overlap::abi

#define OVERLAP_BIND_FUNCTION(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = reinterpret_cast<std::add_pointer_t<__VA_ARGS__>>(find(#name));
#define OVERLAP_DEFINE_CONSTANT(name, value) inline constexpr int name = value;
#define OVERLAP_CALL(Api, name, ...) \
  abi::Bound<abi::Api>::get().check(abi::Bound<abi::Api>::get().name(__VA_ARGS__), #name)
