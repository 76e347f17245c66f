#include "gpt2/files.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <regex>
#include <stdexcept>

#include "common/epochs.hpp"
#include "lockstep/checkpoint/safetensors.hpp"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;

const std::string body_prefix = "transformer.";

const lockstep::stored_tensor* find(const lockstep::safetensors_contents& file, const std::string& name) {
  const auto found =
      std::find_if(file.tensors.begin(), file.tensors.end(), [&](const auto& each) { return each.name == name; });
  return found == file.tensors.end() ? nullptr : &*found;
}

std::string prefix_in(const lockstep::safetensors_contents& file) {
  return find(file, "wte.weight") != nullptr ? "" : body_prefix;
}

/// The defaults are transformers' own.
config parse_config(nlohmann::json json) {
  const auto setting = [&](const char* key, auto otherwise) {
    try {
      return json.contains(key) && !json[key].is_null() ? json[key].get<decltype(otherwise)>() : otherwise;
    } catch (const nlohmann::json::type_error&) {
      throw std::invalid_argument(std::string(key) + " cannot be " + json[key].dump());
    }
  };
  const auto size = [&](const char* key, std::int64_t otherwise) {
    const std::int64_t value = setting(key, otherwise);
    if (value < 1 || value > INT32_MAX)
      throw std::invalid_argument(std::string(key) + " cannot be " + json[key].dump());
    return value;
  };
  if (setting("model_type", std::string()) != "gpt2")
    throw std::invalid_argument("its model_type is not \"gpt2\"; this trainer knows only GPT-2");
  const std::string activation = setting("activation_function", std::string("gelu_new"));
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast" &&
      activation != "gelu")
    throw std::invalid_argument("its activation_function is " + nlohmann::json(activation).dump() +
                                "; this trainer knows only GELU");
  if (setting("add_cross_attention", false)) throw std::invalid_argument("this trainer has no cross-attention");

  config sizes;
  sizes.vocabulary = size("vocab_size", 50257);
  sizes.positions = size("n_positions", 1024);
  sizes.width = size("n_embd", 768);
  sizes.inner_width = size("n_inner", 4 * sizes.width);
  sizes.heads = size("n_head", 12);
  sizes.layers = size("n_layer", 12);
  sizes.epsilon = setting("layer_norm_epsilon", 1e-5);
  sizes.has_exact_gelu = activation == "gelu";
  sizes.scales_attention = setting("scale_attn_weights", true);
  sizes.scales_by_layer = setting("scale_attn_by_inverse_layer_idx", false);
  sizes.is_tied = setting("tie_word_embeddings", true);
  if (sizes.width % sizes.heads != 0) throw std::invalid_argument("n_head does not divide n_embd");

  // transformers would round the saved weights to the type that the first ones had.
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (json.contains(key)) json[key] = "float32";
  }
  sizes.json = json.dump(2) + '\n';
  return sizes;
}

/// Before the model is allocated, and so that no layer of the file is left out.
void require_fit(const config& sizes, const lockstep::safetensors_contents& file) {
  const std::string prefix = prefix_in(file);
  const auto require = [&](const std::string& name, std::int64_t rows, std::int64_t columns) {
    const lockstep::stored_tensor* const stored = find(file, prefix + name);
    if (stored != nullptr &&
        stored->shape == std::vector{static_cast<std::uint64_t>(rows), static_cast<std::uint64_t>(columns)})
      return;
    throw std::invalid_argument("it describes a " + name + " of " + std::to_string(rows) + " by " +
                                std::to_string(columns) +
                                ", which the weights beside it do not have; use the config.json that came with them");
  };
  require("wte.weight", sizes.vocabulary, sizes.width);
  require("wpe.weight", sizes.positions, sizes.width);
  require("h." + std::to_string(sizes.layers - 1) + ".mlp.c_fc.weight", sizes.width, sizes.inner_width);
  if (find(file, prefix + "h." + std::to_string(sizes.layers) + ".ln_1.weight") != nullptr)
    throw std::invalid_argument(
        "the weights beside it have more layers than its n_layer; use the config.json that came with them");
}

template <class Stored>
std::vector<std::int32_t> tokens_as(const std::string& path, std::size_t count, std::int64_t vocabulary) {
  std::vector<Stored> stored(count);
  lockstep::load_safetensors(path, {{"tokens", stored}});
  const auto bad = std::find_if(stored.begin(), stored.end(), [&](Stored token) {
    return static_cast<std::uint64_t>(token) >= static_cast<std::uint64_t>(vocabulary);
  });
  if (bad == stored.end()) return {stored.begin(), stored.end()};
  throw std::runtime_error("--data " + path + ": token " + std::to_string(bad - stored.begin()) + " is " +
                           std::to_string(*bad) + ", but the model's go from 0 to " + std::to_string(vocabulary - 1) +
                           "; use the model's own tokenizer, and a dtype that holds its ids");
}

}  // namespace

