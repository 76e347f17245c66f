// A job of thousands of ranks on one machine, which shows what each of its phases costs rank 0.
//
// The handshake over TCP, the monitors, the coordinator, the report and the checkpoint are the library's own. Only the
// hosts are made up, and the transport moves no data. Rank 0 is the calling process; the others are threads of its
// children.
#pragma once

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <numeric>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/detail/engine/agreement.hpp"
#include "lockstep/lockstep.hpp"
#include "support/internals.hpp"
#include "support/scratch_folder.hpp"

namespace test::large_job {

using namespace lockstep::detail;

enum class ending : std::uint8_t { success, killed_rank, deadlock };

struct plan {
  int ranks = 16;  ///< A multiple of `ranks_per_host`, and at least two hosts.
  int ranks_per_process = 64;
  ending end = ending::killed_rank;
  bool trains = true;  ///< Otherwise the end follows the start-up and the splits.
  int steps = 16;
};

struct phase_cost {
  std::string name;
  link_traffic traffic;    ///< Over all of rank 0's connections.
  double cpu_seconds = 0;  ///< Of all its threads.
  double seconds = 0;
};

struct result {
  std::vector<phase_cost> phases;
  std::string cause;  ///< As rank 0 caught it.
  int told = 0;       ///< The ranks that caught the same.
};

constexpr int ranks_per_host = 8;

class no_data_transport final : public transport<host_device> {
 public:
  explicit no_data_transport(group& members) : members_(members) {}

  host_device& device() noexcept override { return device_; }
  std::unique_ptr<transport> split(group& part) override { return std::make_unique<no_data_transport>(part); }
  void verify(call_site site) override { members_.verify_calls(site); }
  void barrier(const call&) override {}
  void all_reduce(const call&, slice) override {}
  void reduce(const call&, slice) override {}
  void broadcast(const call&, slice) override {}
  void reduce_scatter(const call&, slice, void*, partition) override {}
  void all_gather(const call&, const void*, slice, partition) override {}
  void all_to_all(const call&, slice, partition, slice, partition) override {}
  void send_receive(span<const transfer>) override {}

 private:
  group& members_;
  host_device device_{false};
};

class simulation {
 public:
  /// Blocks, and throws if any rank gets a wrong result. The caller must have no other thread, since this forks.
  static result run(const plan& chosen) { return simulation(chosen).play_all(); }

  simulation(const simulation&) = delete;
  simulation& operator=(const simulation&) = delete;
  ~simulation() {
    for (const pid_t child : children_) ::kill(child, SIGKILL);
    wait_for_children();
    ::munmap(ledgers_, ledger_bytes());
  }

 private:
  static constexpr double timeout = 600;

  /// What one rank has seen, in memory that all share.
  struct ledger {
    std::size_t phases;
    std::array<link_traffic, 12> so_far;
    std::uint64_t cause_hash;
  };

