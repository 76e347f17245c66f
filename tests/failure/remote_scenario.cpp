// Ranks that are killed, stopped or forked in the middle of remote calls. The argument is the mode. With
// SCENARIO_LINK=ucx or mpi the calls cross hosts, which the ranks play unless there really are several.
#include <sys/wait.h>

#include <atomic>
#include <optional>
#include <vector>

#include "failure/scenario_support.hpp"
#include "lockstep/host.hpp"
#include "lockstep/remote.hpp"
#include "support/played_hosts.hpp"
#ifdef TEST_HAS_UCX
#include "lockstep/ucx/communicator.hpp"
#endif
#ifdef TEST_HAS_MPI
#include "lockstep/mpi/communicator.hpp"
#endif

namespace scenario {

/// A tensor that stops its receiver once its header has come, and before its elements have.
struct stopping_tensor {
  std::string bytes;
};

}  // namespace scenario

template <>
struct lockstep::tensor_traits<scenario::stopping_tensor> {
  static auto view(scenario::stopping_tensor& tensor) {
    return host_view(tensor.bytes.data(), tensor.bytes.size(), dtype::u8);
  }
  static void create(scenario::stopping_tensor& tensor, const tensor_view& like) {
    tensor.bytes.resize(like.size());
    ::raise(SIGSTOP);
  }
};

namespace scenario {
namespace {

namespace remote = lockstep::remote;
using lockstep::error_kind;
using lockstep::global_rank;
using world_type = lockstep::host::communicator;

std::string variable(const char* name) { return lockstep::detail::environment_reader().text(name); }

void expect(bool holds, const char* what) {
  if (!holds) say(concat("WRONG: ", what));
}

/// The test gives up on a job that never gets past this.
void await(const std::function<bool()>& holds) {
  while (!holds()) pause_for(0.001);
}

bool throws(error_kind kind, const std::string& part, const std::function<void()>& action) {
  try {
    action();
  } catch (const lockstep::error& failure) {
    say(concat("was told: ", failure.what()));
    return failure.kind() == kind && std::string(failure.what()).find(part) != std::string::npos;
  }
  return false;
}

/// Its period is a prime, so a piece that is lost, repeated or moved shows.
std::string pattern(int key, std::size_t bytes) {
  std::string text;
  for (int i = 0; i < 251; ++i) text += static_cast<char>(i * 7 + key);
  while (text.size() < bytes) text += text;
  text.resize(bytes);
  return text;
}

/// More than a ring or a socket holds.
constexpr std::size_t large_bytes = std::size_t{16} << 20U;

/// An object that its owner counts for the rank that made it.
struct token {
  token(int given, std::shared_ptr<int> count) : value(given), counted(std::move(count)) {}
  int value;
  std::shared_ptr<int> counted;
};

const remote::function<std::string(int step, int number, std::string)> echo{"echo"};
const remote::function<std::string(int hops, std::string)> relay{"relay"};
const remote::function<std::string(std::string)> hold{"hold"};
const remote::function<int()> answer_held{"answer held"};
const remote::function<remote::handle<token>(int)> make_token{"make token"};
const remote::function<int(remote::handle<token>)> read_token{"read token"};
const remote::function<int()> count_tokens{"count tokens"};
const remote::method<token, int()> value_of{"value"};
const remote::function<stopping_tensor()> large_answer{"large answer"};
const remote::function<int()> die{"die"};
const remote::function<int()> stop_last_rank{"stop the last rank"};

constexpr int soak_steps = 8;

/// SCENARIO_STRIKE="rank step signal microseconds" signals a rank so long after it first makes or serves a call of
/// that step. Step -1 is the making of the service, and `soak_steps` its shutdown.
class strike {
 public:
  explicit strike(int rank) {
    const std::string order = variable("SCENARIO_STRIKE");
    for (const std::string_view word : lockstep::detail::split_text(order, ' ')) {
      if (const auto number = lockstep::detail::parse_integer(word)) order_.push_back(*number);
    }
    is_due_ = order_.size() == 4 && order_[0] == rank;
  }

