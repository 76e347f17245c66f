// A group on a device: it numbers, logs and times each call, and hands it to the transport.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "lockstep/detail/device/device_clock.hpp"
#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/detail/group/message_batch.hpp"
#include "lockstep/detail/trace/traffic.hpp"

namespace lockstep::detail {

/// The collectives are called inside a task of the device, with the device's memory. In a group of one they never
/// reach the transport.
template <class Device>
class device_comm final : public any_comm {
 public:
  using stream_type = typename Device::stream_type;

  /// `connect(group&)` gives the group's transport.
  template <class Connect>
  device_comm(std::unique_ptr<detail::group> members, std::shared_ptr<sampler_record> of_job,
              std::shared_ptr<sampler_record> of_group, const Connect& connect)
      : any_comm(std::move(members), Device::kind, std::move(of_job), std::move(of_group)),
        transport_(connect(group())) {}

  detail::transport<Device>& transport() const noexcept { return *transport_; }
  Device& device() const noexcept { return device_; }
  message_batch& messages() noexcept { return messages_; }
  stream_type stream() const noexcept { return stream_; }
  void set_stream(stream_type stream) noexcept { stream_ = stream; }

  /// While no call is under way. From now on its calls count in the steps of `stepping`, unless it has steps of its
  /// own.
  void count_calls_in(const any_comm& stepping) {
    counted_in_ = stepping.group().record();
    counted_in_->note_replicas(size());
  }

  /// 0 for the first model bound to this group, then 1, and so on.
  std::uint64_t number_binding() noexcept { return bindings_++; }

  /// Outside a task, on every member. Blocks.
  LOCKSTEP_DETAIL_COLD std::shared_ptr<device_comm> split(int colour, int key, call_site site) {
    monitor().throw_if_failed();
    device_.wait();
    std::unique_ptr<detail::group> chosen = group().split(colour, key, site);
    auto of_group = chosen->size() == size() ? samplers() : std::make_shared<sampler_record>();
    auto part = std::make_shared<device_comm>(std::move(chosen), job_samplers(), std::move(of_group),
                                              [&](detail::group& members) { return transport_->split(members); });
    part->set_stream(stream_);
    return part;
  }

  void check(call_site site) override {
    monitor().throw_if_failed();
    device_.wait();
    if (size() > 1) transport_->verify(site);
  }

  bool capturing(const void* stream) const override {
    return device_.capturing(*static_cast<const stream_type*>(stream));
  }
  std::size_t device_bytes_in_use() const override { return device_.memory_in_use(); }

  int gpu() const noexcept override {
    if constexpr (Device::kind != memory_kind::host) return device_.gpu();
    return -1;
  }

  void make_current() const override {
    if constexpr (Device::kind != memory_kind::host) device_.make_current_here();
  }

  network* network_between_hosts() const noexcept override { return transport_->network_between_hosts(); }

  std::string misplacement([[maybe_unused]] const void* data) const override {
    if constexpr (Device::kind != memory_kind::host) return device_.misplacement(data);
    return {};
  }

  void download(void* host_to, const void* from, std::size_t bytes) override {
    device_.enqueue(stream_, [&] { device_.load(host_to, from, bytes); });
  }

  void upload(void* to, const void* host_from, std::size_t bytes) override {
    device_.enqueue(stream_, [&] { device_.store(to, host_from, bytes); });
    device_.wait();
  }

  /// Outside a task: runs `work()` as one, on the user's tensors, which on a GPU may be in host memory.
  template <class Work>
  void run(stream_type stream, span<operand> operands, const Work& work) {
    staging_.run(group(), device_, stream, operands, work);
  }

  /// The same for `work(inout)`.
  template <class Work>
  void run_in_place(stream_type stream, const tensor_view& inout, const Work& work) {
    operand only{&inout, true, true};
    run(stream, {&only, 1}, [&] { work(only.on_device); });
  }

  /// The same for `work(from, to)`.
  template <class Work>
  void run_from_to(stream_type stream, const tensor_view& from, const tensor_view& to, const Work& work) {
    std::array<operand, 2> both{operand{&from, true, false}, operand{&to, false, true}};
    run(stream, both, [&] { work(both[0].on_device, both[1].on_device); });
  }

  void barrier(const call_context& context) {
    make(group().call_of(context, operation::barrier, {nullptr, 0, dtype::u8}),
         [&](const call& made) { transport_->barrier(made); });
  }

  void all_reduce(const call_context& context, slice inout, reduce_op op) {
    make(group().call_of(context, operation::all_reduce, inout, op),
         [&](const call& made) { transport_->all_reduce(made, inout); });
  }

  /// Inside a task of `inner`, another group of this rank's, in whose order it goes.
  void all_reduce_within(const device_comm& inner, const call_context& context, slice inout, reduce_op op) {
    if (size() > 1) device_.enqueue(inner.queue(), [&] { all_reduce(context, inout, op); });
  }

  /// For a transport that has `grouped` collectives, in a group of more than one. It is logged as `asked`.
  void all_reduce_together(call asked, slice_list runs, stream_type stream) {
    std::size_t bytes = 0;
    for (const slice& run : runs) bytes += run.bytes();
    make({&asked, 1}, bytes, [&] { transport_->grouped()->all_reduce_together(asked, runs, stream); }, &stream);
  }

