// The trainers' side of an optimizer's step. The first of them hears of every pass, and calls each owner twice: to sum
// the gradients, and then, if all are finite, to update.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/engine/weight_check.hpp"
#include "lockstep/detail/group/same_value.hpp"
#include "lockstep/detail/remote/gradient_store.hpp"

namespace lockstep::detail::rpc {

class step_leader {
 public:
  /// On every trainer, and blocks.
  LOCKSTEP_DETAIL_COLD step_leader(endpoint& service, any_comm* trainers, const std::vector<any_handle>& objects,
                                   call_site site)
      : service_(service.shared_from_this()) {
    if (objects.empty()) service.refuse("a remote::optimizer needs a handle to at least one object");
    std::string names;
    for (const any_handle& each : objects) {
      if (!each || each->service != service_)
        service.refuse("a remote::optimizer was given an empty handle, or one of another service");
      std::vector<any_handle>& of_owner = by_owner_[each->owner];
      for (const any_handle& other : of_owner) {
        if (other->object == each->object) service.refuse("a remote::optimizer was given one object twice");
      }
      of_owner.push_back(each);
      names += concat(names.empty() ? "" : ", ", "object ", each->object, " of rank ",
                      service.job_rank(each->owner).value());
    }
    if (trainers == nullptr) return;
    const auto turn = trainers->take_turn(site);
    trainers->check(site);
    // Its own, so that a step may come while the trainers' communicator is reducing.
    group_ = trainers->group().split(0, 0, site, purpose::remote_step);
    require_same_text(*group_, "what a remote::optimizer steps (make each object once, and pass its handle on)", names,
                      site);
  }

  remote::step_outcome step(const std::vector<remote::weighted_pass>& passes, const remote::step_options& chosen,
                            call_site site) {
    if (!(chosen.clip_norm >= 0) || !is_finite(chosen.clip_norm) || chosen.other_norm < 0)
      service_->refuse("a step's clip_norm must be finite, and neither it nor other_norm below 0");
    service_->gradients->note_step();
    std::vector<share> shares;
    shares.reserve(passes.size());
    for (const remote::weighted_pass& each : passes) shares.push_back(share_of(each, shares));
    const std::string own = wire_writer().put_list(std::vector{chosen}).put_list(shares).bytes();
    const auto lead = [this](const std::vector<std::string>& parts) { return try_to_lead(parts); };
    const std::string verdict =
        group_ ? group_->decide(operation::exchange, {purpose::remote_step, site}, own, lead) : lead({own});
    for (const remote::weighted_pass& each : passes) {
      if (const auto& pass = access::state(each.pass)) pass->end();
    }

    wire_reader in(verdict);
    const auto ended = in.get<ending>();
    if (ended == ending::done) return in.get_list<remote::step_outcome>().at(0);
    const fault cause = decode_fault(in.get_text());
    if (ended == ending::handler_threw) throw remote::handler_error(cause.kind, global_rank(cause.rank), cause.text);
    throw cause.as_error();
  }

 private:
  enum class ending : std::uint8_t { done, failed, handler_threw };

  /// One pass, as the first trainer hears of it.
  struct share {
    pass_id pass;
    double amount;
    double to_sum;  ///< Turns its gradients into a sum over its samples.
    std::uint32_t has_data;
    std::uint32_t keeps_sum;
  };

  share share_of(const remote::weighted_pass& given, const std::vector<share>& before) const {
    weight_data weight = access::state(given.weight);
    std::shared_ptr<void> on_host;
    if (weight.on_device != nullptr && service_->rules.gpu != nullptr) {
      on_host = allocate_bytes(size_of(weight.device_type));
      service_->rules.gpu->download(on_host.get(), weight.on_device, size_of(weight.device_type));
      weight.on_device = on_host.get();
    }
    require_valid(weight.read(), weight.loss_scale, *service_);

    const std::shared_ptr<pass_state>& pass = access::state(given.pass);
    if (!pass && weight.read() == 0) return {{}, 0, 0, weight.has_data, weight.keeps_sum};
    if (!pass || !pass->is_root || pass->service != service_)
      service_->refuse("a step takes passes that this rank has made from the optimizer's service");
    for (const share& each : before) {
      if (each.pass.number == pass->id.number)
        service_->refuse("a step was given one pass twice; make one for each micro-batch");
    }
    const std::vector<any_handle> gradients = pass->gradients();
    if (weight.read() != 0) {
      if (pass->is_spoilt)
        service_->refuse(
            "a pass whose backward has failed may hold only some of its gradients; step with a new pass, or a weight "
            "of 0");
      warn_of_gaps(*pass, gradients);
    }
    return {pass->id, weight.read(), weight.to_sum() / weight.loss_scale, weight.has_data, weight.keeps_sum};
  }