  void reach(int step) {
    if (is_due_ && step >= order_[1] && is_due_.exchange(false)) signal_after(static_cast<int>(order_[2]), order_[3]);
  }

 private:
  std::vector<long long> order_;
  std::atomic<bool> is_due_{false};
};

/// What a rank serves. Its handlers run one at a time.
struct server {
  struct client {
    int echoes = 0;
    bool has_finished = false;
    std::optional<remote::reply<std::string>> held;
    std::string held_text;
    std::shared_ptr<int> tokens = std::make_shared<int>();
  };

  explicit server(const world_type& world)
      : harm(world.rank().value()), clients(static_cast<std::size_t>(world.size())) {}

  client& client_of(const remote::context& call) { return clients[static_cast<std::size_t>(call.caller().value())]; }

  remote::registry functions() {
    remote::registry all;
    all.add(echo, [this](remote::context& call, int step, int number, const std::string& text) {
      harm.reach(step);
      expect(number == client_of(call).echoes++, "a call was lost, repeated or overtaken");
      expect(text == pattern(number, text.size()), "an argument changed");
      client_of(call).has_finished = step == soak_steps;
      return pattern(number + 1, text.size());
    });
    all.add(relay, [](remote::context& call, int hops, const std::string& text) {
      const remote::service& own = call.service();
      return hops == 0 ? text
                       : own.call(global_rank((own.rank().value() + 1) % own.size()), relay, hops - 1, text) + "+";
    });
    all.add(hold, [this](const remote::reply<std::string>& later, const std::string& text) {
      client_of(later).held = later;
      client_of(later).held_text = text;
      ++holds;
    });
    all.add(answer_held, [this](remote::context& call) {
      std::exchange(client_of(call).held, std::nullopt).value().send(client_of(call).held_text);
      return 0;
    });
    all.add(make_token, [this](remote::context& call, int value) {
      return call.service().share(std::make_shared<token>(value, client_of(call).tokens));
    });
    all.add(read_token, [](const remote::handle<token>& passed) { return passed.call(value_of); });
    all.add(count_tokens,
            [this](remote::context& call) { return static_cast<int>(client_of(call).tokens.use_count() - 1); });
    all.add(value_of, [](const token& own) { return own.value; });
    all.add(large_answer, [] { return stopping_tensor{pattern(0, large_bytes)}; });
    all.add(die, [] { return ::raise(SIGKILL); });
    all.add(stop_last_rank, [](remote::context& call) {
      const remote::service& own = call.service();
      if (own.rank() != own.size() - 1) return own.call(global_rank(own.rank().value() + 1), stop_last_rank);
      // So the calls are older than this rank's last heartbeat.
      pause_for(0.3);
      return ::raise(SIGSTOP);
    });
    return all;
  }

  strike harm;
  std::vector<client> clients;
  std::atomic<int> holds{0};
};

/// Numbers its calls of `echo`, and checks their answers.
class echo_caller {
 public:
  explicit echo_caller(const remote::service& service)
      : service_(service), numbers_(static_cast<std::size_t>(service.size())) {}

  void send(global_rank callee, int step, std::size_t bytes) {
    const int number = numbers_[static_cast<std::size_t>(callee.value())]++;
    open_.push_back({service_.call_async(callee, echo, step, number, pattern(number, bytes)), number, bytes});
  }

  void check_answers() {
    for (open_call& each : open_)
      expect(each.answer.get() == pattern(each.number + 1, each.bytes), "an answer changed");
    open_.clear();
  }

 private:
  struct open_call {
    remote::future<std::string> answer;
    int number;
    std::size_t bytes;
  };

