// A kernel library, loaded for good: a CUDA graph may outlive this object.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "bindings/tensor.h"
#include "params.h"

namespace ds_ops {

class Library {
 public:
  explicit Library(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    launch_ = reinterpret_cast<LaunchFunction>(dlsym(library, "ds_ops_launch"));
    scratch_bytes_ = reinterpret_cast<ScratchFunction>(dlsym(library, "ds_ops_scratch_bytes"));
    if (!launch_) throw std::runtime_error(path + " is not a ds_ops kernel library");
  }

  int64_t scratch_bytes(int multiprocessors) const { return scratch_bytes_ ? scratch_bytes_(multiprocessors) : 0; }

  // On the current stream of the input's device. False if the kernel declines the call.
  bool launch(Queue& params, const Tensor& input) const {
    params = {input.device(), input.current_stream()};
    // A launch blocks while the stream's queue is full.
    PyThreadState* const thread = PyEval_SaveThread();
    const char* error = launch_(&params);
    PyEval_RestoreThread(thread);
    if (error && *error) throw std::runtime_error(error);
    return !error;
  }

 private:
  LaunchFunction launch_;
  ScratchFunction scratch_bytes_;
};

}  // namespace ds_ops
