// Loads a model's weights in two passes: the first finds every reason to refuse, and the second changes the tensors.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/checkpoint/stored_slice.hpp"
#include "lockstep/detail/checkpoint/weight_conversion.hpp"
#include "lockstep/detail/checkpoint/weight_files.hpp"

namespace lockstep::detail {

struct weight_request {
  std::string name;
  tensor_view view;
  std::optional<axis_range> range;
  tensor_shape whole{};   ///< The shape of the tensor of which a flat range is a shard.
  std::size_t place = 0;  ///< In the caller's list, whose first mistake is the one to name.
};

/// Whether a layer's matrix is stored as [in, out], where PyTorch's Linear and most C++ code have [out, in]. The length
/// of its bias tells. Where that does not, the names of GPT-2's Conv1D layers do.
LOCKSTEP_DETAIL_COLD inline bool is_stored_inputs_first(const safetensors_reader& reader, const std::string& name) {
  const tensor_shape& shape = reader.entries().at(name).form.shape;
  constexpr std::string_view ending = ".weight";
  if (shape.size() != 2 || shape[0] < 2 || shape[1] < 2 || name.size() <= ending.size()) return false;
  const std::string layer = name.substr(0, name.size() - ending.size());
  if (name.compare(layer.size(), ending.size(), ending) != 0) return false;
  const auto bias = reader.entries().find(layer + ".bias");
  if (bias != reader.entries().end() && shape[0] != shape[1]) return bias->second.form.shape == tensor_shape{shape[1]};
  const std::string kind = layer.substr(layer.rfind('.') + 1);
  return kind == "c_attn" || kind == "q_attn" || kind == "c_proj" || kind == "c_fc";
}

class weight_loader {
 public:
  /// Throws if anything is wrong with the files or the requests. It changes no tensor.
  LOCKSTEP_DETAIL_COLD weight_loader(const std::string& path, std::vector<weight_request> requests, gpu_copies gpu)
      : files_(path), requests_(std::move(requests)), gpu_(std::move(gpu)) {
    for (const weight_request& request : requests_) require_usable(request);
    find_overlaps();
    // Each part is then opened once. Where tensors overlap, the caller's order decides which one stays.
    if (std::count(overlaps_.begin(), overlaps_.end(), none) == static_cast<std::ptrdiff_t>(requests_.size())) {
      for (std::size_t i = 0; i < requests_.size(); ++i) requests_[i].place = i;
      std::sort(requests_.begin(), requests_.end(), [&](const weight_request& a, const weight_request& b) {
        return std::tie(files_.part_of(a.name), a.place) < std::tie(files_.part_of(b.name), b.place);
      });
    }
    for (const weight_request& request : requests_) check(request);
  }

