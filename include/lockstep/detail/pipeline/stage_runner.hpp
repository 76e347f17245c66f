// All that a `pipeline` does, once for each device. pipeline.hpp gives the contract of each call.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/base/stage_calls.hpp"
#include "lockstep/detail/group/dealt_memory.hpp"
#include "lockstep/detail/pipeline/stage_checks.hpp"
#include "lockstep/detail/pipeline/stage_gradients.hpp"
#include "lockstep/detail/pipeline/stage_link.hpp"

namespace lockstep::detail {

template <class Device>
class stage_runner final : public stage_calls {
 public:
  using stream_type = typename Device::stream_type;
  using shared_comm = std::shared_ptr<device_comm<Device>>;
  using function = callback<stage_calls>;

  /// Collective over both groups.
  LOCKSTEP_DETAIL_COLD stage_runner(shared_comm stages, shared_comm replicas, parameters list, bool adds_gradients,
                                    data_parallel_options options, stream_type stream, call_site site)
      : stages_(std::move(stages)),
        link_(*stages_),
        gradients_(std::move(replicas), adds_gradients),
        inputs_(most_in_flight()) {
    if (options.leaves != 0) stages_->refuse("a pipeline has no reproducible mode; leave `leaves` at 0");
    device_comm<Device>& own_replicas = replica().comm();
    stages_->device().wait();
    own_replicas.device().wait();
    require_grid(*stages_, own_replicas, "stage", site);
    const std::string promise = concat("adds_gradients ", adds_gradients ? "on" : "off", '\0');
    for (const any_comm* each : {stages_.get(), &own_replicas})
      require_agreement(each->group(), promise, {}, site, "every rank must choose the same options");
    require_own_names(stages_->group(), access::state(list), site);
    replica().bind(std::move(list), std::move(options), stream, site);
    dealt_.emplace(stages_->group(), [this](const void* data) { return holds(data); });
    own_replicas.count_calls_in(*stages_);
    stages_->record().note_replica(true, false, 0);
  }

  device_comm<Device>& stages() const noexcept { return *stages_; }
  trainer<Device>& replica() noexcept { return gradients_.replica(); }
  std::size_t most_in_flight() const noexcept { return static_cast<std::size_t>(stages_->size() - stages_->rank()); }

  std::size_t memory_bytes() noexcept {
    std::size_t bytes = replica().bound().memory_bytes() + outgoing_.memory_bytes() + output_gradients_.memory_bytes();
    for (const parcel<Device>& each : inputs_) bytes += each.memory_bytes();
    return bytes;
  }

  void require_idle(const char* name) const {
    stages_->monitor().throw_if_failed();
    if (pass_ != pass::none)
      stages_->refuse("`", name, "` was called inside a pipeline's forward or backward; call it between steps");
  }

  /// One forward, then one backward, after as many forwards as there are later stages.
  step_result step(std::size_t count, function forward, function backward, stream_type stream, call_site site) {
    start("step", {count, 0}, stream, site);
    gradients_.start_step(stream);
    const std::size_t ahead = std::min(most_in_flight() - 1, count);
    leave_no_neighbour_waiting([&] {
      for (std::size_t index = 0; index < ahead; ++index) relay_forward(index, forward);
      if (ahead < count) with_previous(nullptr, &inputs_of(ahead));
      for (std::size_t index = 0; index < count; ++index) {
        const bool has_forward = index + ahead < count;
        if (has_forward) run_forward(index + ahead, forward);
        with_next(has_forward ? &outgoing_ : nullptr, &output_gradients_);
        run_backward(index, backward);
        with_previous(&outgoing_, index + ahead + 1 < count ? &inputs_of(index + ahead + 1) : nullptr);
      }
    });
    step_timer& timer = stages_->record().timer();
    timer.open(span_kind::reduction, &stream);
    const step_result result = gradients_.finish(stream, site);
    step_totals<Device>& totals = replica().bound().totals();
    link_.share_outcome(totals.numbers(), stream, site);
    totals.forget();
    if (count != 0) stages_->record().note_micro_batches(count);
    if (is_spot_check(timer.end_step(&stream))) stages_->note_memory(memory_bytes());
    if (replica().current().finished == 1 && stages_->size() > 1)
      compare_stage_samplers(*stages_, replica().comm(), site);
    return result;
  }

  void evaluate(std::size_t count, function forward, stream_type stream, call_site site) {
    start("evaluate", {count, 1}, stream, site);
    leave_no_neighbour_waiting([&] {
      for (std::size_t index = 0; index < count; ++index) relay_forward(index, forward);
    });
  }

