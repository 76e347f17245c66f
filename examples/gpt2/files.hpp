// Hugging Face's folder for a GPT-2, and the file of tokens. Each function throws what is wrong with its file.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/tensor.hpp"

namespace gpt2 {

struct config {
  std::int64_t vocabulary = 0;
  std::int64_t positions = 0;
  std::int64_t width = 0;
  std::int64_t inner_width = 0;
  std::int64_t heads = 0;
  std::int64_t layers = 0;
  double epsilon = 0;
  bool has_exact_gelu = false;
  bool scales_attention = true;
  bool scales_by_layer = false;
  bool is_tied = true;
  std::string json;  ///< For the folder that is saved.
};

/// Reads config.json, and checks that the folder's weights are of that size.
config read_config(const std::string& folder);

/// Gives the folder's name for each of the model's. They may lack "transformer.", as those of the first GPT-2 do.
std::function<std::string(const std::string&)> stored_names(const std::string& folder);

/// Fills host tensors.
void read_weights(const std::string& folder, std::vector<lockstep::named_view> weights);

/// Makes the folder, and returns the path for its weights.
std::string start_folder(const std::string& folder);

/// Adds the rest of what `from_pretrained` opens, with the tokenizer's files from `source` if it has them.
void finish_folder(const std::string& folder, const config& sizes, const std::string& source);

/// The tensor `tokens` of a safetensors file, of any integer dtype. Each is below `vocabulary`.
std::vector<std::int32_t> read_tokens(const std::string& path, std::int64_t vocabulary);

}  // namespace gpt2
