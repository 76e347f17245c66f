// A tensor that has memory only while some is lent to it.
#pragma once

#include <ATen/ATen.h>

#include <cstddef>
#include <string>
#include <utility>

namespace lockstep::detail {

/// The storage stays the same object, so views of the tensor, and those that autograd has saved, follow each loan.
/// Between loans it has its shape, and libtorch throws `excuse` at whatever would touch an element.
class hollow_tensor {
 public:
  hollow_tensor() = default;

  hollow_tensor(at::IntArrayRef shape, at::ScalarType type, at::Device device, std::string excuse)
      : excuse_(std::move(excuse)) {
    const auto bytes = static_cast<std::size_t>(c10::multiply_integers(shape)) * c10::elementSize(type);
    c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, at::DataPtr(nullptr, device));
    const c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, device));
    tensor_ = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(type));
    tensor_.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
    take_back();
  }

  const at::Tensor& tensor() const noexcept { return tensor_; }

  bool is_behind(const at::Tensor& other) const { return other.storage().unsafeGetStorageImpl() == &storage(); }

  void lend(void* memory) const {
    storage().clear_data_ptr_access_error_msg_();
    storage().set_data_ptr_noswap(at::DataPtr(memory, tensor_.device()));
  }

  void take_back() const {
    storage().set_data_ptr_noswap(at::DataPtr(nullptr, tensor_.device()));
    storage().release_data_and_set_meta_custom_data_ptr_error_msg_(excuse_);
  }

 private:
  c10::StorageImpl& storage() const { return *tensor_.storage().unsafeGetStorageImpl(); }

  at::Tensor tensor_;
  std::string excuse_;
};

}  // namespace lockstep::detail
