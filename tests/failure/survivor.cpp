// A training program that can go on without a rank, with every kind of state, and faults on request. Its result is a
// hash of all that state, which is the same on any number of ranks.
//
//   SURVIVOR_FAULTS   "FIRST_RANK JOB POINT ACTION,...": that process, in its JOBth job (0 before any), at POINT
//                     (start, body, loaded, a step's number, end, after), does ACTION (kill, stop, hang, dawdle, exit,
//                     abort, throw, return, differ, term). A replacement is left in peace, unless FIRST_RANK is "new".
//   SURVIVOR_SIGNALS  "FIRST_RANK SIGNAL MICROSECONDS,...", from the start of the process
//   SURVIVOR_FOLDER   saves there every 7 steps
//   SURVIVOR_OPTIONS  any of: plain, twice, replicated, rank-state, unequal, group, two-checkpoints, no-load
#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "failure/scenario_support.hpp"
#include "lockstep/checkpoint/checkpoint.hpp"
#include "lockstep/lockstep.hpp"
#ifdef TEST_HAS_UCX
#include "lockstep/ucx/communicator.hpp"
namespace cpu = lockstep::ucx;
#else
namespace cpu = lockstep::host;
#endif

namespace {

using lockstep::detail::concat;
using lockstep::detail::fold;
using lockstep::detail::split_text;
using scenario::say;

constexpr std::size_t samples = 200;
constexpr std::size_t table_rows = 23;
constexpr std::uint64_t epochs = 3;  // of 13 steps

std::string setting(const char* name) { return lockstep::detail::environment_reader().text(name); }
bool has_option(const char* name) { return setting("SURVIVOR_OPTIONS").find(name) != std::string::npos; }

/// The entries of a variable that are for this process, each without its first word.
std::vector<std::vector<std::string>> orders_in(const char* variable) {
  const std::string text = setting(variable);
  const std::string own = setting("TORCHELASTIC_RESTART_COUNT") == "0" ? setting("RANK") : "new";
  std::vector<std::vector<std::string>> orders;
  for (const std::string_view entry : split_text(text, ',')) {
    const auto words = split_text(entry, ' ');
    if (words[0] == own) orders.emplace_back(words.begin() + 1, words.end());
  }
  return orders;
}

/// Gives the action, if it is one for the caller.
std::string reach(int job, const std::string& point) {
  for (const auto& order : orders_in("SURVIVOR_FAULTS")) {
    if (order.at(0) != concat(job) || order.at(1) != point) continue;
    const std::string& action = order.at(2);
    if (action == "kill") ::raise(SIGKILL);
    if (action == "stop") ::raise(SIGSTOP);
    if (action == "term") ::kill(::getppid(), SIGTERM);
    if (action == "abort") std::abort();
    if (action == "exit") ::_exit(3);
    if (action == "throw") throw std::runtime_error("the program's own mistake");
    if (action == "hang") say(concat("waits ", ::getpid()));
    if (action == "hang") scenario::pause_for(3000);
    if (action == "dawdle") scenario::pause_for(1.5 * std::stod(setting("LOCKSTEP_TIMEOUT")));
    return action;
  }
  return {};
}

class training {
 public:
  training(lockstep::job& job, int job_number)
      : job_(job_number), world_(cpu::connect(job)), replica_(world_, parameters(), options()) {
    momentum_.resize(replica_.shard_size());
    state_.add({"weights", weights_});
    // By columns, so that the order of memory is not that of a file.
    state_.add({"visits", lockstep::host_view(visits_.data(), samples).with_shape({20, 10}, {1, 20})});
    state_.add_value("position", position_);
    state_.add_value("steps", steps_);
    if (!has_option("replicated")) state_.add_rows({"table", rows_}, {table_rows, 2, rank(), ranks()});
    state_.add_optimizer_state(replica_, {"momentum", momentum_});
    if (has_option("rank-state")) state_.add_rank_state("own", own_);
    if (has_option("unequal")) state_.add_value("unequal", unequal_);
  }

  int run() {
    if (has_option("group")) lockstep::checkpoint(world_.split(world_.rank().value()), "").commit();
    if (has_option("two-checkpoints")) {
      state_.commit();
      lockstep::checkpoint(world_, "").commit();
    }
    if (!folder_.empty()) state_.prepare();
    const auto loaded = has_option("no-load") ? std::nullopt : state_.load();
    if (loaded)
      say(concat("rank ", rank(), " resumes after ", steps_, loaded->from_commit ? " from memory " : " from disk ",
                 own_));
    reach(job_, "loaded");
    const lockstep::batch_sampler sampler(world_, samples, 16);
    for (std::uint64_t epoch = position_.epoch; epoch < epochs; ++epoch) {
      for (const auto& batch : sampler.epoch(epoch, position_.samples_consumed)) {
        const std::string action = reach(job_, concat(steps_));
        if (action == "return") return 3;
        if (action == "differ") world_.barrier();
        const bool stops = step(batch);
        if (stops || (!folder_.empty() && steps_ % 7 == 0))
          steps_ % 2 == 0 && !stops ? state_.save_async() : state_.save();
        if (stops) return 143;
        if (steps_ % 5 == 0) state_.commit();
      }
    }
    state_.wait();
    say(result());
    reach(job_, "end");
    return 0;
  }

