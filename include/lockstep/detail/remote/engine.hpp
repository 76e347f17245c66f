// A rank's service: it turns calls and answers into frames, and frames into work for handlers and results for callers.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/detail/group/any_comm.hpp"
#include "lockstep/detail/remote/call_table.hpp"
#include "lockstep/detail/remote/function_table.hpp"
#include "lockstep/detail/remote/gpu_queue.hpp"
#include "lockstep/detail/remote/object_table.hpp"
#include "lockstep/detail/remote/quiescence.hpp"
#include "lockstep/detail/remote/stall_watch.hpp"
#include "lockstep/remote/service.hpp"

namespace lockstep::detail::rpc {

class engine final : public endpoint, private frame_receiver {
 public:
  /// On every member of `ranks`, and blocks.
  LOCKSTEP_DETAIL_COLD engine(any_comm& ranks, std::shared_ptr<any_comm> gpu,
                              std::vector<registered_function> functions, const remote::service_options& chosen,
                              call_site site)
      : group_(ranks.group().split(0, 0, site, purpose::remote_calls)),
        gpu_(gpu ? std::make_unique<gpu_queue>(std::move(gpu)) : nullptr),
        functions_(std::move(functions)),
        mailbox_(*group_, ranks.network_between_hosts(), chosen.largest_message_bytes, *this),
        handlers_(mailbox_, chosen.concurrent_handlers, [this](incoming_call& call) { run(call); }),
        calls_(mailbox_, *group_, chosen.timeout_seconds > 0 ? chosen.timeout_seconds : default_timeout()),
        arriving_(static_cast<std::size_t>(group_->size())) {
    rank = group_->rank();
    size = group_->size();
    rules = {this, gpu_.get(), chosen.largest_message_bytes};
    functions_.compare(*group_, chosen.largest_message_bytes, site);
  }

  LOCKSTEP_DETAIL_COLD void start(remote::service& owner) override {
    facade = &owner;
    on_failure_ = monitor_.on_failure([this] {
      handlers_.stop();
      calls_.close(monitor_.cause().as_error());
    });
    listener_ = start_service_thread("calls", [this] {
      mailbox_.listen([this] {
        calls_.tick();
        handlers_.tick();
        stalls_.tick(has_shut_down_.load());
      });
    });
  }

  LOCKSTEP_DETAIL_COLD void shut_down(call_site site, bool gives_up) override {
    if (process_.is_inherited()) return leave_to_parent();
    if (const handler_pool::worker* own = handler_pool::this_worker(); own != nullptr && &own->pool == &handlers_)
      refuse("a handler cannot shut its own service down, since that waits for it; let it tell the program's thread");
    if (has_shut_down_.exchange(true)) return;
    if (gives_up) {
      monitor_.halt(error(error_kind::rank_lost,
                          "left the scope of its remote::service with an exception, while "
                          "others may call it; catch that inside the scope to go on"));
      return stop(true);
    }
    try {
      await_quiescence(*group_, mailbox_, handlers_, calls_, site);
      stop(false);
    } catch (const std::exception& failure) {
      monitor_.report(fault_of(failure, job_rank(rank).value()));
      stop(true);
      throw;
    }
  }

  void call(int callee, const std::shared_ptr<pending_call>& made, message_writer& arguments) override {
    require_usable();
    const std::string& name = made->function.name;
    if (callee < 0 || callee >= size)
      refuse("cannot call '", name, "' on rank ", callee, ": its service has ", counted(size, "rank"),
             group_->suffix());
    const handler_pool::worker* const nested_in = handler_pool::this_worker();
    if (nested_in != nullptr && nested_in->pool.waiting() >= most_waiting_handlers)
      refuse("cannot call '", name, "': ", most_waiting_handlers,
             " of its handlers wait in calls; is the recursion endless?");
    made->depth =
        static_cast<std::uint8_t>(nested_in != nullptr ? nested_in->depth % call_table::deepest_window + 1 : 0);
    frame_header header{frame_kind::call, made->depth};
    header.name_hash = made->function.name_hash;
    header.signature_hash = made->function.signature_hash;
    header.charge = checked_size(arguments, [&] { return concat("the arguments of '", name, "' come"); });
    made->callee = callee;
    made->charge = header.charge;
    header.call = calls_.enter(made, arguments);
    send(callee, header, arguments, made->deadline - made->started);
  }

