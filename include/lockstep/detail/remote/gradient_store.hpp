// The gradients that passes have left on this rank, and the owner's side of an optimizer's step.
// The sums lie in host memory, in fp32, or in fp64 for parameters that have it.
#pragma once

#include <atomic>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/remote/optimizer.hpp"

namespace lockstep::detail::rpc {

/// A pass in a step, and what its gradients are multiplied by.
struct step_term {
  pass_id pass;
  double factor = 0;
};

/// A step's gradients on one owner, until the trainers have heard from all.
struct reduced_step {
  struct gradient {
    slot parameter;
    slice values;
    std::shared_ptr<void> memory;
  };
  struct object {
    owned_object owned;
    std::vector<gradient> gradients;
  };

  std::vector<object> objects;
};

struct reduction_answer {
  remote::handle<reduced_step> step;
  double squares = 0;
  bool has_gradients = false;
};

/// Thread-safe.
class gradient_store : public std::enable_shared_from_this<gradient_store> {
 public:
  std::uint64_t number_pass() noexcept { return ++passes_; }

  void note_step() noexcept { has_stepped_ = true; }
  /// Returns whether that looks like a forgotten step.
  bool count_dropped_pass() noexcept { return !has_stepped_ && ++dropped_passes_ == 3; }

  void add(pass_state& pass, const tensor_view& value, const tensor_view& gradient) {
    endpoint& service = *pass.service;
    const bool is_held = pass.has_gradients_on(service.rank);
    if (!gradient.defined() || value.size() == 0) return;
    if (gradient.size() != value.size() || !is_floating(gradient.type()) ||
        !orders_agree(order_of(value), order_of(gradient)) || !shapes_agree(value, gradient)) {
      service.refuse("`add_gradient` was given ", describe(gradient), " for a parameter of ", describe(value),
                     "; a gradient has floating elements, and its parameter's shape and layout");
    }
    slice added = slice_of(gradient);
    std::shared_ptr<void> staged;
    if (gradient.memory() != memory_kind::host) {
      staged = allocate_bytes(added.bytes());
      require_gpu(service.rules).download(staged.get(), added.data, added.bytes());
      added.data = staged.get();
    }

    const std::shared_ptr<pass_sums> sums = sums_of(pass.id, true);
    if (!is_held) pass.hold_gradients({service.share({sums, &typeid(pass_sums)})});
    const std::lock_guard lock(sums->mutex);
    parameter_sum& own = sums->by_value[value.data()];
    const bool adds = own.memory != nullptr;
    if (!adds) own.values = allocate_sum(value, own.memory);
    if (own.values.count != added.count) service.refuse("a parameter changed its size in the middle of a pass");
    convert_elements({added, own.values, 1, adds});
    own.forward_at = std::min(own.forward_at, pass.began_at);
  }

  /// The terms are summed in their order, so the same passes give the same bits.
  reduction_answer reduce(endpoint& service, const std::vector<any_handle>& stepped,
                          const std::vector<step_term>& terms) {
    std::vector<std::pair<std::shared_ptr<pass_sums>, double>> passes;
    std::size_t sums_left = 0;
    for (const step_term& term : terms) {
      if (auto sums = sums_of(term.pass, false)) passes.emplace_back(std::move(sums), term.factor);
    }
    for (const auto& [sums, factor] : passes) {
      const std::lock_guard lock(sums->mutex);
      sums_left += sums->by_value.size();
    }

    auto step = std::make_shared<reduced_step>();
    reduction_answer answer;
    std::set<const void*> seen;
    for (const any_handle& each : stepped) {
      message_reader::require(each != nullptr);
      reduced_step::object& object = step->objects.emplace_back(reduced_step::object{service.find(*each), {}});
      message_reader::require(object.owned.trainable != nullptr);
      const parameters list = object.owned.trainable->trained();
      for (std::size_t index = 0; index < list.size(); ++index) {
        const parameter_entry& entry = access::state(list).trained[index];
        const tensor_view value = entry.value.view();
        if (value.size() == 0) continue;
        if (!seen.insert(value.data()).second)
          service.refuse("two objects of one remote::optimizer list the parameter '", entry.name,
                         "', which would be updated twice");
        reduced_step::gradient total{slot(index), {}, {}};
        for (const auto& [sums, factor] : passes)
          sums_left -= add_term(service, total, *sums, factor, entry.name, value, object);
        if (!total.memory) continue;
        answer.squares += squares_as(gradient_of(service, entry).type(), total.values);
        answer.has_gradients = true;
        object.gradients.push_back(std::move(total));
      }
    }
    if (sums_left != 0) {
      service.warn_once("unstepped",
                        "a step leaves out parameters here that its passes have gradients for; no object of its "
                        "remote::optimizer lists them in `trained`, or they have moved since backward, or "
                        "`add_gradient` was not given the parameter itself first");
    }
    answer.step = share(service, std::move(step));
    return answer;
  }

  static void update(endpoint& service, const reduced_step& step, double factor) {
    for (const reduced_step::object& object : step.objects) {
      if (object.gradients.empty()) continue;
      remote::trainable& target = *object.owned.trainable;
      const parameters list = target.trained();
      std::vector<slot> used;
      for (const reduced_step::gradient& each : object.gradients) {
        write_gradient(service, access::state(list).trained.at(each.parameter.index()), each.values, factor);
        used.push_back(each.parameter);
      }
      __atomic_store_n(&access::state(target), steady_ticks(), __ATOMIC_RELAXED);
      target.update(used);
    }
  }

