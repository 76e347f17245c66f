// Real steps, on the host and on the stand-ins for CUDA. A sleep is the least that a time can be, so no
// check here depends on how busy the machine is.
#include <chrono>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "cuda/model.hpp"
#include "lockstep/data/loader.hpp"
#include "lockstep/lockstep.hpp"
#include "report/made_up.hpp"
#include "support/scratch_folder.hpp"

namespace live_tests {

using lockstep::activity;
using lockstep::detail::rank_record;
using lockstep::detail::step_sample;
using nlohmann::json;

void sleep_milliseconds(int count) { std::this_thread::sleep_for(std::chrono::milliseconds(count)); }

template <class World>
rank_record record_of(const World& world) {
  return lockstep::detail::comm_of(world).record().copy();
}

struct two_tensors {
  explicit two_tensors(lockstep::host::communicator ranks) : world(std::move(ranks)), replica(world, list()) {}
  explicit two_tensors(lockstep::job& job) : two_tensors(lockstep::host::connect(job)) {}

  lockstep::parameters list() {
    lockstep::parameters parameters;
    parameters.add("dense", values[0], gradients[0]);
    parameters.add("table", values[1], gradients[1]);
    return parameters;
  }

  void train(int steps) {
    for (int step = 0; step < steps; ++step) replica.synchronize(lockstep::mean_over(4));
  }

  std::array<std::vector<float>, 2> values{std::vector<float>(2000), std::vector<float>(1000)};
  std::array<std::vector<float>, 2> gradients{std::vector<float>(2000, 1), std::vector<float>(1000, -0.F)};
  lockstep::host::communicator world;
  lockstep::data_parallel<lockstep::host::transport> replica;
};

/// Sets LOCKSTEP_REPORT while no rank runs.
struct requested_report {
  explicit requested_report(const std::string& folder) { ::setenv("LOCKSTEP_REPORT", folder.c_str(), 1); }
  ~requested_report() { ::unsetenv("LOCKSTEP_REPORT"); }
};

json report_in(const test::scratch_folder& folder) { return json::parse(test::read_file(folder / "report.json")); }

/// A report that is only partly written would not parse.
json await_report(const test::scratch_folder& folder, const std::function<bool(const json&)>& is_awaited) {
  for (int turn = 0; turn < 6000; ++turn, sleep_milliseconds(10)) {
    if (!std::filesystem::exists(folder / "report.json")) continue;
    if (json report = report_in(folder); is_awaited(report)) return report;
  }
  throw std::runtime_error("the report did not come: " + test::read_file(folder / "report.json"));
}

TEST_SUITE_BEGIN("live");

TEST_CASE("the loader, the marks and the reduction reach the record, and every rank gets one report") {
  test::on_threads(2, [](lockstep::job& job) {
    two_tensors model(job);
    const lockstep::batch_sampler sampler(job, 24, 2);
    const auto slow_fetch = [](std::uint64_t index) { return sleep_milliseconds(2), index; };
    const auto count = [](std::vector<std::uint64_t>&& samples) { return samples.size(); };
    lockstep::loader batches(job, sampler.epoch(0), slow_fetch, count, {0, {}});
    while (batches.next() != nullptr) {
      model.replica.accumulate(lockstep::mean_over(3));
      model.replica.begin(lockstep::mean_over(4));
      model.replica.finish();
      const lockstep::timed_section section(model.world, activity::optimizer);
      sleep_milliseconds(1);
    }
    const rank_record record = record_of(model.world);
    CHECK(record.facts.steps == 12);
    CHECK(record.facts.times_data);
    CHECK(record.samples.size() == 11);
    for (const step_sample& each : record.samples) {
      CHECK(each.data >= 0.002);
      CHECK(each.optimizer >= 0.001);
      CHECK(each.blocked > 0);
      CHECK(each.weight == 7);
      CHECK(each.bytes >= 12000);
    }
    CHECK(record.facts.library_bytes > 12000);
    CHECK(record.facts.process_bytes > record.facts.library_bytes);
    CHECK(record.sparse_parameter == "table");
    CHECK(record.facts.sparse_bytes == 4000);

    const std::string summary = model.replica.report().summary();
    CHECK(test::contains(summary, "2 ranks, 12 steps"));
    CHECK(test::side_channel(job).broadcast(summary) == summary);

    model.replica.begin(lockstep::mean_over(4));
    CHECK(test::contains(test::message_of([&] { model.replica.report(); }), "in the middle of a step"));
    model.replica.finish();
  });
}

TEST_CASE("a loop without a replica marks its own steps") {
  test::on_threads(2, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    std::vector<float> out(50);
    std::vector<float> in(50);
    for (int step = 0; step < 10; ++step) {
      world.all_to_all(out, in);
      lockstep::mark_step(world, 5);
    }
    CHECK(test::contains(lockstep::report(world).summary(), "100 B a step in 1 call;"));
    two_tensors model(world);
    model.train(3);
    lockstep::mark_step(world, 5);
    CHECK(record_of(world).facts.steps == 13);
  });
}