  void wait(pending_call& made, double most_seconds) override {
    if (process_.is_inherited()) require_usable();
    calls_.wait(made, most_seconds);
  }

  void abandon(pending_call& made) noexcept override {
    if (!process_.is_inherited()) calls_.abandon(made);
  }

  void answer(return_address to, message_writer& result, incoming_call* running) override {
    checked_size(result, [] { return "its result comes"; });
    send_answer(frame_kind::answer, to, result, running);
  }

  void answer_with_failure(return_address to, const std::exception_ptr& cause) noexcept override {
    send_failure(to, call_failure::of(cause, job_rank(rank)), nullptr);
  }

  void add_function(registered_function function) override {
    require_usable();
    functions_.add(std::move(function));
  }

  any_handle share(owned_object object) override {
    require_usable();
    return make_handle({static_cast<std::uint64_t>(rank), objects_.add(std::move(object)), 0});
  }

  owned_object find(const reference& handle) override {
    require_usable();
    if (handle.owner != rank) {
      refuse("`local` was called on a handle to an object of rank ", job_rank(handle.owner).value(),
             "'s; call a method, or `fetch` a copy");
    }
    owned_object found = objects_.find(handle.object);
    message_reader::require(found.value != nullptr);
    return found;
  }

  void release(const reference& handle) noexcept override {
    if (is_out_of_use()) return;
    const release_record gone{handle.object, handle.generation, handle.copies.load()};
    if (handle.owner == rank) return release_here(gone);
    frame_header header{frame_kind::release};
    header.body_bytes = sizeof gone;
    mailbox_.post_note(handle.owner, wire_writer().put(header).put(gone).bytes());
  }

  global_rank job_rank(int member) const noexcept override { return group_->job_rank(member); }
  void warn_once(const std::string& subject, const std::string& text) override { calls_.warn_once(subject, text); }

 private:
  static constexpr int most_waiting_handlers = 4096;

  /// A sender's frame, between its body and the end of its bulk.
  struct arrival {
    std::unique_ptr<incoming_call> call;
    std::shared_ptr<pending_call> answered;
    std::exception_ptr failure;
  };

  /// The library's own work, which takes its turn with the handlers.
  struct internal_call final : incoming_call {
    explicit internal_call(std::function<void(incoming_call&)> task) noexcept : work(std::move(task)) {}
    void read(message_reader& /*arguments*/) override {}
    void run(endpoint& /*service*/) override { work(*this); }
    std::function<void(incoming_call&)> work;
  };

  /// Of nested calls the outermost expires first, and blames a callee that only waits for the stopped rank.
  double default_timeout() const noexcept {
    return monitor_.timeout_seconds() + std::max(1.0, monitor_.timeout_seconds() / 10);
  }

  bool is_out_of_use() const noexcept { return has_stopped_.load() || process_.is_inherited() || monitor_.failed(); }

  error after_shutdown() const {
    return {error_kind::usage, job_rank(rank), "its remote::service has shut down, and was used afterwards"};
  }

  void require_usable() const {
    if (!is_out_of_use()) return;
    monitor_.throw_if_failed();
    if (process_.is_inherited()) refuse("a process that it has forked used its remote::service");
    throw after_shutdown();
  }

  /// A forked child has none of the threads, and must not destroy what they were changing.
  void leave_to_parent() {
    if (!self_in_child_) self_in_child_ = shared_from_this();
  }