 private:
  struct parameter_sum {
    slice values;
    std::shared_ptr<void> memory;
    std::int64_t forward_at = INT64_MAX;
  };

  struct pass_sums {
    pass_sums(std::shared_ptr<gradient_store> owner, pass_id of) noexcept : store(std::move(owner)), pass(of) {}
    pass_sums(const pass_sums&) = delete;
    pass_sums& operator=(const pass_sums&) = delete;
    ~pass_sums() {
      const std::lock_guard lock(store->mutex_);
      if (const auto own = store->sums_.find(pass); own != store->sums_.end() && own->second.expired())
        store->sums_.erase(own);
    }

    const std::shared_ptr<gradient_store> store;
    const pass_id pass;
    std::mutex mutex;
    std::map<const void*, parameter_sum> by_value;
  };

  std::shared_ptr<pass_sums> sums_of(pass_id pass, bool makes) {
    std::shared_ptr<pass_sums> found;
    const std::lock_guard lock(mutex_);
    if (const auto known = sums_.find(pass); known != sums_.end()) found = known->second.lock();
    if (!found && makes) sums_[pass] = found = std::make_shared<pass_sums>(shared_from_this(), pass);
    return found;
  }

  static slice allocate_sum(const tensor_view& value, std::shared_ptr<void>& memory) {
    slice sum{nullptr, value.size(), value.type() == dtype::f64 ? dtype::f64 : dtype::f32};
    memory = allocate_bytes(sum.bytes());
    sum.data = memory.get();
    return sum;
  }

  /// Returns how many sums it has found for the parameter: 0 or 1.
  static std::size_t add_term(endpoint& service, reduced_step::gradient& total, pass_sums& sums, double factor,
                              const std::string& name, const tensor_view& value, const reduced_step::object& object) {
    const std::lock_guard lock(sums.mutex);
    const auto found = sums.by_value.find(value.data());
    if (found == sums.by_value.end()) return 0;
    const parameter_sum& own = found->second;
    if (own.values.count != value.size())
      service.refuse("the parameter '", name, "' has ", value.size(), " elements, but a pass has a gradient of ",
                     own.values.count);
    if (own.forward_at < __atomic_load_n(&access::state(*object.owned.trainable), __ATOMIC_RELAXED)) {
      service.warn_once(
          "stale", concat("the parameter '", name,
                          "' was updated between a pass's forward and its step, so the "
                          "gradient is stale; ranks that share a batch give their communicator to remote::optimizer"));
    }
    const bool adds = total.memory != nullptr;
    if (!adds) total.values = allocate_sum(value, total.memory);
    convert_elements({own.values, total.values, factor, adds});
    return 1;
  }

  /// Infinite if an element is, also once it has that type.
  static double squares_as(dtype type, const slice& values) {
    const double squares = sum_of_squares(only(values));
    if (size_of(type) >= size_of(values.type) || squares < 6e4 * 6e4) return squares;
    const std::shared_ptr<void> narrow = allocate_bytes(values.count * size_of(type));
    return convert_elements({values, {narrow.get(), values.count, type}}, true) ? HUGE_VAL : squares;
  }

  /// It is first asked before any owner has been updated.
  static tensor_view gradient_of(endpoint& service, const parameter_entry& entry) {
    const tensor_view value = entry.value.view();
    tensor_view gradient = entry.gradient.view();
    if (gradient.data() == nullptr && entry.gradient.create) {
      entry.gradient.create(value);
      gradient = entry.gradient.view();
    }
    if (gradient.data() == nullptr || gradient.read_only() || gradient.size() != value.size() ||
        !is_floating(gradient.type()) || !orders_agree(order_of(value), order_of(gradient))) {
      service.refuse(
          "the parameter '", entry.name, "' is ", describe(value), ", but `trained` lists ",
          gradient.data() == nullptr ? "no tensor" : describe(gradient),
          " for its gradient; give it one that can be written, with floating elements and the same size and layout");
    }
    for (const tensor_source& tied : entry.tied) {
      if (const tensor_view other = tied.view(); other.data() != nullptr && other.data() != gradient.data())
        service.refuse("`trained` lists the parameter '", entry.name,
                       "' twice, with two gradients; give both names one");
    }
    return gradient;
  }

  static void write_gradient(endpoint& service, const parameter_entry& entry, const slice& values, double factor) {
    const tensor_view gradient = gradient_of(service, entry);
    if (gradient.size() != values.count)
      service.refuse("the parameter '", entry.name, "' changed its size in the middle of a step");
    slice to = slice_of(gradient);
    const std::shared_ptr<void> staged = gradient.memory() != memory_kind::host ? allocate_bytes(to.bytes()) : nullptr;
    if (staged) to.data = staged.get();
    convert_elements({values, to, factor});
    if (staged) require_gpu(service.rules).upload(gradient.data(), to.data, to.bytes());
  }

  std::mutex mutex_;
  std::map<pass_id, std::weak_ptr<pass_sums>> sums_;
  std::atomic<std::uint64_t> passes_{0};
  std::atomic<std::uint64_t> dropped_passes_{0};
  std::atomic<bool> has_stepped_{false};
};

inline const auto& reduce_function() {
  static const remote::function<reduction_answer(std::vector<any_handle>, std::vector<step_term>)> reduce(
      concat(own_prefix, "reduce"));
  return reduce;
}

inline const auto& update_method() {
  static const remote::method<reduced_step, void(double)> update(concat(own_prefix, "update"));
  return update;
}

}  // namespace lockstep::detail::rpc
