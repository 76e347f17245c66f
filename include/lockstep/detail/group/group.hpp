// Some of a job's ranks, with their own call log, their own record of steps, and a way to exchange small data.
// Transports are built from a group, and use its exchanges to set themselves up.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/group/job_runtime.hpp"
#include "lockstep/detail/group/split_plan.hpp"

namespace lockstep::detail {

/// For one thread at a time. Once the job has ended, its exchanges throw.
///
/// An exchange is a collective like any other: it is numbered, compared across the members and under the deadline.
/// It goes through rank 0, blocks, and throws if the job fails. Each part may have 64 MiB.
class group {
 public:
  /// Of all the job's ranks. Every rank makes its groups of this kind in the same order. It does not block.
  LOCKSTEP_DETAIL_COLD static std::unique_ptr<group> of_job(job_runtime& job) {
    const detail::membership& own = job.membership();
    std::vector<int> members(static_cast<std::size_t>(own.size()));
    for (int rank = 0; rank < own.size(); ++rank) members[static_cast<std::size_t>(rank)] = rank;
    const std::uint64_t number = job.number_connection();
    return std::make_unique<group>(job, group_identity{number, own.size(), own.rank()}, std::move(members),
                                   number == 1 ? "" : concat("communicator ", number));
  }

  LOCKSTEP_DETAIL_COLD group(job_runtime& job, const group_identity& identity, std::vector<int> members,
                             const std::string& label)
      : job_(job.share()),
        identity_(identity),
        members_(std::move(members)),
        log_(job.monitor().open_log(identity, label)),
        record_(std::make_shared<group_record>(identity, label, job.membership().rank())) {}
  group(const group&) = delete;
  group& operator=(const group&) = delete;
  ~group() {
    if (!monitor().is_forked()) log_->close();
  }

  /// Two exchanges. Gives the members of this colour, ordered by key and then as they are here.
  LOCKSTEP_DETAIL_COLD std::unique_ptr<group> split(int colour, int key, call_site site,
                                                    purpose reason = purpose::user) {
    const call_context context{reason, site};
    const std::vector<std::string> choices = gather(operation::split, context, encode_choice(colour, key));
    const std::vector<std::size_t> order = decode_members(scatter(operation::exchange, context, plan_split(choices)));
    group_identity identity;
    identity.id = fold(fold(identity_.id, ++splits_), static_cast<std::uint64_t>(colour)) | group_identity::split_bit;
    identity.size = static_cast<int>(order.size());
    std::vector<int> members(order.size());
    for (std::size_t index = 0; index < order.size(); ++index) {
      members[index] = members_.at(order[index]);
      if (job_rank() == members[index]) identity.index = static_cast<int>(index);
    }
    const std::string label =
        concat("the group of ", name_ranks(members), " (split ", splits_ > 1 ? concat("#", splits_, " ") : "", "at ",
               site.file, ":", site.line, ")");
    return std::make_unique<group>(*job_, identity, std::move(members), label);
  }

  /// This member's index.
  int rank() const noexcept { return identity_.index; }
  int size() const noexcept { return identity_.size; }
  /// Errors name ranks by these.
  global_rank job_rank(int index) const noexcept { return global_rank(members_[static_cast<std::size_t>(index)]); }
  global_rank job_rank() const noexcept { return job_rank(rank()); }
  bool has_member(int rank_in_job) const noexcept {
    return rank_in_job >= 0 && std::find(members_.begin(), members_.end(), rank_in_job) != members_.end();
  }
  /// For the end of a message: " in the group of ...", or nothing for the job's first communicator.
  std::string suffix() const { return in_group(log_->label()); }

  job_runtime& job() const noexcept { return *job_; }
  const detail::membership& membership() const noexcept { return job_->membership(); }
  detail::monitor& monitor() const noexcept { return job_->monitor(); }
  call_log& log() const noexcept { return *log_; }
  const std::shared_ptr<group_record>& record() const noexcept { return record_; }

  /// Throws a usage error in this rank's name. The job goes on if the caller catches it.
  template <class... Pieces>
  [[noreturn]] LOCKSTEP_DETAIL_COLD void refuse(const Pieces&... pieces) const {
    throw error(error_kind::usage, job_rank(), concat(pieces...));
  }

  /// A call on `data`'s count and dtype, not yet numbered. `root` is an index in the group.
  call call_of(const call_context& context, operation kind, const slice& data, reduce_op op = reduce_op::sum,
               int root = -1) const noexcept {
    const int job_root = root < 0 ? -1 : job_rank(root).value();
    const call_signature asked{0, data.count, context.tag, job_root, kind, context.reason, op, data.type};
    return {asked, context.site, 0, root, log_->unit_name(asked)};
  }

