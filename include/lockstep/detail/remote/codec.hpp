// Which C++ types travel in a remote call, and how. A `codec<T>` writes one, reads one, and describes it in words.
// Ranks compare those words, so they say all that the bytes depend on.
#pragma once

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "lockstep/detail/base/dtypes.hpp"
#include "lockstep/detail/base/tensor_source.hpp"
#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/detail/remote/fields.hpp"
#include "lockstep/detail/remote/tensor_wire.hpp"

namespace lockstep::detail::rpc {

LOCKSTEP_DETAIL_COLD inline std::string name_of_type(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr),
                                                     std::free);
  return plain ? plain.get() : type.name();
}

/// Whether a value has no meaning outside its process, as far as its type shows.
template <class T>
inline constexpr bool is_address = std::is_pointer_v<T> || std::is_member_pointer_v<T>;
template <class Char>
inline constexpr bool is_address<std::basic_string_view<Char>> = true;
template <class T>
inline constexpr bool is_address<std::reference_wrapper<T>> = true;

template <class T, class = void>
inline constexpr bool looks_like_span = false;
template <class T>
inline constexpr bool looks_like_span<T, std::void_t<typename T::element_type>> = true;

/// Numbers, and other types that are their bytes. `is_flat` says that an array of them is its bytes too.
template <class T>
struct bytes_codec {
  static_assert(!is_address<T> && !looks_like_span<T>,
                "a pointer or a view means nothing on another rank: send a std::string, a std::vector, a tensor or a "
                "lockstep::remote::handle");
  static_assert(std::is_trivially_copyable_v<T> || looks_like_span<T>,
                "a remote call cannot send this type: use numbers, strings, vectors, arrays, maps, pairs, tuples, "
                "optionals, handles, tensors with lockstep::tensor_traits, or a struct of up to 16 of those that has "
                "no base and no constructor");
  static constexpr bool is_flat = true;

  static void put(message_writer& out, const T& value) { out.put_array(&value, sizeof value); }
  static void get(message_reader& in, T& value) { in.get_array(&value, sizeof value); }

  static std::string describe() {
    if constexpr (has_dtype<T>) return lockstep::name_of(dtype_of<T>());
    return concat(name_of_type(typeid(T)), " of ", counted(sizeof(T), "byte"));
  }
};

template <class T>
struct tensor_codec;
template <class T>
struct struct_codec;

template <class T>
auto choose_codec() {
  if constexpr (is_tensor<T>) {
    return type_tag<tensor_codec<T>>{};
  } else if constexpr (!has_dtype<T> && has_known_fields<T>()) {
    return type_tag<struct_codec<T>>{};
  } else {
    return type_tag<bytes_codec<T>>{};
  }
}

template <class T, class Enable = void>
struct codec : decltype(choose_codec<T>())::type {};

template <class T>
void put(message_writer& out, const T& value) {
  codec<T>::put(out, value);
}

/// `value` is as its default constructor left it. It must stay where it is until the whole message has arrived.
template <class T>
void get(message_reader& in, T& value) {
  codec<T>::get(in, value);
}

template <class... Types>
std::string describe_list() {
  std::string text;
  ((text += concat(text.empty() ? "" : ", ", codec<plain_t<Types>>::describe())), ...);
  return text;
}

template <class Codec, class = void>
inline constexpr bool has_parts = false;
template <class Codec>
inline constexpr bool has_parts<Codec, std::void_t<decltype(Codec::is_compound)>> = true;

/// Calls `visit` with each `Wanted` in a value, in the order in which they travel.
template <class Wanted, class T, class Visit>
void for_each_of(T& value, const Visit& visit) {
  using own = codec<std::remove_const_t<T>>;
  if constexpr (std::is_same_v<std::remove_const_t<T>, Wanted>) {
    visit(value);
  } else if constexpr (has_parts<own>) {
    if constexpr (!own::is_flat) own::for_each_part(value, [&](auto&& part) { for_each_of<Wanted>(part, visit); });
  }
}

template <>
struct codec<bool> {
  static constexpr bool is_flat = false;
  static void put(message_writer& out, bool value) { out.put(std::uint8_t{value}); }
  static void get(message_reader& in, bool& value) { value = in.get_flag(); }
  static std::string describe() { return "bool"; }
};

template <>
struct codec<std::string> {
  static constexpr bool is_flat = false;

  static void put(message_writer& out, const std::string& text) {
    out.put(std::uint64_t{text.size()});
    out.put_array(text.data(), text.size());
  }
  static void get(message_reader& in, std::string& text) {
    text.resize(in.checked_array(in.get<std::uint64_t>(), 1));
    in.get_array(text.data(), text.size());
  }
  static std::string describe() { return "string"; }
};

