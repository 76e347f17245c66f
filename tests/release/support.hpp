// The tests of this folder hold later versions to what release 13832a7 promised in its docs/reference.md: a program
// written against it keeps working, and what it stored opens. They pass against that release, and are not to be
// edited to suit a change. So they use only the names and headers of that page, nothing from the other tests' support,
// and no message's wording.
#pragma once

#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "lockstep/lockstep.hpp"

namespace release {

using floats = std::vector<float>;
using rank_body = std::function<void(lockstep::job&)>;

struct command_line {
  std::string program = "release";
  std::array<char*, 2> words{program.data(), nullptr};
};

inline int status_on_ranks(int ranks, const rank_body& body) {
  lockstep::job_options options;
  options.ranks = ranks;
  options.threads = true;
  options.quiet = true;
  command_line line;
  return lockstep::run(1, line.words.data(), options, body);
}

inline void on_ranks(int ranks, const rank_body& body) { CHECK(status_on_ranks(ranks, body) == 0); }

inline std::optional<lockstep::error_kind> kind_thrown_by(const std::function<void()>& call) {
  try {
    call();
  } catch (const lockstep::error& failure) {
    return failure.kind();
  }
  return std::nullopt;
}

class scratch_folder {
 public:
  scratch_folder() : path_((std::filesystem::temp_directory_path() / "lockstep-release-XXXXXX").string()) {
    if (::mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// Make one only while no rank is running.
class scoped_variable {
 public:
  scoped_variable(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    ::setenv(name, value.c_str(), 1);
  }
  scoped_variable(const scoped_variable&) = delete;
  scoped_variable& operator=(const scoped_variable&) = delete;
  ~scoped_variable() { before_ ? ::setenv(name_, before_->c_str(), 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

struct host_memory {
  static constexpr lockstep::memory_kind kind = lockstep::memory_kind::host;
  static void* allocate(std::size_t bytes) { return ::operator new(bytes); }
  static void free(void* data) { ::operator delete(data); }
  static void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
};

template <class Memory, class T>
std::vector<T> read(const void* data, std::size_t size) {
  std::vector<T> values(size);
  if (size != 0) Memory::copy(values.data(), data, size * sizeof(T));
  return values;
}

/// A user's tensor type.
template <class Memory, class T = float>
class buffer {
 public:
  explicit buffer(const std::vector<T>& values)
      : data_(static_cast<T*>(Memory::allocate(std::max<std::size_t>(1, values.size()) * sizeof(T)))),
        size_(values.size()) {
    set(values);
  }
  buffer(const buffer&) = delete;
  buffer& operator=(const buffer&) = delete;
  ~buffer() { Memory::free(data_); }

  T* data() const { return data_; }
  lockstep::tensor_view view() const { return {data_, size_, lockstep::dtype_traits<T>::value, Memory::kind}; }
  std::vector<T> get() const { return read<Memory, T>(data_, size_); }
  void set(const std::vector<T>& values) {
    if (values.size() != size_) throw std::logic_error("a buffer keeps its size");
    if (size_ != 0) Memory::copy(data_, values.data(), size_ * sizeof(T));
  }

 private:
  T* data_;
  std::size_t size_;
};

}  // namespace release

template <class Memory, class T>
struct lockstep::tensor_traits<release::buffer<Memory, T>> {
  static auto view(release::buffer<Memory, T>& tensor) { return tensor.view(); }
};
