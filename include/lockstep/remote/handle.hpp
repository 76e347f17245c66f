// Handles to objects that live on one rank of a service.
#pragma once

#include <memory>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "lockstep/remote/function.hpp"

namespace lockstep {

namespace detail::rpc {

template <class T>
const remote::method<T, T()>& fetch_method() {
  static const remote::method<T, T()> fetch(fetch_prefix + name_of_type(typeid(T)));
  return fetch;
}

template <class T>
remote::handle<T> share(endpoint& service, std::shared_ptr<T> object) {
  if (!object) service.refuse("`share` was given a null pointer; a default-constructed handle names nothing");
  remote::trainable* trainable = nullptr;
  if constexpr (std::is_base_of_v<remote::trainable, T>) trainable = object.get();
  return access::make<remote::handle<T>>(service.share({std::move(object), &typeid(T), trainable}));
}

}  // namespace detail::rpc

namespace remote {

/// Shares the ownership of an object on some rank, like a `std::shared_ptr`. It can be copied, and sent in the calls of
/// its service. Once no rank has one, the owner destroys the object, in turn with its handlers; those that are left go
/// when the service shuts down. Copying and destroying a handle never block, and may follow the shutdown.
///
/// Its const members are thread-safe. On an empty handle all but the first two throw a usage error.
template <class T>
class handle {
 public:
  /// Empty.
  handle() noexcept = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// In the service's communicator. Local.
  global_rank owner() const { return global_rank(named().owner); }

  /// Like the service's `call` and `call_async`, on the owner. The object lives until the handler has returned.
  template <class Result, class... Parameters>
  Result call(const method<T, Result(Parameters...)>& called, detail::rpc::argument<Parameters>... arguments) const {
    return call_async(called, arguments...).get();
  }
  template <class Result, class... Parameters>
  future<Result> call_async(const method<T, Result(Parameters...)>& called,
                            detail::rpc::argument<Parameters>... arguments) const {
    const detail::rpc::reference& own = named();
    return detail::rpc::call_async<Result>(own.service, own.owner, detail::access::state(called), *this, arguments...);
  }

  /// A copy of the object, which its owner has allowed with `registry::add_fetch`. Blocks, and throws as `call` does.
  T fetch() const { return call(detail::rpc::fetch_method<T>()); }

  /// The object itself. Throws a usage error unless this rank owns it. Handlers may be using it at the same time.
  std::shared_ptr<T> local() const {
    const detail::rpc::reference& own = named();
    const detail::rpc::owned_object found = own.service->find(own);
    detail::rpc::message_reader::require(*found.type == typeid(T));
    return std::static_pointer_cast<T>(found.value);
  }

  /// Whether both name one object, or none. Local.
  friend bool operator==(const handle& a, const handle& b) noexcept {
    if (!a || !b) return !a && !b;
    return a.state_->service == b.state_->service && a.state_->owner == b.state_->owner &&
           a.state_->object == b.state_->object;
  }
  friend bool operator!=(const handle& a, const handle& b) noexcept { return !(a == b); }

 private:
  friend struct detail::access;

  explicit handle(detail::rpc::any_handle named) noexcept : state_(std::move(named)) {}

  const detail::rpc::reference& named() const {
    if (!state_)
      throw error(error_kind::usage, "an empty remote::handle was used; it names no object, or was moved from");
    return *state_;
  }

  detail::rpc::any_handle state_;
};

}  // namespace remote

template <class T>
struct detail::rpc::codec<remote::handle<T>> {
  static constexpr bool is_flat = false;
  static void put(message_writer& out, const remote::handle<T>& value) { out.put_handle(access::state(value)); }
  static void get(message_reader& in, remote::handle<T>& value) { access::state(value) = in.get_handle(); }
  /// A rank that only holds handles needs no more than the type's name.
  static std::string describe() {
    std::string pointer = name_of_type(typeid(T*));
    pointer.pop_back();
    return concat("handle<", pointer, ">");
  }
};

}  // namespace lockstep