  /// Numbers and logs calls, and has the calling thread count as waiting in them while it lives.
  class logged_scope {
   public:
    logged_scope(const group& members, span<call> together) : log_(members.log()) {
      if (!log_.enter(together)) members.raise_shared_use(describe(together[0]));
    }
    logged_scope(const logged_scope&) = delete;
    logged_scope& operator=(const logged_scope&) = delete;
    ~logged_scope() { log_.leave(); }

   private:
    call_log& log_;
  };

  /// A transport says what it is, for the start-up line and the report.
  LOCKSTEP_DETAIL_COLD void announce(std::string_view setting, int gpus_present = 0, std::uint64_t own_bytes = 0) {
    record_->note_transport(concat(setting, job_->note().empty() ? "" : "; ", job_->note()), gpus_present, own_bytes);
    job_->announce(setting, gpus_present);
  }

  /// An exchange. Gives the first member every part, and the others none.
  LOCKSTEP_DETAIL_COLD std::vector<std::string> gather(operation kind, const call_context& context,
                                                       std::string_view mine) {
    return exchange(kind, context, exchange_shape::gather, mine);
  }

  /// An exchange. Gives the first member's part.
  LOCKSTEP_DETAIL_COLD std::string broadcast(operation kind, const call_context& context, std::string_view mine) {
    return exchange(kind, context, exchange_shape::broadcast, rank() == 0 ? mine : std::string_view()).at(0);
  }

  /// An exchange. Gives each member the text that the first has dealt to it.
  LOCKSTEP_DETAIL_COLD std::string scatter(operation kind, const call_context& context, const dealt_texts& on_first) {
    std::string own = exchange(kind, context, exchange_shape::scatter, rank() == 0 ? on_first.encode() : "").at(0);
    return size() == 1 ? on_first.texts.at(on_first.of_member.at(0)) : own;
  }

  /// Two exchanges. Gives every member what `judge` makes of all the parts, on the first.
  LOCKSTEP_DETAIL_COLD std::string decide(operation kind, const call_context& context, std::string_view mine,
                                          const std::function<std::string(std::vector<std::string>&)>& judge) {
    std::vector<std::string> parts = gather(kind, context, mine);
    return broadcast(kind, context, rank() == 0 ? judge(parts) : "");
  }

  /// Tells the coordinator that this group writes at an absolute path. Another group that has no rank in common with it
  /// cannot know when it does, so theirs is a conflict: the end of the job if `is_fatal`, and else a warning.
  LOCKSTEP_DETAIL_COLD void claim(const std::string& path, bool is_fatal) const {
    if (rank() != 0 || !identity_.is_from_split() || membership().size() == 1) return;
    monitor().claim(path_claim{path, this_host_name(), log_->label(), members_, is_fatal}.encode());
  }

  /// An exchange. Returns once all members are known to have made the same calls up to here.
  void verify_calls(call_site site) { broadcast(operation::check, {purpose::user, site}, {}); }

  /// An exchange, once for each group, between ranks that are threads. Every member gets the first member's object.
  LOCKSTEP_DETAIL_COLD std::shared_ptr<void> share_object(std::shared_ptr<void> object_on_first) {
    if (rank() == 0) job_->handover().offer(identity_.id, std::move(object_on_first), size());
    broadcast(operation::connect, {}, {});
    return job_->handover().take(identity_.id);
  }

  [[noreturn]] LOCKSTEP_DETAIL_COLD void raise_shared_use(const std::string& second) const {
    monitor().raise(error(error_kind::usage, job_rank(),
                          concat("two threads use one communicator at once, the second for ", second, suffix(),
                                 "; a copy is the same communicator, so give each thread its own from split(0)")));
  }

 private:
  LOCKSTEP_DETAIL_COLD std::vector<std::string> exchange(operation kind, const call_context& context,
                                                         exchange_shape shape, std::string_view mine) {
    monitor().throw_if_failed();
    if (size() == 1) return {std::string(mine)};
    if (mine.size() > largest_exchange_part) {
      monitor().raise(error(error_kind::usage, "a set-up message is larger than 64 MiB"));
    }
    // The count keeps exchanges of different shapes from matching.
    call made = call_of(context, kind, {nullptr, static_cast<std::size_t>(shape), dtype::u8});
    const logged_scope logged(*this, {&made, 1});
    return monitor().exchange(*log_, shape, mine);
  }

  const std::shared_ptr<job_runtime> job_;
  const group_identity identity_;
  const std::vector<int> members_;
  const std::shared_ptr<call_log> log_;
  const std::shared_ptr<group_record> record_;
  std::uint64_t splits_ = 0;
};

}  // namespace lockstep::detail