  LOCKSTEP_DETAIL_COLD void stop(bool gives_up) {
    if (!has_stopped_.exchange(true)) {
      on_failure_.reset();
      handlers_.stop();
      calls_.close(gives_up ? monitor_.cause().as_error() : after_shutdown());
      // The listener may have to free a handler.
      while (gives_up && !handlers_.has_ended()) pause_for(0.001);
      mailbox_.stop_listening();
      listener_.join();
      handlers_.join();
    }
    mailbox_.close(gives_up);
    // These hold handles, which hold this.
    arriving_.clear();
    objects_.clear();
    functions_.clear();
  }

  template <class Subject>
  std::size_t checked_size(const message_writer& contents, const Subject& subject) const {
    const std::size_t sent =
        contents.body.size() + contents.handles.size() * sizeof(handle_record) + contents.bulk_bytes;
    if (const std::size_t bytes = std::max(sent, contents.container_bytes); bytes > rules.largest_bytes) {
      refuse(subject(), " to ", bytes, " bytes, and the limit is ", rules.largest_bytes,
             "; send less at a time, or raise service_options::largest_message_bytes on every rank");
    }
    for (const any_handle& each : contents.handles) {
      if (each->service.get() != this) refuse(subject(), " with a handle of another remote::service");
    }
    return sent + contents.container_bytes;
  }

  /// From here on the frame arrives, or the job fails. So the handles in it count as copied.
  void send(int peer, frame_header& header, message_writer& contents, double most_seconds) noexcept {
    for (const any_handle& each : contents.handles) {
      ++each->copies;
      contents.put(handle_record{static_cast<std::uint64_t>(each->owner), each->object, each->generation + 1});
    }
    header.handles = static_cast<std::uint32_t>(contents.handles.size());
    header.body_bytes = contents.body.size();
    header.bulk_bytes = contents.bulk_bytes;
    std::array<piece, 2> front{piece{&header, sizeof header}, piece{contents.body.data(), contents.body.size()}};
    if (contents.bulk.empty()) return mailbox_.send(peer, front, most_seconds);
    contents.bulk.insert(contents.bulk.begin(), front.begin(), front.end());
    mailbox_.send(peer, contents.bulk, most_seconds);
  }

  static frame_header credit_for(incoming_call& done, frame_kind kind) noexcept {
    done.holds_credit = false;
    frame_header header{kind, done.depth, 1};
    header.call = done.from.call;
    header.charge = done.charge;
    return header;
  }

  void send_answer(frame_kind kind, return_address to, message_writer& contents, incoming_call* running) noexcept {
    if (is_out_of_use()) return;
    frame_header header = running != nullptr ? credit_for(*running, kind) : frame_header{kind};
    header.call = to.call;
    // The caller's next call may come before this thread is back to polling.
    if (running != nullptr) handler_pool::this_worker()->poller.begin();
    send(to.caller, header, contents, monitor_.timeout_seconds());
    handlers_.hold_back_if_stalled(to.caller);
  }

  LOCKSTEP_DETAIL_COLD void send_failure(return_address to, const call_failure& failure,
                                         incoming_call* running) noexcept {
    message_writer out(rules);
    out.body = failure.encode();
    send_answer(frame_kind::failure, to, out, running);
  }

  void run(incoming_call& call) noexcept {
    try {
      if (gpu_) gpu_->make_current();
      call.rest.finish();
      call.run(*this);
    } catch (...) {
      const call_failure failure = call_failure::of(std::current_exception(), job_rank(rank));
      if (!call.is_deferred && call.holds_credit) return send_failure(call.from, failure, &call);
      if (!is_out_of_use())
        warn_once(concat("late ", call.name),
                  concat("the handler of '", call.name, "' threw after it had answered: ", failure.text));
    }
    if (call.holds_credit)
      mailbox_.post_note(call.from.caller, wire_writer().put(credit_for(call, frame_kind::credit)).bytes());
  }

  any_handle make_handle(const handle_record& record) {
    message_reader::require(record.owner < static_cast<std::uint64_t>(size));
    auto made = std::make_shared<reference>();
    made->owner = static_cast<int>(record.owner);
    made->object = record.object;
    made->generation = record.generation;
    made->service = shared_from_this();
    return made;
  }

