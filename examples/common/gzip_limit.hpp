// Tells a gzip bomb from data. Real ratings and images shrink to no less than a tenth or so.
#pragma once

#include <zlib.h>

#include <string>

namespace trainer {

inline constexpr z_off_t max_gzip_ratio = 200;

/// Whether what has been read so far is past the limit. The first 8 MiB are free.
inline bool unpacks_too_far(gzFile file) {
  const z_off_t packed = gzoffset(file);  // negative for a pipe
  return packed >= 0 && gztell(file) > (8 << 20) + max_gzip_ratio * packed;
}

inline std::string gzip_refusal() {
  return "unpacks to more than the limit of " + std::to_string(max_gzip_ratio) +
         " times its size; if it is meant to, run gunzip on it";
}

}  // namespace trainer
