// A small ResNet and a small VGG for grey images of 28 by 28, in plain libtorch and with torchvision's names.
#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <cstdint>
#include <initializer_list>

namespace vision {

namespace nn = torch::nn;

inline constexpr std::int64_t classes = 10;

struct classifier : nn::Module {
  virtual torch::Tensor forward(const torch::Tensor& images) = 0;
};

/// Without a bias, which the batch-norm after it would remove.
inline nn::Conv2d convolution(std::int64_t in, std::int64_t out, std::int64_t size = 3, std::int64_t stride = 1) {
  return nn::Conv2d(nn::Conv2dOptions(in, out, size).stride(stride).padding(size / 2).bias(false));
}

struct residual_block : nn::Module {
  residual_block(std::int64_t in, std::int64_t out, std::int64_t stride)
      : conv1(register_module("conv1", convolution(in, out, 3, stride))),
        bn1(register_module("bn1", nn::BatchNorm2d(out))),
        conv2(register_module("conv2", convolution(out, out))),
        bn2(register_module("bn2", nn::BatchNorm2d(out))) {
    if (stride != 1)
      downsample = register_module("downsample", nn::Sequential(convolution(in, out, 1, stride), nn::BatchNorm2d(out)));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    return bn2(conv2(bn1(conv1(x)).relu_())).add_(downsample ? downsample->forward(x) : x).relu_();
  }

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  nn::Conv2d conv2;
  nn::BatchNorm2d bn2;
  nn::Sequential downsample{nullptr};
};

struct resnet final : classifier {
  torch::Tensor forward(const torch::Tensor& images) override {
    const torch::Tensor stem = bn1(conv1(images)).relu_();
    return fc(torch::adaptive_avg_pool2d(layer3->forward(layer2->forward(layer1->forward(stem))), {1, 1}).flatten(1));
  }

  nn::Conv2d conv1 = register_module("conv1", convolution(1, 16));
  nn::BatchNorm2d bn1 = register_module("bn1", nn::BatchNorm2d(16));
  nn::Sequential layer1 = register_module("layer1", nn::Sequential(residual_block(16, 16, 1)));
  nn::Sequential layer2 = register_module("layer2", nn::Sequential(residual_block(16, 32, 2)));
  nn::Sequential layer3 = register_module("layer3", nn::Sequential(residual_block(32, 64, 2)));
  nn::Linear fc = register_module("fc", nn::Linear(64, classes));
};

struct vgg final : classifier {
  vgg() {
    constexpr std::int64_t pool = 0;
    std::int64_t channels = 1;
    for (const std::int64_t width : std::initializer_list<std::int64_t>{32, pool, 64, 64, pool, 128, 128, pool}) {
      if (width == pool) {
        features->push_back(nn::MaxPool2d(2));
        continue;
      }
      features->extend(*nn::Sequential(convolution(channels, width), nn::BatchNorm2d(width), nn::ReLU(true)));
      channels = width;
    }
    head->extend(*nn::Sequential(nn::Linear(channels * 3 * 3, 256), nn::ReLU(true), nn::Linear(256, classes)));
  }

  torch::Tensor forward(const torch::Tensor& images) override {
    return head->forward(features->forward(images).flatten(1));
  }

  nn::Sequential features = register_module("features", nn::Sequential());
  nn::Sequential head = register_module("classifier", nn::Sequential());
};

}  // namespace vision