TEST_CASE("the files are written as the job ends, whichever rank leaves first") {
  for (const int ranks : {1, 3}) {
    const test::scratch_folder folder;
    const requested_report request(folder.path());
    test::on_threads(ranks, [](lockstep::job& job) {
      two_tensors(job).train(10);
      if (job.rank() == 2) sleep_milliseconds(50);
    });
    CHECK(test::contains(test::read_file(folder / "report.json"), lockstep::detail::concat("\"world_size\": ", ranks)));
    CHECK(test::contains(test::read_file(folder / "report.json"), "\"steps\": 10,"));
    CHECK_FALSE(test::contains(test::read_file(folder / "report.json"), "\"timed_steps\": 0"));
  }
}

TEST_CASE("each group has its own record, in the summary and in the files, under the job's ranks") {
  const test::scratch_folder folder;
  const requested_report request(folder.path());
  test::on_threads(5, [](lockstep::job& job) {
    const auto world = lockstep::host::connect(job);
    const bool small = job.rank().value() % 2 == 1;
    two_tensors model(world.split(small ? 1 : 0));
    for (int step = 0; step < (small ? 7 : 12); ++step) {
      model.train(1);
      const lockstep::timed_section on_the_parent(world, activity::optimizer);
      sleep_milliseconds(1);
    }
    CHECK(record_of(model.world).samples.back().optimizer >= 0.001);
    const std::string own = model.replica.report().summary();
    CHECK_MESSAGE(test::contains(own, small ? "2 ranks, 7 steps" : "3 ranks, 12 steps"), own);
    CHECK_FALSE(test::contains(own, small ? "12 steps" : "7 steps"));
    const std::string all = lockstep::report(world).summary();
    CHECK_MESSAGE((test::contains(all, "the group of ranks 1, 3") && test::contains(all, "12 steps")), all);
  });
  const auto report = nlohmann::json::parse(test::read_file(folder / "report.json"));
  REQUIRE(report["groups"].size() == 2);
  CHECK(report["groups"][0]["steps"] == 12);
  CHECK(report["groups"][1]["steps"] == 7);
  // The top level is the group that trained for longest, which on a busy machine may be either.
  const auto seconds = [](const nlohmann::json& group) {
    return group["step_seconds"].get<double>() * group["steps"].get<double>();
  };
  CHECK(seconds(report) >= 0.99 * std::max(seconds(report["groups"][0]), seconds(report["groups"][1])));
  CHECK(report["groups"][1]["ranks"][1]["rank"] == 3);
  CHECK(test::contains(test::read_file(folder / "report.html"), "the group of ranks 1, 3"));
  CHECK(nlohmann::json::accept(test::read_file(folder / "trace.json")));
}

TEST_CASE("a job that fails gives the cause, and a report that fails does not fail the job") {
  const test::scratch_folder folder;
  const auto run = [](const std::string& into, int ranks, bool fails) {
    const requested_report request(into);
    return test::message_of([&] {
      test::on_threads(ranks, [&](lockstep::job& job) {
        two_tensors(job).train(3);
        if (fails && job.rank() == ranks - 1) throw std::runtime_error("out of patience");
      });
    });
  };
  for (const int ranks : {1, 2}) {
    CHECK(run(folder.path(), ranks, true) == "out of patience");
    const json report = report_in(folder);
    CHECK(report["state"] == "failed");
    CHECK(test::contains(report["cause"], "out of patience"));
    CHECK(report["world_size"] == ranks);
  }
  CHECK(run(folder / "report.json/below", 2, false).empty());
}

TEST_CASE("a running job has a report before its first step, and later its steps") {
  for (const int ranks : {1, 2}) {
    const test::scratch_folder folder;
    const requested_report request(folder.path());
    test::on_threads(ranks, [&](lockstep::job& job) {
      const json first = await_report(folder, [](const json&) { return true; });
      CHECK(first["state"] == "running");
      CHECK(first["ranks"].size() == static_cast<std::size_t>(ranks));
      CHECK(first["verdict"][0]["kind"] == "unmeasured");
      two_tensors model(job);
      model.train(20);
      const json later = await_report(folder, [](const json& report) { return report["timed_steps"] > 15; });
      CHECK(later["state"] == "running");
      CHECK(later["run"] == first["run"]);
      CHECK(later["data_is_measured"] == false);
    });
    CHECK(report_in(folder)["state"] == "finished");
    CHECK(test::names_in(folder.path()).size() == 3);
  }
}

TEST_CASE("two models on a communicator have a record each, and a sharded optimizer sends no more") {
  const test::scratch_folder folder;
  const requested_report request(folder.path());
  test::on_threads(3, [](lockstep::job& job) {
    two_tensors whole(job);
    std::vector<float> values(3000);
    std::vector<float> gradient(3000, 1);
    lockstep::parameters list;
    list.add("w", values, gradient);
    lockstep::data_parallel_options options;
    options.shard_optimizer = true;
    lockstep::data_parallel sharded(whole.world, list, options);
    for (int turn = 0; turn < 10; ++turn) {
      whole.train(1);
      for (int step = 0; step < 3; ++step) {
        sharded.gather_weights();
        sharded.synchronize(lockstep::mean_over(9));
      }
    }
  });
  const json groups = report_in(folder)["groups"];
  REQUIRE(groups.size() == 2);
  CHECK(groups[1]["group"] == "model 2");
  for (std::size_t model = 0; model < 2; ++model) {
    const json& rank = groups[model]["ranks"][1];
    CHECK(groups[model]["steps"] == (model == 0 ? 10 : 30));
    CHECK(rank["weight_per_step"] == (model == 0 ? 4 : 9));
    CHECK(rank["bytes_per_step"].get<double>() == doctest::Approx(2 * 12000 * 2 / 3.0).epsilon(0.1));
  }
}