  const remote::service& service_;
  std::vector<int> numbers_;
  std::vector<open_call> open_;
};

void make_every_kind_of_call(const remote::service& service, echo_caller& echoes, int step) {
  const global_rank callee((service.rank().value() + 1 + step) % service.size());
  const global_rank third((callee.value() + 1) % service.size());
  const std::string text = pattern(step, step % 2 == 0 ? 20 : 300'000);
  auto held = service.call_async(callee, hold, text);
  auto relayed = service.call_async(callee, relay, 3, text);
  for (const std::size_t bytes : {0U, 8U, 1'500'000U, 3000U, 8U}) echoes.send(callee, step, bytes);
  // The caller's own handle is gone while the one that it passed is still under way.
  auto read = service.call_async(third, read_token, service.call(callee, make_token, step));
  service.call(callee, answer_held);
  expect(held.get() == text, "a deferred answer changed");
  expect(relayed.get() == text + "+++", "a nested call's answer changed");
  expect(read.get() == step, "a handle named another object");
  echoes.check_answers();
  await([&] { return service.call(callee, count_tokens) == 0; });
}

/// Ranks before `first_caller` only serve, and so spend the whole job in `shutdown`.
void soak(world_type& world, server& own, int first_caller) {
  const int rank = world.rank().value();
  own.harm.reach(-1);
  remote::service service(world, own.functions());
  say(concat("serving ", rank));
  echo_caller echoes(service);
  if (rank >= first_caller) {
    for (int step = 0; step < soak_steps; ++step) {
      own.harm.reach(step);
      make_every_kind_of_call(service, echoes, step);
      if (first_caller == 0 && step % 4 == 1) world.barrier();
    }
    say(concat("shutting down ", rank));
    for (int callee = 0; callee < world.size(); ++callee) echoes.send(global_rank(callee), soak_steps, 400'000);
    own.harm.reach(soak_steps);
  }
  service.shutdown();
  echoes.check_answers();
  for (int caller = first_caller; caller < world.size(); ++caller)
    expect(own.clients[static_cast<std::size_t>(caller)].has_finished, "shutdown did not wait for a call");
}

/// One rank waits for a deferred answer, and the other for the handler that dies.
void kill_callee(world_type& world, server& own, global_rank callee) {
  remote::service service(world, own.functions());
  auto held = world.rank() == 2 ? service.call_async(callee, hold, "") : remote::future<std::string>();
  if (world.rank() == callee) await([&] { return own.holds != 0; });
  world.barrier();
  if (world.rank() == callee) return service.shutdown();
  world.rank() == 2 ? static_cast<void>(held.get()) : static_cast<void>(service.call(callee, die));
  say("WRONG: a dead rank answered");
}

void stop_in_nested_call(world_type& world, server& own) {
  remote::service service(world, own.functions());
  say(concat("serving ", world.rank().value()));
  if (world.rank() == 0) service.call(global_rank(1), stop_last_rank);
  service.shutdown();
}

pid_t pid_of_rank_1(world_type& world) {
  std::array<std::int64_t, 1> pid{::getpid()};
  world.broadcast(pid, global_rank(1));
  return static_cast<pid_t>(pid[0]);
}

bool is_stopped(pid_t pid) {
  return lockstep::detail::read_system_file(concat("/proc/", pid, "/stat")).find(") T ") != std::string::npos;
}

/// Rank 1 goes on only once rank 0 has served rank 2.
void stop_in_answer(world_type& world, server& own) {
  const pid_t caller = pid_of_rank_1(world);
  remote::service service(world, own.functions());
  if (world.rank() == 1)
    expect(service.call(global_rank(0), large_answer).bytes == pattern(0, large_bytes), "the large answer changed");
  if (world.rank() == 2) {
    await([&] { return is_stopped(caller); });
    echo_caller echoes(service);
    for (const std::size_t bytes : {8U, 1'500'000U}) echoes.send(global_rank(0), 0, bytes);
    echoes.check_answers();
    ::kill(caller, SIGCONT);
  }
  service.shutdown();
}

void call_stopped_rank(world_type& world, server& own) {
  const pid_t callee = pid_of_rank_1(world);
  remote::service service(world, own.functions());
  world.barrier();
  if (world.rank() == 0) {
    ::kill(callee, SIGSTOP);
    await([&] { return is_stopped(callee); });
    std::string argument = pattern(0, large_bytes);
    expect(throws(error_kind::timeout, "rank 1: did not answer",
                  [&] { service.call(global_rank(1), echo.with_timeout(0.1), 0, 0, argument); }),
           "the call did not time out");
    // The handler still runs, and checks that it got the argument as it was.
    argument.assign(argument.size(), 'x');
    ::kill(callee, SIGCONT);
    expect(service.call(global_rank(1), echo, 0, 1, pattern(1, 8)) == pattern(2, 8), "the late answer was taken");
  }
  service.shutdown();
}

/// Each rank forks while it has a handle, an open call, and another rank's call to answer.
void fork_children(world_type& world, server& own) {
  auto service = std::make_unique<remote::service>(world, own.functions());
  const global_rank next((world.rank().value() + 1) % world.size());
  auto held = service->call_async(next, hold, "kept");
  remote::handle<token> kept = service->call(next, make_token, 5);
  await([&] { return own.holds != 0; });
  world.barrier();
  for (const bool uses : {false, true}) {
    const pid_t child = ::fork();
    if (child == 0) {
      if (uses) {
        expect(throws(error_kind::usage, "forked", [&] { service->call(next, die); }), "a child made a call");
        expect(throws(error_kind::usage, "forked", [&] { kept.call(value_of); }), "a child used a handle");
        expect(throws(error_kind::usage, "forked", [&] { held.get(); }), "a child waited for an answer");
        service->shutdown();
      }
      held = {};
      kept = {};
      for (server::client& each : own.clients) each.held.reset();
      service.reset();
      ::_exit(0);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    expect(status == 0, "a child did not end well");
  }
  world.barrier();
  expect(kept.call(value_of) == 5 && service->call(next, count_tokens) == 1, "a child released its parent's object");
  service->call(next, answer_held);
  expect(held.get() == "kept", "a child answered for its parent");
  service->shutdown();
}

void play(world_type& world, const std::string& mode) {
  server own(world);
  if (mode == "soak") return soak(world, own, 0);
  if (mode == "soak-with-server") return soak(world, own, 1);
  if (mode == "kill-callee") return kill_callee(world, own, global_rank(1));
  if (mode == "kill-first-callee") return kill_callee(world, own, global_rank(0));
  if (mode == "stop-in-answer") return stop_in_answer(world, own);
  if (mode == "stop-in-nested-call") return stop_in_nested_call(world, own);
  if (mode == "call-stopped") return call_stopped_rank(world, own);
  if (mode == "fork") return fork_children(world, own);
  throw std::invalid_argument("there is no mode " + mode);
}

/// Every link's connection is given the host's type, so that the scenarios are compiled once.
world_type connect(lockstep::job& job, const std::string& link) {
  using lockstep::detail::access;
  if (link.empty()) return lockstep::host::connect(job);
  if (job.local_size() == job.size()) test::play_hosts(job, "aba");
#ifdef TEST_HAS_UCX
  if (link == "ucx") {
    const auto world = lockstep::ucx::connect(job);
    return access::make<world_type>(job, access::state(world));
  }
#endif
#ifdef TEST_HAS_MPI
  if (link == "mpi") {
    const auto world = lockstep::mpi::connect(job);
    return access::make<world_type>(job, access::state(world));
  }
#endif
  throw std::invalid_argument("this program was built without " + link);
}

}  // namespace
}  // namespace scenario

int main(int argc, char** argv) {
  using scenario::concat;
  using scenario::say;
  const std::string mode = argc > 1 ? argv[1] : "";
  const std::string link = scenario::variable("SCENARIO_LINK");
#ifdef TEST_HAS_MPI
  const int level = scenario::variable("SCENARIO_SERIALIZED").empty() ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED;
  if (int provided = 0; link == "mpi") MPI_Init_thread(&argc, &argv, level, &provided);
#endif
  const int status = lockstep::run(argc, argv, [&](lockstep::job& job) {
    const int rank = job.rank().value();
    say(concat("joined ", rank, " of ", job.size(), ", pid ", ::getpid()));
    scenario::play_and_say(rank, [&] {
      auto world = scenario::connect(job, link);
      scenario::play(world, mode);
    });
    return 0;
  });
#ifdef TEST_HAS_MPI
  if (link == "mpi" && status == 0 && MPI_Finalize() == MPI_SUCCESS) say("finalised MPI");
#endif
  return status;
}