  void warn_of_gaps(pass_state& pass, const std::vector<any_handle>& gradients) const {
    const auto name = [this](int rank) { return concat("rank ", service_->job_rank(rank).value()); };
    if (pass.lacks_backward())
      service_->warn_once("no backward",
                          "a step counts the samples of a pass in which a remote call has had no backward; run that, "
                          "or release its node");
    for (const any_handle& each : gradients) {
      if (by_owner_.count(each->owner) != 0) continue;
      service_->warn_once("unstepped owner",
                          concat("a step leaves out ", name(each->owner),
                                 ", where its pass has gradients; its remote::optimizer has no object of that rank's"));
    }
    for (const int rank : pass.ranks_without_gradients()) {
      if (by_owner_.count(rank) == 0) continue;
      service_->warn_once("no add_gradient",
                          concat("a pass's backward on ", name(rank),
                                 " has left no gradient for its parameters; it must hand each to `add_gradient`"));
    }
  }

  std::string try_to_lead(const std::vector<std::string>& parts) {
    try {
      return wire_writer().put(ending::done).put_list(std::vector{lead(parts)}).bytes();
    } catch (const std::exception& failure) {
      const bool is_handlers = dynamic_cast<const remote::handler_error*>(&failure) != nullptr;
      const fault cause = fault_of(failure, service_->job_rank(service_->rank).value());
      return wire_writer()
          .put(is_handlers ? ending::handler_threw : ending::failed)
          .put_text(encode_fault(cause))
          .bytes();
    }
  }

  remote::step_outcome lead(const std::vector<std::string>& parts) {
    const auto chosen = wire_reader(parts[0]).get_list<remote::step_options>().at(0);
    std::vector<share> shares;
    remote::step_outcome outcome;
    outcome.end_of_data = true;
    std::optional<bool> keeps_sum;
    for (std::size_t trainer = 0; trainer < parts.size(); ++trainer) {
      wire_reader in(parts[trainer]);
      const auto theirs = in.get_list<remote::step_options>().at(0);
      bool agrees =
          theirs.clip_norm == chosen.clip_norm &&
          (theirs.other_norm == chosen.other_norm || (!is_finite(theirs.other_norm) && !is_finite(chosen.other_norm)));
      const std::vector<share> own = in.get_list<share>();
      for (const share& each : own) {
        shares.push_back(each);
        outcome.total_weight += each.amount;
      }
      outcome.end_of_data = outcome.end_of_data && !own.empty() && own.back().has_data == 0;
      if (!own.empty()) {
        if (!keeps_sum) keeps_sum = own.back().keeps_sum != 0;
        agrees = agrees && *keeps_sum == (own.back().keeps_sum != 0);
      }
      if (agrees) continue;
      throw error(error_kind::mismatch,
                  group_ ? group_->job_rank(static_cast<int>(trainer)) : service_->job_rank(service_->rank),
                  "its step_options, or the keep_sum of its last weight, differ from those of the trainers before it");
    }

    std::vector<step_term> terms;
    for (const share& each : shares) {
      if (each.amount != 0) terms.push_back({each.pass, each.to_sum / (*keeps_sum ? 1 : outcome.total_weight)});
    }
    const std::vector<reduction_answer> answers = terms.empty() ? std::vector<reduction_answer>() : reduce(terms);
    double squares = chosen.other_norm * chosen.other_norm;
    for (const reduction_answer& each : answers) squares += each.squares;
    outcome.norm = std::sqrt(squares);
    outcome.finite = is_finite(squares);
    if (!outcome.finite) return outcome;
    if (chosen.clip_norm > 0) outcome.clip_factor = std::min(1.0, chosen.clip_norm / (outcome.norm + 1e-6));

    std::vector<remote::future<void>> updates;
    for (const reduction_answer& each : answers) {
      if (each.has_gradients) updates.push_back(each.step.call_async(update_method(), outcome.clip_factor));
    }
    if (updates.empty() && !terms.empty())
      service_->warn_once("no gradients",
                          "a step has samples, but no gradient for any of its objects; was backward run on its pass?");
    wait_for_all(updates);
    return outcome;
  }

  std::vector<reduction_answer> reduce(const std::vector<step_term>& terms) const {
    std::vector<remote::future<reduction_answer>> calls;
    calls.reserve(by_owner_.size());
    for (const auto& [owner, objects] : by_owner_)
      calls.push_back(call_async<reduction_answer>(service_, owner, access::state(reduce_function()), objects, terms));
    std::vector<reduction_answer> answers;
    answers.reserve(calls.size());
    for (auto& each : calls) answers.push_back(each.get());
    return answers;
  }

  /// One owner's failure is told only when the others have ended too.
  static void wait_for_all(std::vector<remote::future<void>>& calls) {
    std::exception_ptr first;
    for (auto& each : calls) {
      try {
        each.get();
      } catch (const error&) {
        if (!first) first = std::current_exception();
      }
    }
    if (first) std::rethrow_exception(first);
  }

  const std::shared_ptr<endpoint> service_;
  std::unique_ptr<group> group_;
  std::map<int, std::vector<any_handle>> by_owner_;
};

}  // namespace lockstep::detail::rpc
