// What the loaders of the host and the GPU share.
#pragma once

#include <exception>
#include <string>

#include "lockstep/detail/data/batch.hpp"

namespace lockstep::detail {

struct end_of_batches {};

/// Walks anything whose `next()` gives a pointer, and null at the end.
template <class Source>
class pulling_iterator {
 public:
  explicit pulling_iterator(Source& source) : source_(&source), item_(source.next()) {}
  auto& operator*() const noexcept { return *item_; }
  auto* operator->() const noexcept { return item_; }
  pulling_iterator& operator++() {
    item_ = source_->next();
    return *this;
  }
  bool operator==(end_of_batches /*end*/) const noexcept { return item_ == nullptr; }
  bool operator!=(end_of_batches /*end*/) const noexcept { return item_ != nullptr; }

 private:
  Source* source_;
  typename Source::value_type* item_;
};

/// Call it while handling an exception, which it nests in an error that says where it came from.
[[noreturn]] inline void rethrow_as_data_error(const sampler_rank& place, const std::string& context) {
  std::string cause = "an exception that is no std::exception";
  try {
    throw;
  } catch (const std::exception& failure) {
    cause = failure.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it keeps the default text, and is nested below
  }
  std::throw_with_nested(error(error_kind::data, place.job_rank(), context + ": " + cause));
}

}  // namespace lockstep::detail
