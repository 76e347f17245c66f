// A text file as documents of unequal length.
#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "lockstep/lockstep.hpp"

namespace transformer {

struct corpus {
  std::vector<std::string> train;
  std::vector<std::string> valid;
};

/// Blank lines end a document. One longer than `context` bytes is cut into several, so that every byte is predicted
/// once. Every tenth is held out.
inline corpus read_corpus(const std::string& path, std::size_t context) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path + "; give --data a text file");
  corpus result;
  std::string document;
  const auto end_document = [&] {
    for (std::size_t begin = 0; begin < document.size(); begin += context) {
      const bool held_out = (result.train.size() + result.valid.size()) % 10 == 9;
      (held_out ? result.valid : result.train).push_back(document.substr(begin, context));
    }
    document.clear();
  };
  for (std::string line; std::getline(file, line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) {
      end_document();
    } else {
      document += line + '\n';
    }
  }
  if (file.bad()) throw std::runtime_error("cannot read " + path + "; give --data a text file");
  end_document();
  if (result.valid.empty()) {
    throw std::runtime_error(path + " has fewer than ten documents; separate them with blank lines");
  }
  return result;
}

/// Of the documents, in their order.
inline std::uint64_t digest_of(const corpus& text) {
  std::uint64_t digest = 0;
  for (const std::vector<std::string>* part : {&text.train, &text.valid}) {
    for (const std::string& document : *part) {
      for (const char byte : document)
        digest = lockstep::derive_seed(digest, static_cast<unsigned char>(byte), document.size());
    }
  }
  return digest;
}

inline std::vector<std::size_t> lengths_of(const std::vector<std::string>& documents) {
  std::vector<std::size_t> lengths;
  lengths.reserve(documents.size());
  for (const std::string& document : documents) lengths.push_back(document.size());
  return lengths;
}

}  // namespace transformer