 private:
  std::size_t rank() const { return static_cast<std::size_t>(world_.rank().value()); }
  std::size_t ranks() const { return static_cast<std::size_t>(world_.size()); }

  lockstep::parameters parameters() {
    lockstep::parameters list;
    list.add("weights", weights_, gradient_);
    return list;
  }

  static lockstep::data_parallel_options options() {
    lockstep::data_parallel_options chosen;
    chosen.leaves = 8;
    chosen.shard_optimizer = !has_option("replicated");
    return chosen;
  }

  /// Says whether SIGTERM has come.
  bool step(const lockstep::batch_sampler::batch& batch) {
    std::vector<int> visited(samples);
    for (const lockstep::leaf part : replica_.leaves(batch.global_size())) {
      gradient_.assign(gradient_.size(), 0);
      for (std::size_t place = part.begin; place < part.end; ++place) {
        const std::uint64_t sample = batch.global(place);
        ++visited[sample];
        for (std::size_t i = 0; i < weights_.size(); ++i)
          gradient_[i] += weights_[i] - static_cast<float>((sample * 31 + i * 7) % 101) / 13;
      }
      replica_.add_leaf(part, lockstep::sum_over(part.size()));
    }
    const bool stops = replica_.finish().stop_requested();
    for (const lockstep::shard& part : replica_.shards()) {
      for (std::size_t i = 0; i < part.size; ++i) {
        float& momentum = momentum_[part.state_offset + i];
        momentum = 0.9F * momentum + gradient_[part.offset + i];
        weights_[part.offset + i] -= 0.01F * momentum;
      }
    }
    replica_.gather_weights();
    world_.all_reduce(visited, lockstep::reduce_op::sum);
    for (std::size_t sample = 0; sample < samples; ++sample) visits_[sample] += visited[sample];
    for (std::size_t i = 0; i < rows_.size(); ++i)
      rows_[i] = fold(rows_[i], steps_ + (rank() + i / 2 * ranks()) * 2 + i % 2);
    position_ = batch.next_position();
    own_ = concat("of rank ", rank(), " after ", ++steps_);
    unequal_ = rank();
    scenario::pause_for(0.001);
    return stops;
  }

  std::string result() const {
    if (visits_ != std::vector<int>(samples, epochs)) return "WRONG: a sample was lost, or seen twice";
    std::uint64_t hash = 0;
    for (const std::uint64_t value : rows_) hash += value;
    hash = has_option("replicated") ? 0 : world_.sum(hash);
    for (const float weight : weights_) hash = fold(hash, lockstep::detail::bit_cast<std::uint32_t>(weight));
    return concat("result ", hash, " on rank ", rank(), " of ", ranks());
  }

  const int job_;
  const std::string folder_ = setting("SURVIVOR_FOLDER");
  const decltype(cpu::connect(std::declval<lockstep::job&>())) world_;
  std::vector<float> weights_ = std::vector<float>(701);
  std::vector<float> gradient_ = weights_;
  decltype(lockstep::data_parallel(world_, lockstep::parameters())) replica_;
  std::vector<float> momentum_;
  std::vector<int> visits_ = std::vector<int>(samples);
  std::vector<std::uint64_t> rows_ = std::vector<std::uint64_t>(2 * ((table_rows - rank() + ranks() - 1) / ranks()));
  lockstep::sampler_position position_;
  std::uint64_t steps_ = 0;
  std::string own_;
  std::size_t unequal_ = 0;
  lockstep::checkpoint state_{world_, folder_};
};

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only for a mistake in the test's own variables
int main(int argc, char** argv) {
  for (const auto& order : orders_in("SURVIVOR_SIGNALS"))
    scenario::signal_after(std::stoi(order.at(0)), std::stoll(order.at(1)));
  say(concat("joined ", setting("RANK"), " as process ", ::getpid()));
  reach(0, "start");
  lockstep::job_options options;
  options.quiet = true;
  options.survive = !has_option("plain");
  int jobs = 0;
  const auto body = [&](lockstep::job& job) {
    if (!setting("SURVIVOR_FOLDER").empty()) job.catch_sigterm();
    say(concat("first rank ", setting("RANK"), " is rank ", job.rank().value(), " of ", job.size()));
    reach(++jobs, "body");
    return training(job, jobs).run();
  };
  int status = lockstep::run(argc, argv, options, body);
  reach(jobs, "after");
  if (status == 0 && has_option("twice")) status = lockstep::run(argc, argv, options, body);
  return status;
}
