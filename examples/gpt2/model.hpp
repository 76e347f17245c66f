// GPT-2 without dropout, in plain libtorch, with the names and layouts of Hugging Face's weights.
#pragma once

#include <torch/nn/module.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gpt2/files.hpp"

namespace gpt2 {

/// A weight and perhaps a bias, to be filled from a file.
struct weights : torch::nn::Module {
  explicit weights(torch::IntArrayRef shape, bool has_bias = true)
      : weight(register_parameter("weight", torch::zeros(shape))) {
    if (has_bias) bias = register_parameter("bias", torch::zeros(shape.back()));
  }

  /// GPT-2 keeps its matrices as [in, out], the transpose of a Linear's.
  torch::Tensor project(const torch::Tensor& x) const { return torch::addmm(bias, x, weight); }
  torch::Tensor normalise(const torch::Tensor& x, double epsilon) const {
    return torch::layer_norm(x, weight.sizes(), weight, bias, epsilon);
  }

  torch::Tensor weight;
  torch::Tensor bias;
};

inline std::shared_ptr<torch::nn::Module> add_group(torch::nn::Module& parent, const std::string& name) {
  return parent.register_module(name, std::make_shared<torch::nn::Module>());
}

inline std::shared_ptr<weights> add_weights(torch::nn::Module& parent, const std::string& name,
                                            torch::IntArrayRef shape, bool has_bias = true) {
  return parent.register_module(name, std::make_shared<weights>(shape, has_bias));
}

class block : public torch::nn::Module {
 public:
  block(const config& sizes, std::int64_t layer) : sizes_(sizes) {
    if (sizes.scales_attention)
      scale_ /= std::sqrt(static_cast<double>(sizes.width) / static_cast<double>(sizes.heads));
    if (sizes.scales_by_layer) scale_ /= static_cast<double>(layer + 1);
    ln_1_ = add_weights(*this, "ln_1", sizes.width);
    const auto attn = add_group(*this, "attn");
    query_key_value_ = add_weights(*attn, "c_attn", {sizes.width, 3 * sizes.width});
    mix_ = add_weights(*attn, "c_proj", {sizes.width, sizes.width});
    ln_2_ = add_weights(*this, "ln_2", sizes.width);
    const auto mlp = add_group(*this, "mlp");
    widen_ = add_weights(*mlp, "c_fc", {sizes.width, sizes.inner_width});
    narrow_ = add_weights(*mlp, "c_proj", {sizes.inner_width, sizes.width});
  }

  /// `x` has a row for each token of some blocks of this length.
  torch::Tensor forward(torch::Tensor x, std::int64_t length) const {
    const std::vector<torch::Tensor> heads =
        query_key_value_->project(ln_1_->normalise(x, sizes_.epsilon))
            .view({x.size(0) / length, length, 3, sizes_.heads, sizes_.width / sizes_.heads})
            .unbind(2);
    // The fused kernels of a GPU may refuse a rank that has no samples.
    const torch::Tensor attended = x.size(0) == 0 ? heads[2].transpose(1, 2)
                                                  : torch::scaled_dot_product_attention(
                                                        heads[0].transpose(1, 2), heads[1].transpose(1, 2),
                                                        heads[2].transpose(1, 2), {}, 0, /*is_causal=*/true, scale_);
    x = x + mix_->project(attended.transpose(1, 2).reshape(x.sizes()));
    const torch::Tensor wide = widen_->project(ln_2_->normalise(x, sizes_.epsilon));
    return x + narrow_->project(torch::gelu(wide, sizes_.has_exact_gelu ? "none" : "tanh"));
  }

 private:
  config sizes_;
  double scale_ = 1;
  std::shared_ptr<weights> ln_1_, query_key_value_, mix_, ln_2_, widen_, narrow_;
};

/// Where a trainer that shards the weights steps in. The units are the blocks, and the model for all the rest.
struct unit_hooks {
  using forward = std::function<torch::Tensor()>;

  std::function<void(const torch::nn::Module&)> add = [](const torch::nn::Module& /*unit*/) {};
  std::function<torch::Tensor(const torch::nn::Module&, const forward&)> run =
      [](const torch::nn::Module& /*unit*/, const forward& compute) { return compute(); };
};

class language_model : public torch::nn::Module {
 public:
  explicit language_model(const config& sizes, unit_hooks units = {})
      : epsilon_(sizes.epsilon), units_(std::move(units)) {
    const auto body = add_group(*this, "transformer");
    head_ = tokens_ = add_weights(*body, "wte", {sizes.vocabulary, sizes.width}, false);
    positions_ = add_weights(*body, "wpe", {sizes.positions, sizes.width}, false);
    const auto layers = add_group(*body, "h");
    for (std::int64_t i = 0; i < sizes.layers; ++i) {
      blocks_.push_back(layers->register_module(std::to_string(i), std::make_shared<block>(sizes, i)));
      units_.add(*blocks_.back());
    }
    ln_f_ = add_weights(*body, "ln_f", sizes.width);
    if (!sizes.is_tied) head_ = add_weights(*this, "lm_head", {sizes.vocabulary, sizes.width}, false);
  }

  /// The mean cross-entropy of each token given those before it. `text` is [blocks, length + 1].
  torch::Tensor loss(const torch::Tensor& text) const {
    return units_.run(*this, [&] { return compute_loss(text); });
  }

 private:
  torch::Tensor compute_loss(const torch::Tensor& text) const {
    const std::int64_t length = text.size(1) - 1;
    torch::Tensor x =
        torch::embedding(tokens_->weight, text.narrow(1, 0, length)) + positions_->weight.narrow(0, 0, length);
    x = x.flatten(0, 1);
    for (const auto& layer : blocks_) x = units_.run(*layer, [&] { return layer->forward(x, length); });
    return torch::cross_entropy_loss(torch::linear(ln_f_->normalise(x, epsilon_), head_->weight),
                                     text.narrow(1, 1, length).flatten());
  }

  double epsilon_;
  unit_hooks units_;
  std::shared_ptr<weights> tokens_, positions_, ln_f_, head_;
  std::vector<std::shared_ptr<block>> blocks_;
};

}  // namespace gpt2