TEST_CASE("a job that may go on is not called failed, and the next one shows the recovery") {
  namespace detail = lockstep::detail;
  const test::scratch_folder folder;
  const requested_report request(folder.path());
  const detail::fd_pair launcher = detail::make_socket_pair(SOCK_SEQPACKET);
  const auto survival = std::make_shared<detail::survivor>(launcher.second.get());
  detail::job_place place;
  const auto run_job = [&](const std::optional<detail::fault>& end) {
    detail::survival_message{detail::survival_message::kind::placed, place.encode()}.send(launcher.first.get());
    REQUIRE(survival->await_job() == detail::survival_message::kind::placed);
    std::vector<detail::rank_origin> origins = detail::origins_of_threads(2, {120, true, ""}, {true});
    origins[0].survival = survival;
    const auto run_rank = [&](detail::rank_origin& origin) {
      const auto runtime = std::make_shared<detail::job_runtime>(std::move(origin));
      auto job = detail::access::make<lockstep::job>(std::in_place, runtime);
      two_tensors(job).train(10);
      if (job.rank() != 0 || !end) return;
      await_report(folder, [&](const json& report) {
        return report["recoveries"] == place.facts.recoveries && report["steps"] == 10;
      });
      runtime->monitor().report(*end);
    };
    std::thread other([&] { run_rank(origins[1]); });
    run_rank(origins[0]);
    other.join();
    return report_in(folder);
  };
  CHECK(run_job(detail::fault{lockstep::error_kind::rank_lost, 1, "died", true})["state"] == "running");
  place.facts.recoveries = 1;
  place.causes = {"rank 1 died"};
  const json next = run_job(std::nullopt);
  CHECK(next["state"] == "finished");
  CHECK(next["recoveries"] == 1);
  CHECK(next["recovery_causes"] == json::array({"rank 1 died"}));
  const std::string page = test::read_file(folder / "report.html");
  CHECK((test::contains(page, "<li>rank 1 died") && test::occurrences(page, "<circle") == 18));
  place.facts.recoveries = 2;
  CHECK(run_job(detail::fault{lockstep::error_kind::usage, 0, "wrong"})["cause"] == "rank 0: wrong");
}

TEST_CASE("on a GPU the times are the stream's, and taking them never waits") {
  test::standin_backend::run(2, [](test::gpu_world& world) {
    test::constant_model model(world);
    model.feed(0, 1);
    model.step();
    const std::size_t waits = standin::this_thread().host_waits;
    for (int step = 0; step < 3; ++step) {
      {
        const lockstep::timed_section section(world, activity::optimizer, model.stream());
        test::delay(model.stream());
      }
      model.step();
    }
    CHECK(standin::this_thread().host_waits == waits);
    CHECK(model.has_moved_by(0));
    const rank_record record = record_of(world);
    CHECK(record.samples.size() == 3);
    for (const step_sample& each : record.samples) CHECK(each.optimizer >= 0.049);

    model.step();
    CHECK(record_of(world).facts.sparse_bytes == 600);
    CHECK(test::contains(model.replica.report().summary(), "2 ranks, 5 steps"));
  });
}

TEST_CASE("a host's cores are not held against ranks that compute on GPUs") {
  ::setenv("OMP_NUM_THREADS", "1000", 1);
  test::standin_backend::run(2, [](test::gpu_world& world) {
    test::constant_model model(world);
    model.feed(1, 1);
    model.step();
    const std::string summary = model.replica.report().summary();
    CHECK_MESSAGE(!test::contains(summary, "runs 2 ranks of 1000 threads"), summary);
  });
  ::unsetenv("OMP_NUM_THREADS");
}

TEST_CASE("graph replays count as steps, and a capture does not") {
  const standin::scoped_machine machine({2});
  test::standin_backend::run(2, [](test::gpu_world& world) {
    test::constant_model model(world);
    model.feed(1, 1);
    model.step();
    const lockstep::cuda::captured_step step(model.replica, model.stream(), [&] {
      const lockstep::timed_section section(world, activity::optimizer, model.stream());
      model.step();
    });
    for (int replay = 0; replay < 12; ++replay) CHECK(step.replay().finite());
    CHECK(model.has_moved_by(13));
    const rank_record record = record_of(world);
    CHECK(record.facts.steps == 13);
    CHECK(record.facts.replayed_steps == 12);
    CHECK(record.samples.size() == 11);
  });
}

TEST_SUITE_END();

}  // namespace live_tests