  /// Returns a warning for each thing that is likely a mistake, but could be meant.
  std::vector<std::string> load() {
    std::vector<std::uint32_t> checksums(requests_.size());
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      fill(requests_[i]);
      if (overlaps_[i] != none) checksums[i] = checksum_of(requests_[i].view);
    }
    std::vector<std::string> warnings;
    if (!flat_matrix_warning_.empty()) warnings.push_back(flat_matrix_warning_);
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (overlaps_[i] == none || checksums[i] == checksum_of(requests_[i].view)) continue;
      warnings.push_back(concat("the tensors \"", requests_[i].name, "\" and \"", requests_[overlaps_[i]].name,
                                "\" share memory, but differ in ", files_.path(), ", so \"", requests_[i].name,
                                "\" was overwritten; give each its own memory, or load only one"));
      break;
    }
    return warnings;
  }

 private:
  static constexpr std::size_t none = SIZE_MAX;
  static constexpr std::size_t converted_elements = std::size_t{1} << 15U;  // at a time, so that they stay in cache

  void require_usable(const weight_request& request) const {
    require_reachable(request.name, request.view, gpu_, /*written=*/true);
    if (request.range && (request.range->begin > request.range->end || request.range->step == 0)) {
      throw error(error_kind::usage, concat("the slice of \"", request.name, "\" needs begin <= end and step >= 1"));
    }
  }

  LOCKSTEP_DETAIL_COLD void find_overlaps() {
    overlaps_.assign(requests_.size(), none);
    std::vector<keyed_index> starts;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i].view.size() != 0)
        starts.push_back({reinterpret_cast<std::uintptr_t>(requests_[i].view.data()), i});
    }
    sort_for_set_up(starts);
    keyed_index furthest_end{0, none};
    for (const keyed_index& start : starts) {
      if (start.key < furthest_end.key) {
        overlaps_[start.index] = furthest_end.index;
        overlaps_[furthest_end.index] = start.index;
      }
      const std::uint64_t end = start.key + requests_[start.index].view.size_bytes();
      if (end > furthest_end.key) furthest_end = {end, start.index};
    }
  }

  std::uint32_t checksum_of(const tensor_view& view) const {
    file_digest digest;
    for_each_chunk(view, gpu_, file_chunk_bytes,
                   [&](const std::byte* from, std::size_t bytes) { digest.add(from, bytes); });
    return digest.crc;
  }

  /// Throws unless the slice can fill the view.
  LOCKSTEP_DETAIL_COLD static weight_conversion fit(const std::string& path, const weight_request& request,
                                                    const tensor_form& stored) {
    const tensor_form wanted = tensor_form::of(request.view);
    const std::optional<weight_conversion> conversion = weight_conversion::between(stored, request.view.type());
    if (conversion && wanted.accepts_shape(stored)) return *conversion;
    std::string advice;
    if (!conversion) {
      advice = "; only F64, F32, F16 and BF16 convert to each other, and BOOL to any dtype";
    } else if (stored.shape.size() == 2 && wanted.shape == tensor_shape{stored.shape[1], stored.shape[0]}) {
      advice = "; to transpose it as it loads, " + transposing_view(stored.shape);
    }
    throw error(error_kind::data,
                concat(path, " does not fit this model: ", request.range ? "the slice of " : "", "its \"", request.name,
                       "\" is ", stored.text(), ", and the model's is ", wanted.text(), advice));
  }

  static std::string transposing_view(const tensor_shape& stored) {
    return concat("pass the view .with_shape({", stored[0], ", ", stored[1], "}, {1, ", stored[0], "})");
  }

  LOCKSTEP_DETAIL_COLD void check(const weight_request& request) {
    const safetensors_reader& reader = files_.open(request.name);
    if (!request.whole.empty()) {
      const tensor_form& whole = reader.entries().at(request.name).form;
      const tensor_form wanted{stored_name_of(request.view.type()), request.whole};
      if (!wanted.accepts_shape(whole)) refuse_form(reader.path(), request.name, whole, wanted);
    }
    stored_slice slice(reader, request.name, request.range);
    const tensor_form& stored = slice.form();
    const weight_conversion conversion = fit(reader.path(), request, stored);
    if (flat_matrix_warning_.empty() && request.view.dimensions() == 1 && request.whole.empty() &&
        is_stored_inputs_first(reader, request.name) && stored.shape[0] > 1 && stored.shape[1] > 1) {
      flat_matrix_warning_ =
          concat(reader.path(), " stores \"", request.name, "\" as [in, out], ", stored.text(),
                 ", and a flat view took it in that order. If the model has [out, in], ",
                 transposing_view(stored.shape), ", and likewise for its other layers. If not, .with_shape({",
                 stored.shape[0], ", ", stored.shape[1], "}) says so");
    }
    if (!conversion.can_overflow()) return;
    std::vector<std::byte> converted(std::min(converted_elements, request.view.size()) * size_of(request.view.type()));
    for (std::size_t done = 0; done < request.view.size(); done += converted_elements) {
      const std::size_t count = std::min(converted_elements, request.view.size() - done);
      convert(slice, conversion, converted.data(), done, count);
      if (const auto found = conversion.find_overflow(stored_.data(), converted.data(), count)) {
        throw error(error_kind::data, concat(reader.path(), " does not fit this model: element ", done + found->index,
                                             " of its \"", request.name, "\" is ", found->value, ", which overflows ",
                                             stored_name_of(request.view.type()), "; load it as ", stored.type));
      }
    }
  }

  /// Leaves the elements as the file has them in `stored_`.
  void convert(stored_slice& slice, const weight_conversion& conversion, std::byte* to, std::size_t first,
               std::size_t count) {
    stored_.resize(count * slice.form().width());
    slice.read(stored_.data(), first, count);
    conversion.apply(stored_.data(), to, count);
  }

  void fill(const weight_request& request) {
    const safetensors_reader& reader = files_.open(request.name);
    stored_slice slice(reader, request.name, request.range);
    const weight_conversion conversion = fit(reader.path(), request, slice.form());
    fill_tensor(request.view, gpu_, [&](std::byte* to, std::size_t first, std::size_t count) {
      if (conversion.keeps_bits()) return slice.read(to, first, count);
      for (std::size_t done = 0; done < count; done += converted_elements) {
        convert(slice, conversion, to + done * size_of(request.view.type()), first + done,
                std::min(converted_elements, count - done));
      }
    });
  }

  weight_files files_;
  std::vector<weight_request> requests_;
  gpu_copies gpu_;
  std::vector<std::size_t> overlaps_;  ///< For each request, another whose memory it shares, or `none`.
  std::string flat_matrix_warning_;
  std::vector<std::byte> stored_;
};

}  // namespace lockstep::detail