  /// For a call whose data travels with another.
  void log_only(call asked) { const detail::group::logged_scope logged(group(), {&asked, 1}); }

  void reduce(const call_context& context, slice inout, reduce_op op, int root) {
    make(group().call_of(context, operation::reduce, inout, op, root),
         [&](const call& made) { transport_->reduce(made, inout); });
  }

  void broadcast(const call_context& context, slice inout, int root) {
    make(group().call_of(context, operation::broadcast, inout, reduce_op::sum, root),
         [&](const call& made) { transport_->broadcast(made, inout); });
  }

  void reduce_scatter(const call_context& context, slice whole, void* mine, partition parts, reduce_op op) {
    const auto perform = [&](const call& made) { transport_->reduce_scatter(made, whole, mine, parts); };
    if (!make(group().call_of(with_layout(context, parts), operation::reduce_scatter, whole, op), perform))
      copy(mine, whole.data, whole);
  }

  void all_gather(const call_context& context, const void* mine, slice whole, partition parts) {
    const auto perform = [&](const call& made) { transport_->all_gather(made, mine, whole, parts); };
    if (!make(group().call_of(with_layout(context, parts), operation::all_gather, whole), perform))
      copy(whole.data, mine, whole);
  }

  /// Also makes a gather or a scatter, as `kind` and `root` say.
  void all_to_all(const call_context& context, slice out, partition sent, slice in, partition received,
                  operation kind = operation::all_to_all, int root = -1) {
    call asked = group().call_of(context, kind, {nullptr, 0, out.type}, reduce_op::sum, root);
    for (int peer = 0; peer < size(); ++peer) {
      asked.balance += pair_hash(rank(), peer, sent.count(peer)) - pair_hash(peer, rank(), received.count(peer));
    }
    const auto perform = [&](const call& made) { transport_->all_to_all(made, out, sent, in, received); };
    if (!make({&asked, 1}, out.bytes() - sent.count(rank()) * size_of(out.type), [&] { perform(asked); }))
      copy(in.data, out.data, in);
  }

  /// Outside a task: posts what has been added to `messages()` together.
  void send_receive(const call_context& context, stream_type stream) {
    monitor().throw_if_failed();
    run(stream, messages_.checked_operands(), [&] {
      messages_.copy_own(device_);
      const std::size_t bytes = messages_.prepare(context);
      if (!messages_.calls().empty())
        make(messages_.calls(), bytes, [&] { transport_->send_receive(messages_.transfers()); });
    });
  }

  /// Logs and times a call while `perform(call)` runs. In a group of one it does neither, and returns false.
  template <class Perform>
  bool make(call asked, const Perform& perform) {
    return make({&asked, 1}, asked.signature.count * size_of(asked.signature.type), [&] { perform(asked); });
  }

 private:
  template <class Perform>
  bool make(span<call> together, std::size_t bytes, const Perform& perform, const stream_type* stream = nullptr) {
    monitor().throw_if_failed();
    if (size() == 1) return false;
    const detail::group::logged_scope logged(group(), together);
    const bool is_lent = counted_in_ && !is_timed();
    step_timer& timer = is_lent ? counted_in_->timer() : record().timer();
    const stream_type own_queue = queue();
    if (is_lent && stream == nullptr) stream = &own_queue;
    const open_span timed = start_span(timer, together[0].signature, bytes, stream);
    perform();
    timer.close(timed, stream);
    return true;
  }

  open_span start_span(step_timer& timer, const call_signature& made, std::size_t bytes,
                       const stream_type* stream) const noexcept {
    if (made.kind == operation::replay) return {};  // A graph holds compute too.
    const bool may_hide = made.reason == purpose::bucket || made.reason == purpose::step_begin || made.is_about_unit();
    const auto sent = static_cast<std::size_t>(share_sent(made.kind, size()) * static_cast<double>(bytes));
    return timer.open(may_hide ? span_kind::gradient_call : span_kind::call, stream, sent);
  }

  stream_type queue() const noexcept {
    if constexpr (Device::kind != memory_kind::host) return device_.queue();
    return {};
  }

  void start_clock() override { clock_.start(); }

  static std::uint64_t pair_hash(int from, int to, std::size_t count) noexcept {
    return fold(static_cast<std::uint64_t>(from) << 32U | static_cast<std::uint64_t>(to), count);
  }

  /// The user's uneven counts must agree too. The library's own follow from what set-up has checked.
  static call_context with_layout(const call_context& context, partition parts) noexcept {
    if (context.reason != purpose::user || parts.is_even()) return context;
    std::uint64_t counts = 0;
    for (int rank = 0; rank < parts.ranks(); ++rank) counts = fold(counts, parts.count(rank));
    return context.with_tag(counts);
  }

  void copy(void* to, const void* from, const slice& extent) {
    if (to != from && extent.count != 0) device_.copy(to, from, extent.bytes());
  }

  std::unique_ptr<detail::transport<Device>> transport_;
  Device& device_ = transport_->device();
  device_clock<Device> clock_{device_, record().timer()};
  host_staging<Device> staging_;
  message_batch messages_{group(), arguments()};
  std::shared_ptr<group_record> counted_in_;
  stream_type stream_{};
  std::uint64_t bindings_ = 0;
};

}  // namespace lockstep::detail
