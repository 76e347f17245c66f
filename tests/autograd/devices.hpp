// The devices that the autograd's tests run on. Its CUDA device runs on the stand-ins, or on a real GPU.
#pragma once

#include <doctest/doctest.h>

#include <functional>

#include "autograd/device.hpp"

namespace test {

inline void on_each_device(const std::function<void(autograd::device&)>& body) {
  for (const auto make : {autograd::make_host_device, autograd::make_cuda_device}) {
    for (const autograd::products choice : {autograd::products::blas_if_built, autograd::products::plain_loops}) {
      const auto where = make(choice);
      CAPTURE(where->is_gpu());
      CAPTURE(static_cast<int>(choice));
      body(*where);
    }
  }
}

}  // namespace test
