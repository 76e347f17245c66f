// Names the files that people mistake for safetensors, by their first bytes.
#pragma once

#include <algorithm>
#include <string_view>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// What a file that begins so is, and what to do about it. Null if it is nothing known.
LOCKSTEP_DETAIL_COLD inline const char* describe_foreign_file(std::string_view start) noexcept {
  const auto begins = [&](std::string_view magic) { return start.substr(0, magic.size()) == magic; };
  if (begins("version https://git-lfs")) return "it is a Git LFS pointer; fetch the weights with git lfs pull";
  if (begins("PK\3\4")) return "it is a zip archive, as torch.save writes; use safetensors.torch.save_file";
  if (begins("\x80\2") || begins("\x80\3") || begins("\x80\4") || begins("\x80\5")) {
    return "it is a Python pickle, as older versions of torch.save write; use safetensors.torch.save_file";
  }
  if (begins("GGUF")) return "it is a GGUF file, as llama.cpp reads; get the model's safetensors files";
  if (begins("\x89HDF")) return "it is an HDF5 file, as Keras writes; get the model's safetensors files";
  if (begins("\x93NUMPY")) return "it is a NumPy array; use safetensors.numpy.save_file";
  if (begins("\x1f\x8b")) return "it is compressed; run gunzip on it";
  if (start.find('\0') != std::string_view::npos) return nullptr;
  start.remove_prefix(std::min(start.size(), start.find_first_not_of(" \t\r\n\xef\xbb\xbf")));
  if (begins("<")) return "it is an HTML page; download the file itself (on Hugging Face, from /resolve/, not /blob/)";
  if (begins("{")) return "it is JSON";
  return nullptr;
}

}  // namespace lockstep::detail