  explicit simulation(const plan& chosen)
      : plan_(chosen),
        ledgers_(static_cast<ledger*>(
            ::mmap(nullptr, ledger_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    require(ledgers_ != MAP_FAILED, "memory to share");
  }

  std::size_t ledger_bytes() const noexcept { return sizeof(ledger) * static_cast<std::size_t>(plan_.ranks); }

  static void require(bool holds, const char* expected) {
    if (!holds) throw std::runtime_error(concat("the large job expected ", expected));
  }

  static double cpu_seconds() noexcept {
    timespec used{};
    ::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
  }

  result play_all() {
    std::vector<unique_fd> listeners;
    listeners.push_back(listen_on(resolve_host("127.0.0.1", 0).at(0)).socket);
    address_ = local_address_of(listeners[0].get());
    // The last rank has a process to itself, to be killed in.
    const int last = plan_.ranks - 1;
    for (int first = 1; first < last; first += plan_.ranks_per_process) {
      start_process(first, std::min(first + plan_.ranks_per_process, last));
    }
    start_process(last, plan_.ranks);
    cpu_ = cpu_seconds();
    clock_ = monotonic_seconds();
    play(0, reception(std::move(listeners), hello_of(0), "loopback").admit_all(timeout));
    require(wait_for_children() == (plan_.end == ending::killed_rank ? 1 : 0), "its processes to end in good order");
    for (int rank = 0; rank < plan_.ranks; ++rank) add_up(ledgers_[rank]);
    return result_;
  }

  void start_process(int first, int end) {
    const pid_t child = ::fork();
    require(child >= 0, "a process for its ranks");
    if (child != 0) return children_.push_back(child);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    make_room_for_descriptors(4 * static_cast<std::size_t>(end - first));
    std::vector<std::thread> threads;
    for (int rank = first + 1; rank < end; ++rank) threads.emplace_back([this, rank] { join_and_play(rank); });
    join_and_play(first);
    for (std::thread& thread : threads) thread.join();
    ::_exit(0);
  }

  /// Gives how many have failed.
  int wait_for_children() noexcept {
    int failed = 0;
    for (const pid_t child : std::exchange(children_, {})) {
      int status = 1;
      ::waitpid(child, &status, 0);
      failed += status != 0 ? 1 : 0;
    }
    return failed;
  }

  rank_hello hello_of(int rank) const {
    rank_hello hello;
    hello.rank = rank;
    hello.size = plan_.ranks;
    hello.host = static_cast<std::uint64_t>(rank / ranks_per_host);
    hello.quota = ranks_per_host;
    hello.cpus = {rank % ranks_per_host};
    return hello;
  }

  void join_and_play(int rank) noexcept {
    try {
      std::optional<meeting> met;
      for (std::string obstacle; !(met = call_on_rank0(address_, hello_of(rank), timeout, obstacle));) pause_for(0.1);
      play(rank, std::move(*met));
    } catch (const std::exception& failure) {
      print_notice(concat("rank ", rank, ": ", failure.what()));
      ::_exit(1);
    }
  }

  void play(int rank, meeting met) {
    rank_origin origin;
    origin.launch.rank = rank;
    origin.launch.size = plan_.ranks;
    origin.settings.timeout_seconds = timeout;
    origin.settings.quiet = origin.out.silent = true;
    origin.met = std::move(met);
    const auto runtime = std::make_shared<job_runtime>(std::move(origin));
    runtime->monitor().set_rank_thread();
    try {
      auto member = access::make<lockstep::job>(std::in_place, runtime);
      work(member);
    } catch (const lockstep::error& failure) {
      if (plan_.end == ending::success) throw;
      ledgers_[rank].cause_hash = fold_text(0, failure.what());
      if (rank == 0) result_.cause = failure.what();
    }
    const std::array<const char*, 3> names{"end", "killed rank", "deadlock"};
    note_phase(*runtime, names.at(static_cast<std::size_t>(plan_.end)));
  }

  void work(lockstep::job& member) {
    const int rank = member.rank().value();
    const auto world = connect_job<lockstep::host::transport>(
        member, [](group& members) { return std::make_unique<no_data_transport>(members); });
    const auto end_phase = [&](const char* name) {
      world.check();
      note_phase(*access::state(member), name);
    };
    world.require_same("the data set", "digits");
    require_agreement(access::state(world)->group(), "the model", "", {});
    end_phase("start-up");

    const auto host = world.split(rank / ranks_per_host);
    const auto column = world.split(rank % ranks_per_host, -rank);
    require(host.rank() == rank % ranks_per_host && column.rank() == (plan_.ranks - 1 - rank) / ranks_per_host,
            "a rank's place in its groups");
    end_phase("two splits");

    if (plan_.trains) {
      pause_for(plan_.ranks < 256 ? 0 : 1);
      end_phase("idle second");
      for (int step = 0; step < plan_.steps; ++step) {
        host.barrier();
        lockstep::mark_step(host, 1);
      }
      end_phase("steps");
      require(lockstep::report(world).summary().find("8 ranks") != std::string::npos, "a report on the hosts' groups");
      end_phase("report on groups");
      for (int step = 0; step < plan_.steps; ++step) lockstep::mark_step(world, 1);
      require(lockstep::report(world).summary().find(concat(plan_.ranks, " ranks")) != std::string::npos, "a report");
      end_phase("report");
      save_and_load(world, end_phase);
    }

    if (plan_.end == ending::success) return;
    if (plan_.end == ending::killed_rank && rank == plan_.ranks - 1) ::raise(SIGKILL);
    if (plan_.end == ending::deadlock && rank != 0) leave_first_processor();
    // Half of each column waits in it for the other half, which waits for them in the world.
    if (plan_.end == ending::deadlock && rank >= plan_.ranks / 2) column.check();
    world.check();
  }

  /// Stuck ranks keep listing their threads, and a real rank 0 does not share its processor with a thousand of them.
  void leave_first_processor() const {
    if (cpus_.size() < 2) return;
    const cpu_mask others({cpus_.begin() + 1, cpus_.end()});
    for (const int thread : list_threads()) others.apply(thread);
  }

  template <class EndPhase>
  void save_and_load(const lockstep::host::communicator& world, const EndPhase& end_phase) const {
    const auto rank = static_cast<std::size_t>(world.rank().value());
    std::vector<float> weights(64, 1);
    std::vector<float> shard(16, static_cast<float>(rank));
    std::string random_state = concat("seed ", 100'000 + rank);
    lockstep::checkpoint saved(world, folder_.path());
    saved.add({"weights", weights});
    saved.add_part({"moments", shard}, shard.size() * static_cast<std::size_t>(plan_.ranks), shard.size() * rank);
    saved.add_rank_state("random", random_state);
    saved.save();
    end_phase("save");
    saved.save_async();
    saved.wait();
    end_phase("background save");
    weights.back() = shard.back() = -1;
    random_state.clear();
    require(saved.load() && weights.back() == 1 && shard.back() == static_cast<float>(rank) &&
                random_state == concat("seed ", 100'000 + rank),
            "to load what it saved");
    end_phase("load");
  }

  /// All that rank 0's coordinator sends and receives is on some rank's own connection.
  void note_phase(job_runtime& runtime, const char* name) {
    ledger& own = ledgers_[runtime.membership().rank()];
    own.so_far.at(own.phases++) = runtime.monitor().traffic();
    if (runtime.membership().rank() != 0) return;
    const double cpu = cpu_seconds();
    const double now = monotonic_seconds();
    result_.phases.push_back({name, {}, cpu - std::exchange(cpu_, cpu), now - std::exchange(clock_, now)});
  }

  void add_up(const ledger& own) {
    link_traffic before;
    for (std::size_t phase = 0; phase < own.phases; before = own.so_far.at(phase++)) {
      link_traffic& sum = result_.phases.at(phase).traffic;
      sum.messages += own.so_far.at(phase).messages - before.messages;
      sum.bytes += own.so_far.at(phase).bytes - before.bytes;
      sum.heartbeat_bytes += own.so_far.at(phase).heartbeat_bytes - before.heartbeat_bytes;
    }
    result_.told += own.cause_hash == fold_text(0, result_.cause) && !result_.cause.empty() ? 1 : 0;
  }

  const plan plan_;
  const std::vector<int> cpus_ = cpu_mask::allowed();
  const scratch_folder folder_;
  ledger* const ledgers_;
  socket_address address_;
  std::vector<pid_t> children_;
  result result_;
  double cpu_ = 0;
  double clock_ = 0;
};

}  // namespace test::large_job
