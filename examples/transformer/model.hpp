// A small causal transformer over bytes, in plain libtorch.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace transformer {

constexpr std::int64_t start_token = 256;
constexpr std::int64_t vocabulary = 257;
constexpr std::int64_t padding_target = -1;
constexpr std::int64_t head_width = 16;

class block : public torch::nn::Module {
 public:
  explicit block(std::int64_t width)
      : attention_norm_(register_module("attention_norm", torch::nn::LayerNorm(std::vector{width}))),
        query_key_value_(register_module("query_key_value", torch::nn::Linear(width, 3 * width))),
        mix_(register_module("mix", torch::nn::Linear(width, width))),
        mlp_norm_(register_module("mlp_norm", torch::nn::LayerNorm(std::vector{width}))),
        widen_(register_module("widen", torch::nn::Linear(width, 4 * width))),
        narrow_(register_module("narrow", torch::nn::Linear(4 * width, width))) {}

  /// Padding is on the right, where the causal mask already hides it from every real token.
  torch::Tensor forward(torch::Tensor x) {
    const torch::Tensor heads =
        query_key_value_(attention_norm_(x)).view({x.size(0), x.size(1), 3, -1, head_width}).permute({2, 0, 3, 1, 4});
    const torch::Tensor attended =
        torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    x = x + mix_(attended.transpose(1, 2).flatten(2));
    return x + narrow_(torch::gelu(widen_(mlp_norm_(x))));
  }

 private:
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear query_key_value_, mix_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear widen_, narrow_;
};

class language_model : public torch::nn::Module {
 public:
  language_model(std::int64_t context, std::int64_t width, int layers)
      : tokens_(register_parameter("tokens", 0.02 * torch::randn({vocabulary, width}))),
        positions_(register_parameter("positions", 0.02 * torch::randn({context, width}))),
        norm_(register_module("norm", torch::nn::LayerNorm(std::vector{width}))) {
    for (int i = 0; i < layers; ++i) {
      blocks_.push_back(register_module("block" + std::to_string(i), std::make_shared<block>(width)));
    }
    // The output layer is the embedding, as a second parameter with the same memory.
    head_ = register_parameter("head", tokens_);
  }

  /// The cross-entropy summed over the real tokens of `targets`, which is [documents, length].
  torch::Tensor summed_loss(const torch::Tensor& targets) {
    const torch::Tensor inputs = torch::constant_pad_nd(targets.clamp_min(0), {1, -1}, start_token);
    torch::Tensor x = torch::embedding(tokens_, inputs) + positions_.narrow(0, 0, targets.size(1));
    for (const auto& layer : blocks_) x = layer->forward(x);
    const torch::Tensor logits = torch::linear(norm_(x), head_);
    return torch::cross_entropy_loss(logits.flatten(0, 1), targets.flatten(), {}, at::Reduction::Sum, padding_target);
  }

 private:
  torch::Tensor tokens_, positions_, head_;
  torch::nn::LayerNorm norm_;
  std::vector<std::shared_ptr<block>> blocks_;
};

}  // namespace transformer