  void release_here(const release_record& gone) {
    std::shared_ptr<void> last = objects_.release(gone);
    if (!last) return;
    auto destroy =
        std::make_unique<internal_call>([last = std::move(last)](incoming_call& /*own*/) mutable { last.reset(); });
    destroy->holds_credit = false;
    handlers_.submit(std::move(destroy));
  }

  void open_frame(int sender, const frame_header& header, std::string_view body, std::vector<place>& bulk) override {
    message_reader::require(header.depth <= call_table::deepest_window);
    std::vector<any_handle> handles;
    const std::string_view values = body.substr(0, body.size() - header.handles * sizeof(handle_record));
    for (wire_reader in(body.substr(values.size())); !in.done();)
      handles.push_back(make_handle(in.get<handle_record>()));
    const auto read = [&](auto& target, bool may_lend) {
      message_reader in(rules, values, header.bulk_bytes, handles, bulk, target.rest, may_lend);
      try {
        target.read(in);
        in.require_end();
        return std::exception_ptr();
      } catch (...) {
        bulk.clear();
        return std::current_exception();
      }
    };

    arrival& own = arriving_[static_cast<std::size_t>(sender)];
    if (header.kind == frame_kind::release) {
      release_here(wire_reader(values).get<release_record>());
    } else if (header.kind == frame_kind::call) {
      own.call = functions_.make_call(header);
      if (!own.call) {
        own.call = refusal(functions_.explain_misfit(header));
      } else if (const std::exception_ptr cause = read(*own.call, true)) {
        own.call = refusal(call_failure::of(cause, job_rank(rank)));
      }
    } else if (header.kind != frame_kind::credit) {
      own.answered = calls_.find(sender, header.call);
      if (!own.answered) return;
      if (header.kind == frame_kind::failure) {
        own.failure =
            call_failure::decode(values).as_exception(own.answered->function, job_rank(rank), job_rank(sender));
      } else if (const std::exception_ptr cause = read(*own.answered, false)) {
        const call_failure unread = call_failure::of(cause, job_rank(rank));
        own.failure = std::make_exception_ptr(
            error(unread.kind, job_rank(rank),
                  concat("cannot take the result of '", own.answered->function.name, "': ", unread.text)));
      }
    }
  }

  void close_frame(int sender, const frame_header& header) override {
    arrival own = std::exchange(arriving_[static_cast<std::size_t>(sender)], {});
    if (header.returns_credit != 0) calls_.give_room(sender, header);
    if (own.answered) calls_.finish(*own.answered, std::exchange(own.failure, nullptr));
    if (!own.call) return;
    own.call->from = {sender, header.call};
    own.call->depth = header.depth;
    own.call->charge = header.charge;
    handlers_.submit(std::move(own.call));
  }

  /// A receiver must not send, so the failure takes the call's place in the queue.
  LOCKSTEP_DETAIL_COLD std::unique_ptr<incoming_call> refusal(call_failure failure) {
    return std::make_unique<internal_call>(
        [this, failure = std::move(failure)](incoming_call& own) { send_failure(own.from, failure, &own); });
  }

  const std::unique_ptr<group> group_;
  monitor& monitor_ = group_->monitor();
  const process_mark process_;
  const std::unique_ptr<gpu_queue> gpu_;
  function_table functions_;
  object_table objects_;
  mailbox mailbox_;
  handler_pool handlers_;
  call_table calls_;
  stall_watch stalls_{*group_, mailbox_, handlers_, calls_};
  std::vector<arrival> arriving_;  // by sender
  std::atomic<bool> has_shut_down_{false};
  std::atomic<bool> has_stopped_{false};
  std::thread listener_;
  subscription on_failure_;
  std::shared_ptr<endpoint> self_in_child_;
};

}  // namespace lockstep::detail::rpc