config read_config(const std::string& folder) {
  const fs::path path = fs::path(folder) / "config.json";
  if (!fs::is_regular_file(path)) {
    throw std::runtime_error(
        "--init " + folder +
        ": that is no folder with a config.json; download the model to one, as docs/libtorch-examples.md shows");
  }
  const lockstep::safetensors_contents file = lockstep::list_safetensors(folder);
  try {
    std::ifstream text(path);
    config sizes = parse_config(nlohmann::json::parse(text));
    require_fit(sizes, file);
    return sizes;
  } catch (const nlohmann::json::exception& failure) {
    throw std::runtime_error(path.string() + " is not JSON in UTF-8: " + failure.what());
  } catch (const std::invalid_argument& failure) {
    throw std::runtime_error(path.string() + ": " + failure.what());
  }
}

std::function<std::string(const std::string&)> stored_names(const std::string& folder) {
  return [prefix = prefix_in(lockstep::list_safetensors(folder))](const std::string& name) {
    return name.rfind(body_prefix, 0) == 0 ? prefix + name.substr(body_prefix.size()) : name;
  };
}

void read_weights(const std::string& folder, std::vector<lockstep::named_view> weights) {
  const auto stored_name = stored_names(folder);
  for (lockstep::named_view& each : weights) each.name = stored_name(each.name);
  trainer::options source;
  source.init = folder;
  trainer::load_weights(source, weights);
}

std::string start_folder(const std::string& folder) {
  fs::create_directory(folder);
  return fs::path(folder) / "model.safetensors";
}

void finish_folder(const std::string& folder, const config& sizes, const std::string& source) {
  const fs::path to = folder;
  // The parts of an earlier model would be read in place of this one.
  if (fs::remove(to / "model.safetensors.index.json")) {
    const std::regex part(R"(model-\d+-of-\d+\.safetensors)");
    for (const fs::directory_entry& entry : fs::directory_iterator(to)) {
      if (std::regex_match(entry.path().filename().string(), part)) fs::remove(entry);
    }
  }
  // By a new name: a file in Hugging Face's cache is a link to one that other folders share.
  const auto replace = [&](const char* name, const std::function<void(std::ofstream&)>& write) {
    const fs::path fresh = to / (std::string(name) + ".new");
    std::ofstream out(fresh, std::ios::binary);
    write(out);
    out.close();
    if (!out) throw std::runtime_error("--save " + folder + ": cannot write " + name);
    fs::rename(fresh, to / name);
  };
  replace("config.json", [&](std::ofstream& out) { out << sizes.json; });
  for (const char* name : {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json",
                           "merges.txt", "special_tokens_map.json", "added_tokens.json"}) {
    std::ifstream in(fs::path(source) / name, std::ios::binary);
    if (in.peek() != std::ifstream::traits_type::eof()) replace(name, [&](std::ofstream& out) { out << in.rdbuf(); });
  }
}

std::vector<std::int32_t> read_tokens(const std::string& path, std::int64_t vocabulary) {
  const std::string advice =
      "; it takes safetensors with one integer tensor, \"tokens\", as docs/libtorch-examples.md shows";
  lockstep::safetensors_contents file;
  try {
    file = lockstep::list_safetensors(path);
  } catch (const lockstep::error& failure) {
    throw std::runtime_error(std::string("--data: ") + failure.what() + advice);
  }
  const lockstep::stored_tensor* const stored = find(file, "tokens");
  if (stored == nullptr) throw std::runtime_error("--data " + path + " has no tokens" + advice);
  const std::uint64_t count =
      std::accumulate(stored->shape.begin(), stored->shape.end(), std::uint64_t{1}, std::multiplies());
  if (count > 1 && std::find(stored->shape.begin(), stored->shape.end(), count) == stored->shape.end())
    throw std::runtime_error("--data " + path +
                             " has several rows of tokens; join them, without their padding, into one");
  const std::map<std::string, decltype(&tokens_as<std::int64_t>)> readers{
      {"I64", tokens_as<std::int64_t>},  {"U64", tokens_as<std::uint64_t>}, {"I32", tokens_as<std::int32_t>},
      {"U32", tokens_as<std::uint32_t>}, {"I16", tokens_as<std::int16_t>},  {"U16", tokens_as<std::uint16_t>},
      {"I8", tokens_as<std::int8_t>},    {"U8", tokens_as<std::uint8_t>}};
  const auto reader = readers.find(stored->type);
  if (reader == readers.end()) throw std::runtime_error("--data " + path + " has tokens of " + stored->type + advice);
  return reader->second(path, count, vocabulary);
}

}  // namespace gpt2
