// Gathers of tensors whose sizes differ between the ranks. Every rank must make each call. They block, on a GPU too,
// until the sizes are known.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/adapters/libtorch/tensor.hpp"
#include "lockstep/detail/libtorch/gathering.hpp"
#include "lockstep/metrics.hpp"

namespace lockstep::libtorch {

/// Every rank's rows, joined along the first dimension in rank order; a scalar counts as one row. A rank without any
/// may pass an undefined tensor. All throw a usage error if the other extents or the dtypes differ.
///
/// Autograd differentiates it, and every rank's loss then reaches the rows' own rank. That backward is a collective
/// too, so every rank's loss must come from the result.
template <class Transport>
at::Tensor all_gather(const communicator<Transport>& ranks, const at::Tensor& own,
                      detail::call_site site = detail::call_site::here()) {
  const detail::torch_world world(ranks);
  at::Tensor mine = own.defined() && own.dim() == 0 ? own.unsqueeze(0) : own;
  if (world.size() == 1 || detail::is_working_alone(world.comm)) return mine.defined() ? mine.clone() : mine;

  const std::vector<detail::torch_form> forms = world.all_gather_value(detail::torch_form::of(mine), world.at(site));
  const detail::torch_form* first = nullptr;
  std::vector<std::int64_t> rows;
  bool needs_gradient = false;
  for (const detail::torch_form& form : forms) {
    rows.push_back(form.extents[0]);
    if (form.dimensions < 0) continue;
    if (first == nullptr) first = &form;
    if (form.type != first->type || form.sizes().slice(1) != first->sizes().slice(1)) {
      world.refuse("all_gather got ", first->text(), " from member ", first - forms.data(), " and ", form.text(),
                   " from member ", &form - forms.data(),
                   "; only the first extent may differ, so pad the others or use gather_in_order");
    }
    needs_gradient = needs_gradient || form.needs_gradient != 0;
  }
  if (first == nullptr) return {};
  if (!mine.defined()) {
    std::vector<std::int64_t> shape = first->sizes().vec();
    shape[0] = 0;
    mine = at::empty(shape, at::device(world.device).dtype(first->scalar_type()));
  }
  if (needs_gradient && !mine.requires_grad()) mine = mine.detach().requires_grad_();
  const c10::intrusive_ptr<detail::exchange> use = c10::make_intrusive<detail::gathering<Transport>>(world, rows, site);
  return detail::exchange_function::apply(use, mine, std::optional<at::Tensor>(), std::optional<at::Tensor>());
}

/// Every rank's predictions on every rank, in host memory, by rising sample index and with each index once.
/// `predictions` has a tensor for each of `indices`, of any shapes and one dtype. All throw a usage error otherwise.
template <class Transport, class Index>
std::vector<at::Tensor> gather_in_order(const communicator<Transport>& ranks, const std::vector<Index>& indices,
                                        const std::vector<at::Tensor>& predictions,
                                        detail::call_site site = detail::call_site::here()) {
  struct placed {
    detail::torch_form form;
    std::int64_t rank;
    std::int64_t offset;
  };
  const detail::torch_world world(ranks);
  const at::NoGradGuard no_grad;
  std::vector<std::int64_t> records;
  std::vector<at::Tensor> flat;
  std::int64_t elements = 0;
  constexpr std::size_t width = sizeof(placed) / sizeof(std::int64_t);
  for (const at::Tensor& each : predictions) {
    const auto words = detail::bit_cast<std::array<std::int64_t, width>>(
        placed{detail::torch_form::of(each), world.rank().value(), elements});
    records.insert(records.end(), words.begin(), words.end());
    if (each.defined()) flat.push_back(each.reshape(-1).cpu());
    if (each.defined()) elements += each.numel();
  }
  records = lockstep::gather_in_order(ranks, indices, records, site);
  const std::vector<std::int64_t> sizes = world.all_gather_value(elements, world.at(site));
  const at::Tensor all =
      libtorch::all_gather(ranks, flat.empty() ? at::Tensor() : at::cat(flat).to(world.device), site);
  const std::vector<at::Tensor> by_rank = all.defined() ? all.cpu().split_with_sizes(sizes) : std::vector<at::Tensor>();

  std::vector<at::Tensor> result;
  for (std::size_t next = 0; next < records.size(); next += width) {
    const auto [form, rank, offset] = detail::load_unaligned<placed>(&records[next]);
    if (form.dimensions < 0 || form.scalar_type() != all.scalar_type())
      world.refuse("gather_in_order got an undefined tensor, or several dtypes, from member ", rank,
                   "; give all one dtype");
    result.push_back(by_rank[static_cast<std::size_t>(rank)].narrow(0, offset, form.elements()).view(form.sizes()));
  }
  return result;
}

}  // namespace lockstep::libtorch
