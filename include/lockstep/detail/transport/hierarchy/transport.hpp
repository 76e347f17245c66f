// The transport for CPU ranks on several hosts: shared memory within each host, and a network between them.
#pragma once

#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "lockstep/detail/transport/hierarchy/agreement.hpp"
#include "lockstep/detail/transport/hierarchy/integer_mean.hpp"
#include "lockstep/detail/transport/hierarchy/introductions.hpp"
#include "lockstep/detail/transport/hierarchy/pipeline.hpp"
#include "lockstep/detail/transport/hierarchy/split_messages.hpp"
#include "lockstep/detail/transport/shm/transport.hpp"

namespace lockstep::detail {

class hierarchy_transport final : public transport<host_device>, private fused_collectives {
 public:
  /// On every rank of the job, and blocks. A job on one host gets shared memory alone, and opens no network.
  /// With a `progress_thread`, buckets are reduced while the caller computes.
  LOCKSTEP_DETAIL_COLD static std::unique_ptr<transport> connect(
      group& members, const std::function<std::unique_ptr<network>()>& open_network, bool progress_thread) {
    if (members.membership().single_host()) return on_one_host(members, progress_thread);
    std::unique_ptr<network> wire = open_network();
    auto hosts = std::make_shared<const job_hosts>(introduce_members(members, *wire));
    return of_group(members, std::move(hosts), std::move(wire), progress_thread);
  }

  ~hierarchy_transport() override {
    device_.cancel();
    if (network_->has_strays()) std::ignore = algorithms_.release();
  }

  host_device& device() noexcept override { return device_; }
  std::shared_ptr<shm::heap> heap() const noexcept override { return local_.heap; }
  network* network_between_hosts() noexcept override { return network_.get(); }
  fused_collectives* fused() noexcept override { return this; }

  LOCKSTEP_DETAIL_COLD std::unique_ptr<transport> split(group& part) override {
    return of_group(part, job_hosts_, network_->split(part), progress_thread_);
  }

  /// Every collective opens with an agreement.
  void verify(call_site /*site*/) override {}

  void barrier(const call& made) override {
    const network::turn turn(*network_);
    algorithms_->agreement.open(made);
  }

  void all_reduce(const call& made, slice inout) override {
    if (is_integer_mean(made) || !algorithms_->agreement.can_carry(made)) {
      run(made, {only(inout), std::nullopt});
    } else {
      const network::turn turn(*network_);
      algorithms_->agreement.all_reduce(made, inout);
    }
  }

  void reduce(const call& made, slice inout) override { run(made, {only(inout), root_owns_all(made), true, false}); }
  void broadcast(const call& made, slice inout) override { run(made, {only(inout), root_owns_all(made), false, true}); }

  void reduce_scatter(const call& made, slice whole, void* mine, partition parts) override {
    run(made, {only(whole), parts, true, false, 1, mine});
  }

  void all_gather(const call& made, const void* mine, slice whole, partition parts) override {
    const slice own = parts.part_of(whole, group_.rank());
    copy_bytes(own.data, mine, own.bytes());
    run(made, {only(whole), parts, false, true});
  }

  /// Each member starts with its neighbours, so that none is everyone's first.
  void all_to_all(const call& made, slice out, partition sent, slice in, partition received) override {
    const network::turn turn(*network_);
    algorithms_->agreement.open(made);
    for (int step = 1; step < group_.size(); ++step) {
      const int from = (group_.rank() + group_.size() - step) % group_.size();
      const slice part = received.part_of(in, from);
      if (hosts_.local_rank(from) < 0) network_->post_receive(0, part.data, part.bytes(), from, all_to_all_tag);
    }
    for (int step = 1; step < group_.size(); ++step) {
      const int to = (group_.rank() + step) % group_.size();
      const slice part = sent.part_of(out, to);
      if (hosts_.local_rank(to) < 0) network_->post_send(0, part.data, part.bytes(), to, all_to_all_tag);
    }
    const auto is_done = [this] { return network_->test(0); };
    const shm::word_waiter::polling meanwhile(local_.rounds.wait(), is_done);
    call balanced = made;
    balanced.balance = 0;
    const auto member = [&](int local) { return hosts_.local()[static_cast<std::size_t>(local)]; };
    shm::all_to_all(
        local_.rounds, balanced, [&](int to) { return sent.part_of(out, member(to)); },
        [&](int from) { return received.part_of(in, member(from)); });
    poll_until(group_, is_done);
  }

  void send_receive(span<const transfer> transfers) override {
    const network::turn turn(*network_);
    algorithms_->messages.run(transfers);
  }

 private:
  /// The `membership::host` of each of the job's ranks.
  using job_hosts = std::vector<std::uint64_t>;

  static constexpr message_tag agreement_tag = hierarchy_pipeline::depth;
  static constexpr message_tag all_to_all_tag = agreement_tag + 1;
  static constexpr message_tag first_message_tag = all_to_all_tag + 1;
  static_assert(first_message_tag + 2 <= message_tags);

  /// They own all the memory of this transport's that the network touches.
  struct algorithms {
    call_agreement agreement;
    hierarchy_pipeline pipeline;
    split_messages messages;
  };

