// Reads torch tensors and streams through torch's DLPack exchange API. It costs no more at run time than at::Tensor,
// and spares the build torch's C++ headers, which would take most of a cold import.
#pragma once

#include <ATen/dlpack.h>

#include "bindings/python.h"

namespace ds_ops {

class Tensor {
 public:
  static void connect_to_torch() {
    const py::object capsule = py::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api_) throw py::error_already_set();
  }

  // None gives null data and no axes. The view lasts as long as `object`.
  explicit Tensor(py::handle object) {
    if (!object.is_none() && api_->dltensor_from_py_object_no_sync(object.ptr(), &view_)) throw py::error_already_set();
  }

  void* data() const { return static_cast<char*>(view_.data) + view_.byte_offset; }
  int axes() const { return view_.ndim; }
  int64_t size(int axis) const { return axis < view_.ndim ? view_.shape[axis] : 0; }
  // 0 on an axis of size 1, which then broadcasts.
  int64_t stride(int axis) const { return size(axis) > 1 ? view_.strides[axis] : 0; }
  int element_bytes() const { return view_.dtype.bits / 8; }
  int device() const { return view_.device.device_id; }

  bool is_beside(const Tensor& other) const {
    return view_.device.device_type == other.view_.device.device_type && device() == other.device();
  }

  bool has_kind_of(const Tensor& other) const {
    return view_.dtype.code == other.view_.dtype.code && view_.dtype.bits == other.view_.dtype.bits && is_beside(other);
  }

  void* current_stream() const {
    if (view_.device.device_type != kDLCUDA) throw py::value_error("a kernel needs CUDA tensors");
    void* stream = nullptr;
    if (api_->current_work_stream(kDLCUDA, device(), &stream)) throw py::error_already_set();
    return stream;
  }

 private:
  static inline const DLPackExchangeAPI* api_ = nullptr;
  DLTensor view_{};
};

}  // namespace ds_ops