template <class T, class Allocator>
struct codec<std::vector<T, Allocator>> {
  static constexpr bool is_flat = false;
  static constexpr bool is_compound = true;

  static void put(message_writer& out, const std::vector<T, Allocator>& values) {
    if constexpr (codec<T>::is_flat) {
      out.put(std::uint64_t{values.size()});
      out.put_array(values.data(), values.size() * sizeof(T));
    } else {
      out.put_count(values.size(), sizeof(T));
      for (const T& each : values) rpc::put(out, each);
    }
  }

  static void get(message_reader& in, std::vector<T, Allocator>& values) {
    if constexpr (codec<T>::is_flat) {
      values.resize(in.checked_array(in.get<std::uint64_t>(), sizeof(T)));
      in.get_array(values.data(), values.size() * sizeof(T));
    } else {
      const message_reader::nesting inside(in);
      values.clear();
      values.resize(in.get_count(sizeof(T)));
      for (auto&& each : values) {
        if constexpr (std::is_same_v<T, bool>) {
          each = in.get_flag();
        } else {
          rpc::get(in, each);
        }
      }
    }
  }

  template <class Vector, class Visit>
  static void for_each_part(Vector& values, const Visit& visit) {
    if constexpr (!codec<T>::is_flat && !std::is_same_v<T, bool>) {
      for (auto& each : values) visit(each);
    }
  }

  static std::string describe() { return concat("vector<", describe_list<T>(), ">"); }
};

/// For a type with a fixed number of parts, which `Own::for_each_part` visits.
template <class Own, class T>
struct compound_codec {  // NOLINT(*-crtp-constructor-accessibility): it is never made
  static constexpr bool is_compound = true;

  static void put(message_writer& out, const T& value) {
    if constexpr (Own::is_flat) {
      out.put_array(&value, sizeof value);
    } else {
      Own::for_each_part(value, [&](const auto& part) { rpc::put(out, part); });
    }
  }

  static void get(message_reader& in, T& value) {
    if constexpr (Own::is_flat) {
      in.get_array(&value, sizeof value);
    } else {
      Own::for_each_part(value, [&](auto& part) { rpc::get(in, part); });
    }
  }
};

template <class Array, class T, std::size_t Size>
struct array_codec : compound_codec<array_codec<Array, T, Size>, Array> {
  static constexpr bool is_flat = codec<T>::is_flat;

  template <class Values, class Visit>
  static void for_each_part(Values& values, const Visit& visit) {
    for (auto& each : values) visit(each);
  }
  static std::string describe() { return concat(describe_list<T>(), "[", Size, "]"); }
};

template <class T, std::size_t Size>
struct codec<std::array<T, Size>> : array_codec<std::array<T, Size>, T, Size> {};
template <class T, std::size_t Size>
struct codec<T[Size]> : array_codec<T[Size], T, Size> {};  // NOLINT(*-avoid-c-arrays)

template <class Tuple, class... Parts>
struct tuple_codec : compound_codec<tuple_codec<Tuple, Parts...>, Tuple> {
  static constexpr bool is_flat = false;

  template <class Values, class Visit>
  static void for_each_part(Values& values, const Visit& visit) {
    std::apply([&](auto&... parts) { (visit(parts), ...); }, values);
  }
  static std::string describe() { return concat("tuple<", describe_list<Parts...>(), ">"); }
};

template <class... Parts>
struct codec<std::tuple<Parts...>> : tuple_codec<std::tuple<Parts...>, Parts...> {};
template <class First, class Second>
struct codec<std::pair<First, Second>> : tuple_codec<std::pair<First, Second>, First, Second> {};

template <class Fields>
struct field_list;
template <class... Fields>
struct field_list<std::tuple<Fields&...>> {
  static constexpr bool are_flat = (codec<plain_t<Fields>>::is_flat && ...);
  static constexpr std::size_t bytes = (sizeof(Fields) + ...);
  static std::string describe() { return describe_list<Fields...>(); }
};

template <class T>
struct struct_codec : compound_codec<struct_codec<T>, T> {
  using fields = field_list<decltype(fields_of(std::declval<T&>()))>;
  /// Padding would travel uninitialised.
  static constexpr bool is_flat = fields::are_flat && fields::bytes == sizeof(T) && std::is_trivially_copyable_v<T>;

  template <class Struct, class Visit>
  static void for_each_part(Struct& value, const Visit& visit) {
    std::apply([&](auto&... parts) { (visit(parts), ...); }, fields_of(value));
  }

  static std::string describe() {
    // A tree has itself among its fields.
    thread_local bool is_inside = false;
    std::string name = name_of_type(typeid(T));
    if (std::exchange(is_inside, true)) return name;
    const std::string parts = fields::describe();
    is_inside = false;
    return concat(name, "{", parts, "}");
  }
};

