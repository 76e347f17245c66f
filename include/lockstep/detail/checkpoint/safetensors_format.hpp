// The safetensors layout: the header's length in 8 bytes, a JSON header, then the tensors' bytes with no gaps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lockstep/detail/checkpoint/file.hpp"
#include "lockstep/detail/checkpoint/foreign_files.hpp"
#include "lockstep/detail/checkpoint/json_limits.hpp"
#include "lockstep/detail/checkpoint/tensor_bytes.hpp"
#include "lockstep/detail/checkpoint/tensor_form.hpp"

namespace lockstep::detail {

using file_metadata = std::map<std::string, std::string>;

inline constexpr const char* metadata_key = "__metadata__";

[[noreturn]] inline void refuse_form(const std::string& path, const std::string& name, const tensor_form& stored,
                                     const tensor_form& wanted) {
  throw error(error_kind::data, concat(path, " does not fit this model: its \"", name, "\" is ", stored.text(),
                                       ", and the model's is ", wanted.text()));
}

template <class Map>
[[noreturn]] void refuse_missing(const std::string& path, const std::string& name, const Map& held) {
  std::string names;
  std::size_t listed = 0;
  for (auto each = held.begin(); each != held.end() && listed < 8; ++each) {
    names += concat(listed++ == 0 ? ": " : ", ", each->first);
  }
  throw error(error_kind::data, concat(path, " does not fit this model: it has no tensor \"", name, "\". It holds ",
                                       counted(held.size(), "tensor"), names, held.size() > listed ? ", ..." : ""));
}

/// A file whose header has been checked against its size.
class safetensors_reader {
 public:
  struct entry {
    tensor_form form;
    std::uint64_t begin = 0;  ///< Offsets within the data section.
    std::uint64_t end = 0;
  };

  explicit safetensors_reader(std::string path) : file_(std::move(path)) {
    const nlohmann::json header = read_header();
    for (auto item = header.begin(); item != header.end(); ++item) {
      if (item.key() == metadata_key) {
        read_metadata(item.value());
      } else {
        entries_.emplace(item.key(), parse_entry(item.key(), item.value()));
      }
    }
    check_coverage();
  }

  const std::string& path() const noexcept { return file_.path(); }
  std::uint64_t file_size() const noexcept { return file_.size(); }
  const std::map<std::string, entry>& entries() const noexcept { return entries_; }
  const file_metadata& metadata() const noexcept { return metadata_; }

  /// Throws unless the file has a tensor of this name that fits.
  const entry& find(const std::string& name, const tensor_form& wanted) const {
    const auto found = entries_.find(name);
    if (found == entries_.end()) refuse_missing(file_.path(), name, entries_);
    if (!wanted.accepts(found->second.form)) refuse_form(file_.path(), name, found->second.form, wanted);
    return found->second;
  }

  void read(const entry& tensor, void* to, std::uint64_t first_element, std::size_t elements) const {
    const std::size_t width = tensor.form.width();
    file_.read(to, elements * width, data_offset_ + tensor.begin + first_element * width);
  }

 private:
  static constexpr std::size_t most_dimensions = 64;  // as in NumPy

  template <class... Pieces>
  [[noreturn]] void refuse(const Pieces&... pieces) const {
    throw error(error_kind::data, concat(file_.path(), " is not a whole safetensors file: ", pieces...));
  }

  /// A file of another format is named as that instead.
  template <class... Pieces>
  [[noreturn]] void refuse_header(const Pieces&... pieces) const {
    const char* const foreign = describe_foreign_file(file_.text(0, std::min<std::uint64_t>(file_.size(), 64)));
    if (foreign == nullptr) refuse(pieces...);
    throw error(error_kind::data, concat(file_.path(), " is not a safetensors file: ", foreign));
  }

  nlohmann::json read_header() {
    if (file_.size() < 10) refuse("it has only ", counted(file_.size(), "byte"));
    const std::string start = file_.text(0, 9);
    const auto length = load_unaligned<std::uint64_t>(start.data());
    const bool opens_object = start[8] == '{';
    if (length > json_limits::bytes && (!opens_object || length > file_.size())) {
      refuse_header("it does not begin with the length of a header");
    }
    require_json_size(length, file_.path());
    if (length > file_.size() - 8) {
      constexpr const char* cut_short = "it ends within its header; copy or save it again";
      if (opens_object) refuse(cut_short);
      refuse_header(cut_short);
    }
    data_offset_ = 8 + length;
    nlohmann::json header = parse_within_limits(file_.text(8, length), file_.path());
    if (header.is_object()) return header;
    if (opens_object) refuse("its header is not valid JSON; copy or save it again");
    refuse_header("its header is not a JSON object");
  }

