// Under --min-ranks: how the launchers agree on each job. Every launcher tells all the others its status whenever that
// changes. Once all ranks wait or are lost, the lowest host that is still in makes the next roll, and the others take
// it from any status that has it. So the loss of a leader in mid-sentence leaves nothing to undo.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/launch/host_mesh.hpp"
#include "lockstep/detail/launch/launch_plan.hpp"
#include "lockstep/detail/launch/rank_slots.hpp"

namespace lockstep::detail {

class regrouping {
 public:
  /// Blocks until the launchers are connected.
  LOCKSTEP_DETAIL_COLD regrouping(const launch_plan& plan, met_hosts& met, process_controls controls,
                                  std::function<void(std::string_view)> notice)
      : least_ranks_(plan.hosts.min_ranks),
        timeout_(plan.timeout_seconds),
        notice_(std::move(notice)),
        mesh_(met, plan.local_size, timeout_),
        statuses_(mesh_.size(), first_status()),
        slots_(own(), mesh_.own(), std::move(controls), timeout_),
        unsure_rolls_{own().roll} {
    if (least_ranks_ <= met.place.size) return;
    throw error(error_kind::usage, concat("--min-ranks is ", least_ranks_, ", but the job has only ",
                                          counted(met.place.size, "rank"), "; lower it, or start more"));
  }

  rank_slots& slots() noexcept { return slots_; }

  void add_interest(std::vector<pollfd>& watched) const {
    slots_.add_interest(watched);
    mesh_.add_interest(watched);
  }

  /// Does what can be done without waiting.
  LOCKSTEP_DETAIL_COLD void attend() {
    now_ = clock_.now();
    slots_.hear();
    mesh_.hear(now_, [this](std::size_t host, std::string_view bytes) {
      statuses_[host] = host_status::decode(bytes, mesh_.size());
    });
    heed_others();
    if (!slots_.fatal_cause().empty()) fail(slots_.fatal_cause());
    if (is_withdrawn_ && !own().cause.empty()) fail(own().cause);
    slots_.release(!goes_on());
    describe();
    if (goes_on() && !is_placing_) advance();
    if (goes_on() && is_placing_) place_once_all_agree();
    if (!goes_on() || is_job_broken()) slots_.abandon_job();
    slots_.release(!goes_on());
    describe();
    mesh_.tell(now_, own().encode());
  }

  /// Whether a rank that is lost now can be done without.
  bool goes_on() const noexcept { return failure_.empty() && !is_withdrawn_; }
  /// Whether ranks have been given a job.
  bool has_begun() const noexcept { return own().roll.number != 0; }
  /// Why no job follows, or nothing.
  const std::string& failure() const noexcept { return failure_; }
  void put_out(std::size_t slot, std::string_view why) { slots_.put_out(slot, why, now_); }

  /// On every host. The first cause stands.
  LOCKSTEP_DETAIL_COLD void fail(const std::string& cause, const std::string& for_others = {}) {
    if (!failure_.empty()) return;
    failure_ = cause;
    own().failure = for_others.empty() ? cause : for_others;
    mesh_.tell(now_, own().encode());
  }

  /// This host takes part in no further job. The others may go on without it.
  void withdraw() {
    is_withdrawn_ = true;
    leave_mesh();
  }

  /// Whether a whole job may be started again. Not where restarts replace single ranks, or other hosts may have gone
  /// on.
  bool allows_restart() const noexcept {
    const auto has_opted_in = [](const host_status& each) { return each.facts.has_opted_in; };
    return !has_begun() && !lacks_majority_ && std::none_of(statuses_.begin(), statuses_.end(), has_opted_in);
  }

  /// Whether a launcher whose processes have all ended is still needed, or has yet to learn how the job ends.
  LOCKSTEP_DETAIL_COLD bool must_stay() const {
    if (!goes_on()) return false;
    if (wanted_call() != 0) return true;
    bool is_any_running = false;
    for_each_in([&](const host_status& each) { is_any_running = is_any_running || !each.facts.is_done; });
    return is_any_running && (own().finished_call < own().roll.call || (has_begun() && own().lost_ranks != 0));
  }

  /// Once it need not: fails unless the last job has ended well.
  LOCKSTEP_DETAIL_COLD void conclude() {
    if (!goes_on()) return;
    if (!has_begun() && own().losses.empty()) return;
    if (!has_begun() || own().finished_call < own().roll.call) {
      is_cut_off_ = true;
      return fail(losses().empty() ? "the job has ended on the other hosts without finishing" : losses());
    }
    if (own().losses.empty()) return;
    int left = own().roll.size();
    for (const host_status& each : statuses_) left -= each.roll.id == own().roll.id ? each.lost_ranks : 0;
    const std::string text =
        concat("after the job had finished, ", own().losses, "; what follows lockstep::run is not done there");
    left < least_ranks_ ? fail(concat(text, "; ", too_few(left))) : notice_("warning: " + text);
  }

  /// Whether this is the lowest host that is still in, and no others can have gone on without it.
  bool speaks_for_job() const noexcept { return !is_cut_off_ && (is_withdrawn_ ? has_first_rank() : leads()); }