  LOCKSTEP_DETAIL_COLD shard_listing list_shards() {
    shard_listing listing = replica().list_shards();
    const device_comm<Device>& replicas = replica().comm();
    const int copy_of = replicas.rank() != 0 ? replicas.group().job_rank(0).value() : no_rank;
    for (listed_shard& each : listing.shards) each.copy_of = listing.is_sharded ? no_rank : copy_of;
    listing.is_sharded = true;
    listing.stages.resize(static_cast<std::size_t>(stages_->size()));
    for (std::size_t stage = 0; stage < listing.stages.size(); ++stage)
      listing.stages[stage] = stages_->group().job_rank(static_cast<int>(stage)).value();
    const parameter_entries& entries = replica().bound().model().entries();
    for (const std::vector<parameter_entry>* kind : {&entries.trained, &entries.buffers}) {
      for (const parameter_entry& entry : *kind) {
        const tensor_view value = entry.value.view();
        const auto flat = [view = entry.value.view] {
          const tensor_view now = view();
          return now.subview(0, now.size());
        };
        listing.tensors.push_back({{slot(), 0, value.size(), 0}, entry.name, value, flat, copy_of});
      }
    }
    return listing;
  }

  std::size_t index() const noexcept override { return index_; }
  std::size_t in_flight_index() const noexcept override {
    return call_.is_evaluation != 0 ? 0 : index_ % inputs_.size();
  }
  std::size_t inputs() const noexcept override { return inputs_[in_flight_index()].size(); }

  tensor_view input(std::size_t which) const override {
    require(pass_, !is_first(), "input", "on the first stage, which reads the data itself");
    if (which >= inputs()) {
      stages_->refuse("`input` got ", which, ", but the stage before has given ", counted(inputs(), "output"),
                      " for micro-batch ", index_, "; call `add_output` there, for an empty micro-batch too");
    }
    return inputs_[in_flight_index()][which];
  }

  void add_output(const tensor_view& output) override {
    require(pass::forward, !is_last(), "add_output",
            "on the last stage, which computes the loss and calls `set_weight`");
    if (outgoing_.size() == most_stage_tensors)
      stages_->refuse("a stage may give ", most_stage_tensors, " outputs at most; join some into one tensor");
    keep("add_output", outgoing_.size(), output, output);
    ++outgoing_.header().tensors;
  }

  void set_weight(const weight_data& own) override {
    require(pass::forward, is_last(), "set_weight",
            "on a stage that is not the last; only the one with the loss calls it");
    require_valid(own, *stages_, Device::kind);
    weight_data known = own;
    if (own.on_device != nullptr) {
      alignas(double) std::array<std::byte, sizeof(double)> bytes{};
      stages_->device().enqueue(stream_,
                                [&] { stages_->device().load(bytes.data(), own.on_device, size_of(own.device_type)); });
      known.on_device = bytes.data();
      known.amount = known.read();
      known.on_device = nullptr;
      require_valid(known, *stages_, Device::kind);
    }
    if (const char* const why = call_.is_evaluation == 0 ? gradients_.objection_to(known) : nullptr)
      stages_->refuse(why);
    weight_ = known;
  }

  tensor_view output_gradient(std::size_t which) const override {
    require(pass::backward, !is_last(), "output_gradient", "on the last stage, which starts from its loss");
    if (which >= output_gradients_.size())
      stages_->refuse("`output_gradient` got ", which, ", but forward has given ",
                      counted(output_gradients_.size(), "output"));
    return output_gradients_[which];
  }

  void set_input_gradient(const tensor_view& gradient, std::size_t which) override {
    require(pass::backward, !is_first(), "set_input_gradient", "on the first stage, which has no stage before it");
    const tensor_view own = input(which);
    if (gradient.defined() && (gradient.size() != own.size() || gradient.type() != own.type() ||
                               !orders_agree(order_of(gradient), order_of(own)))) {
      stages_->refuse("`set_input_gradient` got ", describe(gradient), " for input ", which, " of micro-batch ", index_,
                      ", which is ", describe(own), "; give it that size, dtype and layout");
    }
    keep("set_input_gradient", which, gradient, gradient.defined() ? own : gradient);
    has_input_gradient_ = true;
  }

  void ready(std::size_t parameter) override {
    require(pass::backward, true, "ready", "");
    // A GPU runs all groups' calls in one order, so the last message to the stage before would wait for the buckets.
    if (Device::kind != memory_kind::host && !is_first()) return;
    if (index_ + 1 == call_.micro_batches) replica().reducer().ready(parameter, stream_);
  }

  void skip(std::size_t parameter) override {
    require(pass::backward, true, "skip", "");
    gradients_.skip(parameter, index_, call_.micro_batches, stream_);
  }

 private:
  enum class pass : std::uint8_t { none, forward, backward };

  bool is_first() const noexcept { return stages_->rank() == 0; }
  bool is_last() const noexcept { return stages_->rank() + 1 == stages_->size(); }
  parcel<Device>& inputs_of(std::size_t index) noexcept {
    return inputs_[call_.is_evaluation != 0 ? 0 : index % inputs_.size()];
  }

  LOCKSTEP_DETAIL_COLD bool holds(const void* data) {
    const bound_model& model = replica().bound().model();
    for (std::size_t index = 0; index < model.size(); ++index) {
      if (slice_of(model.value(index)).holds(data)) return true;
    }
    return false;
  }