  static std::unique_ptr<transport> on_one_host(group& members, bool progress_thread) {
    return std::make_unique<shm_transport>(members, progress_thread);
  }

  LOCKSTEP_DETAIL_COLD static std::unique_ptr<transport> of_group(group& members,
                                                                  std::shared_ptr<const job_hosts> of_job,
                                                                  std::unique_ptr<network> wire, bool progress_thread) {
    std::vector<std::uint64_t> keys(static_cast<std::size_t>(members.size()));
    for (std::size_t member = 0; member < keys.size(); ++member)
      keys[member] = of_job->at(static_cast<std::size_t>(members.job_rank(static_cast<int>(member)).value()));
    host_map hosts(keys, members.rank());
    if (hosts.hosts() == 1) return on_one_host(members, progress_thread);
    return std::unique_ptr<transport>(
        new hierarchy_transport(members, std::move(hosts), std::move(of_job), std::move(wire), progress_thread));
  }

  /// It needs no exchange, since every member knows the hosts. In errors it goes by the whole group's name.
  LOCKSTEP_DETAIL_COLD static std::unique_ptr<group> group_of_host(const group& members, const host_map& hosts) {
    std::vector<int> job_ranks = hosts.local();
    for (int& each : job_ranks) each = members.job_rank(each).value();
    const group_identity identity{
        fold_text(fold(members.log().identity().id, hosts.own_host()), "host") | group_identity::split_bit,
        static_cast<int>(job_ranks.size()), hosts.local_rank(members.rank())};
    return std::make_unique<group>(members.job(), identity, std::move(job_ranks), members.log().label());
  }

  LOCKSTEP_DETAIL_COLD hierarchy_transport(group& members, host_map hosts, std::shared_ptr<const job_hosts> of_job,
                                           std::unique_ptr<network> wire, bool progress_thread)
      : group_(members),
        hosts_(std::move(hosts)),
        job_hosts_(std::move(of_job)),
        progress_thread_(progress_thread),
        network_(std::move(wire)),
        local_group_(group_of_host(members, hosts_)),
        local_(*local_group_),
        device_(progress_thread),
        algorithms_(new algorithms{{members, hosts_, local_.rounds, *network_, agreement_tag},
                                   {members, hosts_, local_, *network_, device_},
                                   {members, hosts_, local_, *network_, first_message_tag}}) {
    members.announce(concat("cpu, shared memory and ", network_->name()), 0, local_.own_bytes());
  }

  bool all_reduce_slices(const call& made, slice_list inout, double scale, dtype wire) override {
    return run(made, {inout, std::nullopt, true, true, scale, nullptr, true}, wire);
  }
  bool reduce_scatter_slices(const call& made, slice_list inout, partition parts, double scale, dtype wire) override {
    return run(made, {inout, parts, true, false, scale, nullptr, true}, wire);
  }
  void all_gather_slices(const call& made, slice_list inout, partition parts) override {
    run(made, {inout, parts, false, true});
  }

  bool spans_hosts() const noexcept override { return true; }

  static bool is_integer_mean(const call& made) noexcept {
    return reduces(made.signature.kind) && made.signature.op == reduce_op::mean && !is_floating(made.signature.type);
  }

  bool run(const call& made, const shm::reduction_request& request, std::optional<dtype> wire = std::nullopt) {
    const network::turn turn(*network_);
    algorithms_->agreement.open(made);
    if (!is_integer_mean(made)) return algorithms_->pipeline.run(made, request, wire);
    run_integer_mean(made, request);
    return false;
  }

  LOCKSTEP_DETAIL_COLD void run_integer_mean(call made, const shm::reduction_request& request) {
    const slice whole = request.data[0];
    std::vector<std::int64_t> halves = halves_of(whole);
    const slice sums{halves.data(), halves.size(), dtype::i64};
    made.signature.type = sums.type;
    made.signature.op = reduce_op::sum;
    if (!request.owners) {
      algorithms_->pipeline.run(made, {only(sums), std::nullopt}, std::nullopt);
      return store_means(halves.data(), group_.size(), whole);
    }
    const partition owners = *request.owners;
    std::vector<std::size_t> doubled{0};
    for (int member = 0; member < owners.ranks(); ++member) doubled.push_back(2 * owners.end(member));
    algorithms_->pipeline.run(made, {only(sums), partition(doubled), true, false}, std::nullopt);
    slice own = owners.part_of(whole, group_.rank());
    if (request.own_result != nullptr) own.data = request.own_result;
    store_means(halves.data() + 2 * owners.begin(group_.rank()), group_.size(), own);
  }

  partition root_owns_all(const call& made) { return all_at(made.root, group_.size(), made.signature.count, offsets_); }

  const group& group_;
  const host_map hosts_;
  const std::shared_ptr<const job_hosts> job_hosts_;
  const bool progress_thread_;
  const std::unique_ptr<network> network_;
  const std::unique_ptr<group> local_group_;
  shm::peers local_;
  host_device device_;
  std::unique_ptr<algorithms> algorithms_;
  std::vector<std::size_t> offsets_;
};

}  // namespace lockstep::detail