  void read_metadata(const nlohmann::json& items) {
    if (!items.is_object() && !items.is_null()) refuse("its metadata is not a map of strings");
    for (auto item = items.begin(); item != items.end(); ++item) {
      if (!item->is_string()) refuse("its metadata is not a map of strings");
      metadata_[item.key()] = item->get<std::string>();
    }
  }

  entry parse_entry(const std::string& name, const nlohmann::json& item) const {
    const auto whole_numbers = [&](const char* key) {
      const auto list = item.find(key);
      const auto is_whole = [](const nlohmann::json& number) { return number.is_number_unsigned(); };
      if (list == item.end() || !list->is_array() || list->size() > most_dimensions ||
          !std::all_of(list->begin(), list->end(), is_whole)) {
        refuse("\"", name, "\" has no valid ", key);
      }
      return list->get<tensor_shape>();
    };
    const tensor_shape offsets = whole_numbers("data_offsets");
    if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("\"", name, "\" has no valid data_offsets");
    if (!item.contains("dtype") || !item["dtype"].is_string()) refuse("\"", name, "\" has no valid dtype");
    entry result{{item["dtype"].get<std::string>(), whole_numbers("shape")}, offsets[0], offsets[1]};
    const std::uint64_t bytes = result.end - result.begin;
    const std::size_t width = result.form.width();
    if (width != 0 && (bytes % width != 0 || bytes / width != result.form.size())) {
      refuse("\"", name, "\" is ", result.form.text(), ", but has ", counted(bytes, "byte"));
    }
    return result;
  }

  void check_coverage() const {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
    ranges.reserve(entries_.size());
    for (const auto& each : entries_) ranges.emplace_back(each.second.begin, each.second.end);
    std::sort(ranges.begin(), ranges.end());
    std::uint64_t covered = 0;
    for (const auto& range : ranges) {
      if (range.first != covered) refuse("its tensors overlap or leave a gap at byte ", covered, " of its data");
      covered = range.second;
    }
    const std::uint64_t present = file_.size() - data_offset_;
    if (covered != present) {
      refuse("its header lists ", covered, " bytes of tensors, and ", present, " follow; copy or save it again");
    }
  }

  input_file file_;
  std::uint64_t data_offset_ = 0;
  std::map<std::string, entry> entries_;
  file_metadata metadata_;
};

/// With the widest dtypes first and the header padded, every tensor is aligned for readers that map the file.
inline bool is_stored_before(const named_view& a, const named_view& b) noexcept {
  const std::size_t width = size_of(a.view.type());
  return width != size_of(b.view.type()) ? width > size_of(b.view.type()) : a.name < b.name;
}

/// All that comes before the bytes of these tensors, in this order. It does not look at their data.
inline std::string safetensors_header(const std::string& path, const std::vector<named_view>& tensors,
                                      const file_metadata& metadata) {
  nlohmann::json header = nlohmann::json::object();
  if (!metadata.empty()) header[metadata_key] = metadata;
  std::uint64_t offset = 0;
  for (const named_view& tensor : tensors) {
    if (tensor.name == metadata_key || header.contains(tensor.name)) {
      throw error(error_kind::usage, concat("the name \"", tensor.name, "\" is taken; give each tensor its own"));
    }
    const tensor_form form = tensor_form::of(tensor.view);
    nlohmann::json& item = header[tensor.name];
    item["dtype"] = form.type;
    item["shape"] = form.shape;
    item["data_offsets"] = tensor_shape{offset, offset + tensor.view.size_bytes()};
    offset += tensor.view.size_bytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const nlohmann::json::type_error&) {
    throw error(error_kind::usage, concat("cannot write ", path, ": names and metadata must be UTF-8"));
  }
  text.resize(round_up<std::size_t>(text.size(), 8), ' ');
  require_json_limits(text, path);  // or it could not be read again
  std::string length(sizeof(std::uint64_t), '\0');
  store_unaligned(length.data(), std::uint64_t{text.size()});
  return length + text;
}

inline file_digest write_safetensors(const std::string& path, std::vector<named_view> tensors,
                                     const file_metadata& metadata, const gpu_copies& gpu,
                                     const std::function<void()>& last_check = {}) {
  std::sort(tensors.begin(), tensors.end(), is_stored_before);
  for (const named_view& tensor : tensors) require_reachable(tensor.name, tensor.view, gpu, /*written=*/false);
  const std::string header = safetensors_header(path, tensors, metadata);
  output_file file(path);
  file.append(header.data(), header.size());
  for (const named_view& tensor : tensors) append_tensor(file, tensor.view, gpu);
  return file.commit(last_check);
}

}  // namespace lockstep::detail