  void require(pass wanted, bool is_right_stage, const char* name, const char* wrong_stage) const {
    if (pass_ != wanted)
      stages_->refuse("`", name, "` is for ", wanted == pass::forward ? "forward" : "backward", " only");
    if (!is_right_stage) stages_->refuse("`", name, "` was called ", wrong_stage);
  }

  void start(const char* name, const stage_call& made, stream_type stream, call_site site) {
    require_idle(name);
    if (stages_->device().capturing(stream))
      stages_->refuse("a CUDA graph cannot capture a pipeline, which waits for shapes; capture each stage's compute");
    if (!has_warned_of_sampler_) has_warned_of_sampler_ = warn_of_dealing_to_stages(*stages_, replica().comm());
    call_ = made;
    stream_ = stream;
    site_ = site;
  }

  /// The other stages are in the middle of their schedules, so the program cannot catch an exception and go on.
  template <class Work>
  void leave_no_neighbour_waiting(const Work& work) {
    try {
      work();
    } catch (const std::exception& failure) {
      give_up(concat(": ", failure.what()));
      throw;
    } catch (...) {
      give_up({});
      throw;
    }
  }

  LOCKSTEP_DETAIL_COLD void give_up(const std::string& cause) {
    pass_ = pass::none;
    stages_->monitor().halt(error(error_kind::rank_lost, "left a pipeline's step with an exception" + cause));
  }

  void with_previous(const parcel<Device>* out, parcel<Device>* in) {
    if (!is_first()) link_.exchange(stages_->rank() - 1, out, in, call_, stream_, site_);
  }

  void with_next(const parcel<Device>* out, parcel<Device>* in) {
    if (!is_last()) link_.exchange(stages_->rank() + 1, out, in, call_, stream_, site_);
  }

  void run(pass which, std::size_t index, function program) {
    index_ = index;
    pass_ = which;
    program(*this);
    pass_ = pass::none;
  }

  void relay_forward(std::size_t index, function forward) {
    with_previous(nullptr, &inputs_of(index));
    run_forward(index, forward);
    with_next(&outgoing_, nullptr);
  }

  void run_forward(std::size_t index, function forward) {
    outgoing_.clear(call_);
    weight_.reset();
    run(pass::forward, index, forward);
    if (is_last() && call_.is_evaluation == 0 && !weight_) {
      stages_->refuse("the last stage's forward has not called `set_weight` for micro-batch ", index,
                      "; give it mean_over or sum_over the samples or tokens behind its loss, which may be 0");
    }
  }

  void run_backward(std::size_t index, function backward) {
    const weight_data own = is_last() ? weight_.value_or(weight_data{}) : output_gradients_.header().weight();
    const bool ends_step = index + 1 == call_.micro_batches;
    const parcel<Device>& given = inputs_of(index);
    outgoing_.clear(call_, given.size());
    outgoing_.header().set_weight(own);
    has_input_gradient_ = false;
    stages_->record().timer().add_weight(own.amount);
    gradients_.before_backward(own, ends_step, stream_, site_);
    run(pass::backward, index, backward);
    for (std::size_t which = 0; !has_input_gradient_ && own.amount != 0 && which < given.size(); ++which) {
      if (given[which].size() == 0 || !is_floating(given[which].type())) continue;
      stages_->refuse("backward has not called `set_input_gradient` for micro-batch ", index,
                      ", so the earlier stages would learn nothing; if that is meant, give it tensor_view()");
    }
    gradients_.after_backward(own, ends_step, stream_);
  }

  /// Copies a tensor of the program's, which may be gone when its function returns, into `outgoing_`.
  void keep(const char* name, std::size_t which, const tensor_view& given, const tensor_view& like) {
    stages_->arguments().require_usable(name, given, false);
    if (given.size() != 0 && given.memory() != Device::kind)
      stages_->refuse("`", name, "` got a tensor in ", describe(given.memory()), "; pass one in ",
                      describe(Device::kind));
    if (const std::string where = given.size() != 0 ? stages_->misplacement(given.data()) : ""; !where.empty())
      stages_->refuse("the tensor for `", name, "` is ", where);
    Device& device = stages_->device();
    const tensor_view& kept = outgoing_.put(device, which, like);
    if (given.size() != 0) device.enqueue(stream_, [&] { device.copy(kept.data(), given.data(), given.size_bytes()); });
  }

  shared_comm stages_;
  stage_link<Device> link_;
  stage_gradients<Device> gradients_;
  std::optional<dealt_memory> dealt_;
  bool has_warned_of_sampler_ = false;
  std::vector<parcel<Device>> inputs_;  ///< One for each micro-batch in flight.
  parcel<Device> output_gradients_;
  parcel<Device> outgoing_;  ///< What the last forward or backward has given. It is sent before the next one runs.

  // The call under way.
  stage_call call_;
  stream_type stream_{};
  call_site site_;
  pass pass_ = pass::none;
  std::size_t index_ = 0;
  std::optional<weight_data> weight_;  ///< On the last stage, where each backward follows its forward at once.
  bool has_input_gradient_ = false;
};

}  // namespace lockstep::detail