 private:
  host_status& own() noexcept { return statuses_[mesh_.own()]; }
  const host_status& own() const noexcept { return statuses_[mesh_.own()]; }
  bool has_first_rank() const noexcept { return own().roll.first_host() == mesh_.own(); }

  std::string too_few(int left) const {
    return concat("that leaves ", counted(left, "rank"), ", and --min-ranks is ", least_ranks_);
  }

  void leave_mesh() {
    for (std::size_t host = 0; host < mesh_.size(); ++host) mesh_.put_out(host, "this host has left it");
  }

  void describe() {
    slots_.describe();
    if (is_placing_) own().facts.is_settled = false;
  }

  bool leads() const noexcept {
    for (std::size_t host = 0; host < mesh_.own(); ++host) {
      if (mesh_.is_in(host)) return false;
    }
    return true;
  }

  LOCKSTEP_DETAIL_COLD host_status first_status() const {
    host_status status;
    status.roll.hosts.resize(mesh_.size());
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      std::vector<int>& slots = status.roll.hosts[host].slots;
      slots.resize(static_cast<std::size_t>(mesh_[host].ranks));
      std::iota(slots.begin(), slots.end(), 0);
    }
    return status;
  }

  void for_each_in(const std::function<void(const host_status&)>& visit) const {
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      if (mesh_.is_in(host)) visit(statuses_[host]);
    }
  }

  /// Of the hosts that are in, and have the same roll as this one.
  void for_each_in_job(const std::function<void(const host_status&)>& visit) const {
    for_each_in([&](const host_status& each) {
      if (each.roll.id == own().roll.id) visit(each);
    });
  }

  /// The call of `run` for which some host needs a job, or 0.
  LOCKSTEP_DETAIL_COLD int wanted_call() const {
    int call = 0;
    for_each_in_job([&](const host_status& each) { call = std::max(call, each.wanted_call); });
    return call > own().finished_call ? call : 0;
  }

  /// The hosts of the roll that are out, and had ranks.
  LOCKSTEP_DETAIL_COLD std::string lost_hosts() const {
    const job_roll& roll = own().roll;
    std::string text;
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      std::vector<int> ranks(roll.hosts[host].slots.size());
      if (mesh_.is_in(host) || ranks.empty()) continue;
      std::iota(ranks.begin(), ranks.end(), roll.first_rank_of(host));
      append_clause(text, concat(mesh_.name_of(host), " is lost, with ", name_ranks(ranks), ": ", mesh_[host].loss));
    }
    return text;
  }

  LOCKSTEP_DETAIL_COLD std::string losses() const {
    std::string text = lost_hosts();
    for_each_in([&](const host_status& each) { append_clause(text, each.losses); });
    return text.size() > longest_losses ? text.substr(0, longest_losses) + "..." : text;
  }

  LOCKSTEP_DETAIL_COLD bool is_job_broken() const {
    bool is_broken = !lost_hosts().empty();
    for_each_in_job(
        [&](const host_status& each) { is_broken = is_broken || each.facts.is_broken || !each.cause.empty(); });
    return is_broken;
  }

  /// What a host has said stands even if it has gone since.
  LOCKSTEP_DETAIL_COLD void heed_others() {
    for (const host_status& each : statuses_) {
      own().finished_call = std::max(own().finished_call, each.finished_call);
      if (failure_.empty()) own().failure = failure_ = each.failure;
    }
    for (std::size_t host = 0; host < mesh_.size() && goes_on(); ++host) {
      if (mesh_.is_in(host) && statuses_[host].roll.follows(own().roll)) take(statuses_[host].roll);
    }
  }

  LOCKSTEP_DETAIL_COLD void advance() {
    for_each_in_job([&](const host_status& each) { slots_.put_out_accused(each, now_); });
    if (wanted_call() == 0) {
      wanted_since_.reset();
      return await_opting_in();
    }
    if (!require_majority()) return;
    if (const std::string absence = slots_.absence(); !absence.empty()) return fail(absence);
    if (!wanted_since_) wanted_since_ = now_;
    slots_.gather(*wanted_since_, now_);
    if (const std::string late = slots_.name_latecomers(*wanted_since_, now_); !late.empty())
      notice_("warning: " + late);
    slots_.describe();
    bool is_settled = true;
    for_each_in([&](const host_status& each) {
      is_settled = is_settled && each.roll.id == own().roll.id && each.facts.is_settled;
    });
    if (is_settled && leads()) decide();
  }

  /// A rank may be lost before the others have said that they can do without it. They may be loading data.
  void await_opting_in() {
    if (has_begun() || own().losses.empty()) whole_at_ = now_;
    if (now_ - whole_at_ < patience_for(timeout_) || std::exchange(has_warned_, true)) return;
    notice_(concat("warning: ", own().losses,
                   "; the others have yet to call lockstep::run, which shows whether they can go on"));
  }

  /// Two sets of hosts that cannot hear each other must not both go on. Any roll since the last that all
  /// its hosts are known to have taken may be the one that the others count by.
  LOCKSTEP_DETAIL_COLD bool require_majority() {
    for (const job_roll& roll : unsure_rolls_) {
      std::size_t present = 0;
      std::size_t elsewhere = 0;
      for (std::size_t host = 0; host < mesh_.size(); ++host) {
        if (mesh_.is_in(host)) present += roll.hosts[host].slots.size();
        if (!mesh_.is_in(host) && mesh_[host].may_go_on) elsewhere += roll.hosts[host].slots.size();
      }
      if (2 * static_cast<int>(present) > roll.size()) continue;
      failure_ = losses();
      append_clause(failure_, concat("the hosts that this one still hears had ", present, " of the job's ",
                                     counted(roll.size(), "rank"), ", and only a majority goes on"));
      is_cut_off_ = 2 * static_cast<int>(elsewhere) > roll.size() || !leads();
      // Without a word of the failure: a host that hears both sides belongs with the other.
      leave_mesh();
      lacks_majority_ = true;
      return false;
    }
    return true;
  }

  LOCKSTEP_DETAIL_COLD void decide() {
    const job_roll& last = own().roll;
    const std::uint64_t id = random_word();
    job_roll next{
        last.number + 1, id, has_begun() ? last.launch : id, static_cast<int>(mesh_.own()), wanted_call(), {}, {},
        losses()};
    if (last.call == next.call) next.stored = last.stored;
    std::string cause;
    bool has_culprit = !next.news.empty();
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      const host_status& each = statuses_[host];
      next.hosts.push_back({mesh_.is_in(host), mesh_.is_in(host) ? each.waiting : std::vector<int>()});
      for (const std::uint64_t checkpoint : each.stored) {
        if (each.roll.call == next.call) note_stored(next.stored, checkpoint);
      }
      if (!mesh_.is_in(host)) continue;
      has_culprit = has_culprit || each.facts.is_broken || !each.accused.empty();
      if (cause.empty() && last.call == next.call) cause = each.cause;
    }
    if (!cause.empty() && !has_culprit) return fail(cause);
    if (next.size() < least_ranks_) {
      append_clause(next.news, too_few(next.size()));
      return fail(next.news + cause.substr(first_line_of(cause).size()));
    }
    if (next.news.empty()) next.news = first_line_of(cause).substr(0, longest_losses);
    if (!next.news.empty()) {
      append_clause(next.news, concat("the job goes on with ", counted(next.size(), "rank"),
                                      next.size() < last.size() ? ", numbered anew" : ""));
    }
    take(next);
  }

  LOCKSTEP_DETAIL_COLD void take(const job_roll& roll) {
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      if (!roll.hosts[host].is_in || !roll.hosts[mesh_.own()].is_in) mesh_.cut_off(host, "the job has been cut in two");
    }
    if (!require_majority()) return;
    if (roll.call != own().roll.call) {
      place_ = {};
      own().stored.clear();
    }
    own().roll = roll;
    own().facts = {};
    own().accused.clear();
    own().cause.clear();
    unsure_rolls_.push_back(roll);
    wanted_since_.reset();
    if (!roll.news.empty()) {
      notice_(roll.news);
      ++place_.facts.recoveries;
      if (place_.causes.size() == job_place::most_causes) place_.causes.erase(place_.causes.begin());
      place_.causes.push_back(roll.news);
    }
    place_.master_address = mesh_[roll.first_host()].address;
    place_.facts.master_port = mesh_[roll.first_host()].master_port;
    place_.stored = roll.stored;
    is_placing_ = true;
  }

  /// A host that two leaders count on takes one roll, and leaves the other leader. So a majority is only sure once its
  /// hosts have shown the roll.
  LOCKSTEP_DETAIL_COLD void place_once_all_agree() {
    const job_roll& roll = own().roll;
    bool have_all_taken_it = true;
    for (std::size_t host = 0; host < mesh_.size(); ++host) {
      if (!roll.hosts[host].is_in || statuses_[host].roll.id == roll.id) continue;
      if (mesh_.is_in(host)) return;
      have_all_taken_it = false;
    }
    if (have_all_taken_it) unsure_rolls_.erase(unsure_rolls_.begin(), unsure_rolls_.end() - 1);
    if (!have_all_taken_it && !require_majority()) return;
    is_placing_ = false;
    slots_.start_job(mesh_.own(), place_);
  }

  static constexpr std::size_t longest_losses = job_place::longest_cause - 100;

  const int least_ranks_;
  const double timeout_;
  const std::function<void(std::string_view)> notice_;
  host_mesh mesh_;
  std::vector<host_status> statuses_;  ///< The last that each host has told, and this one's own.
  rank_slots slots_;
  std::vector<job_roll> unsure_rolls_;
  job_place place_;
  awake_clock clock_;
  double now_ = 0;
  double whole_at_ = 0;
  std::optional<double> wanted_since_;
  std::string failure_;
  bool is_placing_ = false;  ///< It has taken a roll, and its ranks do not know yet.
  bool has_warned_ = false;
  bool lacks_majority_ = false;
  bool is_withdrawn_ = false;
  bool is_cut_off_ = false;  ///< Other hosts may have gone on.
};

}  // namespace lockstep::detail