template <class T>
struct codec<std::optional<T>> {
  static constexpr bool is_flat = false;
  static constexpr bool is_compound = true;

  static void put(message_writer& out, const std::optional<T>& value) {
    rpc::put(out, value.has_value());
    if (value) rpc::put(out, *value);
  }
  static void get(message_reader& in, std::optional<T>& value) {
    value.reset();
    if (in.get_flag()) rpc::get(in, value.emplace());
  }
  template <class Optional, class Visit>
  static void for_each_part(Optional& value, const Visit& visit) {
    if (value) visit(*value);
  }
  static std::string describe() { return concat("optional<", describe_list<T>(), ">"); }
};

/// Maps whose values stay where they are, as those of `std::map` and `std::unordered_map` do.
template <class Map>
struct codec<Map, std::void_t<typename Map::mapped_type, typename Map::insert_return_type>> {
  using key = typename Map::key_type;
  static_assert(std::is_same_v<key, std::string> || std::is_integral_v<key> || std::is_enum_v<key>,
                "the keys of a map in a remote call are strings, integers or enumerators");
  static constexpr bool is_flat = false;
  static constexpr bool is_compound = true;

  static void put(message_writer& out, const Map& values) {
    out.put_count(values.size(), sizeof(typename Map::value_type));
    for (const auto& [name, value] : values) {
      if constexpr (std::is_same_v<key, std::string>) {
        out.put_text(name);
      } else {
        rpc::put(out, name);
      }
      rpc::put(out, value);
    }
  }

  static void get(message_reader& in, Map& values) {
    const message_reader::nesting inside(in);
    values.clear();
    for (std::size_t left = in.get_count(sizeof(typename Map::value_type)); left > 0; --left) {
      key name{};
      if constexpr (std::is_same_v<key, std::string>) {
        name = in.get_text();
      } else {
        rpc::get(in, name);
      }
      const auto [entry, is_new] = values.try_emplace(std::move(name));
      message_reader::require(is_new);
      rpc::get(in, entry->second);
    }
  }

  /// By key, since two hash maps need not agree on their order.
  template <class Values, class Visit>
  static void for_each_part(Values& values, const Visit& visit) {
    std::vector<decltype(&*values.begin())> entries;
    entries.reserve(values.size());
    for (auto& each : values) entries.push_back(&each);
    std::sort(entries.begin(), entries.end(), [](auto a, auto b) { return a->first < b->first; });
    for (const auto each : entries) visit(each->second);
  }

  static std::string describe() { return concat("map<", describe_list<key, typename Map::mapped_type>(), ">"); }
};

template <class T, class = void>
inline constexpr bool may_warn = false;
template <class T>
inline constexpr bool may_warn<T, std::void_t<decltype(&tensor_shipping<T>::warning)>> = true;

template <class T>
struct tensor_codec {
  static constexpr bool is_flat = false;

  static void put(message_writer& out, const T& tensor) {
    if constexpr (may_warn<T>) {
      if (const char* const text = tensor_shipping<T>::warning(tensor)) out.rules().owner->warn_once(text, text);
    }
    if constexpr (std::is_reference_v<decltype(tensor_shipping<T>::dense(tensor))>) {
      put_tensor(out, view_of(tensor));
    } else {
      const auto dense = std::make_shared<T>(tensor_shipping<T>::dense(tensor));
      put_tensor(out, view_of(*dense));
      out.keep(dense);
    }
  }

  static void get(message_reader& in, T& tensor) {
    get_tensor(in, [&tensor](const tensor_view& like) {
      tensor_shipping<T>::make(tensor, like);
      const tensor_view made = view_of(tensor);
      if (can_create<T> || made.size() == like.size()) return made;
      throw error(
          error_kind::usage,
          concat("a tensor of ", detail::describe(like), " arrived, and tensor_traits<", name_of_type(typeid(T)),
                 "> cannot make one; add `static void create(T& tensor, const lockstep::tensor_view& like)`"));
    });
  }

  /// Each rank may have a type of its own, since the dtype and the layout travel along.
  static std::string describe() { return "tensor"; }
};

template <>
struct codec<tensor_view> {
  static constexpr bool is_flat = false;
  static void put(message_writer& out, const tensor_view& view) { put_tensor(out, view); }
  static void get(message_reader& in, tensor_view& view) { view = get_lent_tensor(in); }
  static std::string describe() { return "tensor"; }
};

template <>
struct codec<any_handle> {
  static constexpr bool is_flat = false;
  static void put(message_writer& out, const any_handle& handle) { out.put_handle(handle); }
  static void get(message_reader& in, any_handle& handle) { handle = in.get_handle(); }
  static std::string describe() { return "handle"; }
};

}  // namespace lockstep::detail::rpc
