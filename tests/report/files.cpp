// The three files: that they parse, hold the figures, and keep a user's names as text.
#include <nlohmann/json.hpp>

#include "lockstep/detail/report/last_word.hpp"
#include "lockstep/detail/report/writer.hpp"
#include "report/made_up.hpp"
#include "support/ranks.hpp"
#include "support/scratch_folder.hpp"

namespace file_tests {

using lockstep::detail::span_kind;
using nlohmann::json;
namespace reporting = test::reporting;

TEST_SUITE_BEGIN("files");

TEST_CASE("names stay text in all three files") {
  const std::string name = "\"><script>&'\\\n\x01 w\xC3\xA9ight";
  auto records = test::even_job(2, 10);
  records[0].facts.sparse_bytes = 1000000;
  records[0].sparse_parameter = records[0].setting = records[1].host = name + "\xFF\xED\xA0\x80\xC3";
  const test::scratch_folder folder;
  reporting::job_story story{reporting::job_state::failed, 1, 0, name};
  story.held_up.waits.push_back({name, name, 7, name, {0}, {1}, 2});
  story.recoveries = 1;
  story.recovery_causes = {name};
  reporting::write_files(folder.path(), {reporting::break_down(records)}, story);

  std::string mended = name;
  for (int bad = 0; bad < 5; ++bad) mended += "\xEF\xBF\xBD";
  const json report = json::parse(test::read_file(folder / "report.json"));
  CHECK(report["verdict"][0]["kind"] == "sparse-gradients");
  CHECK(test::contains(report["verdict"][0]["text"], mended));
  CHECK(report["ranks"][1]["host"] == mended);
  CHECK(report["cause"] == name);
  CHECK(report["waits"][0]["file"] == name);
  CHECK(report["recovery_causes"][0] == name);
  CHECK(json::parse(test::read_file(folder / "trace.json"))["otherData"]["setting"] == mended);
  const std::string page = test::read_file(folder / "report.html");
  CHECK(test::contains(page, "&#x22;&#x3e;&#x3c;script&#x3e;&#x26;&#x27;\\&#x0a;&#x01; w\xC3\xA9ight"));
  CHECK_FALSE(test::contains(page, "<script"));
  CHECK_FALSE(test::contains(page, "\xFF"));
}

TEST_CASE("the files give each rank's processors, and its GPU's node where that is known") {
  auto records = test::even_job(2, 10);
  for (auto& record : records) record.facts.gpus = 2;
  records[1].facts.gpu_node = 3;
  records[1].cpus = "56-63,184-191";
  const test::scratch_folder folder;
  reporting::write_files(folder.path(), {reporting::break_down(records)});
  const json ranks = json::parse(test::read_file(folder / "report.json"))["ranks"];
  CHECK_FALSE(ranks[0].contains("gpu_numa_node"));
  CHECK(ranks[1]["gpu_numa_node"] == 3);
  CHECK(ranks[1]["cpus"] == "56-63,184-191");
  CHECK(test::contains(test::read_file(folder / "report.html"), "<td>3<td>56-63,184-191"));
}

TEST_CASE("report.json holds each rank's figures, which add up to its step") {
  const reporting::breakdown job = reporting::break_down(
      test::made_up_job(2, 1, [](int rank, int) { return test::made_up_step{rank == 0 ? 8.F : 16.F, 1, 2}; }));
  const json report = json::parse(reporting::report_json({job}));
  CHECK(report["verdict"][0]["kind"] == "straggler");
  CHECK(report["verdict"][0]["rank"] == 1);
  const auto milliseconds = [&](const char* key) {
    return doctest::Approx(1000 * report["ranks"][0]["seconds"][key].get<double>());
  };
  CHECK(milliseconds("data") == 1);
  CHECK(milliseconds("compute") == 8);
  CHECK(milliseconds("optimizer") == 2);
  CHECK(milliseconds("communication_exposed") == 1);
  CHECK(milliseconds("waiting_for_slowest") == 8);
  CHECK(1000 * report["step_seconds"].get<double>() == doctest::Approx(20));
  CHECK(report["forecast"][2]["world_size"] == 4);
}

TEST_CASE("the trace starts each step together on all ranks") {
  auto records = test::even_job(2, 1);
  records[0].timeline = {{4, span_kind::step, 0, 9}, {5, span_kind::step, 0, 1}, {6, span_kind::step, 0, 1}};
  records[1].timeline = {{5, span_kind::step, 0, 2}, {6, span_kind::step, 0, 1}, {6, span_kind::call, 0.25, 0.75, 64}};
  std::string spans;
  const json trace = json::parse(reporting::trace_json({reporting::break_down(records)}));
  for (const json& event : trace["traceEvents"]) {
    if (event["ph"] != "X") continue;
    spans += lockstep::detail::concat(event["tid"].get<int>(), ":", event["ts"].get<double>() / 1e6, "+",
                                      event["dur"].get<double>() / 1e6, " ");
  }
  const std::string page = reporting::page::of({reporting::break_down(records)}, {});
  CHECK(test::contains(page, "left:33.333%\">1.00 s</b>"));
  CHECK(spans == "1:0+1 3:0+2 1:2+1 3:2+1 4:2.25+0.5 ");
}

TEST_CASE("a job without steps still gives valid files, and a bad folder a clear error") {
  const test::scratch_folder folder;
  const std::vector job{reporting::break_down(test::rank_records(2))};
  reporting::write_files(folder.path(), job);
  CHECK(json::parse(test::read_file(folder / "report.json"))["verdict"][0]["kind"] == "unmeasured");
  CHECK(json::accept(test::read_file(folder / "trace.json")));
  CHECK(test::contains(test::message_of([&] { reporting::write_files(folder / "report.json/below", job); }),
                       "cannot create the folder"));
  CHECK(test::names_in(folder.path()).size() == 3);
}

TEST_CASE("a last word changes the state and the cause, whatever they hold, and keeps the rest") {
  const test::scratch_folder folder;
  const std::string marks = R"(<!--waits--><!--figures-->, "waits": , "recoveries": "state": "finished",)";
  reporting::job_story story{reporting::job_state::running, 5, 1000.5, marks};
  story.held_up.waits.push_back({marks, "train.cpp", 7, "", {0}, {1}, 2});
  reporting::write_files(folder.path(), {reporting::break_down(test::even_job(2, 1))}, story);
  json expected = json::parse(test::read_file(folder / "report.json"));
  CHECK(test::contains(test::read_file(folder / "report.html"), "http-equiv=\"refresh\""));

  const reporting::written_report found(folder.path());
  CHECK((found.is_of(5) && !found.is_of(6) && found.says(reporting::job_state::running)));
  CHECK((found.is_written_since(1000.5) && !found.is_written_since(1000.6)));
  found.amend({reporting::job_state::stopped, 5, 2000, marks + "!"});
  expected.update({{"state", "stopped"}, {"written_at", 2000}, {"cause", marks + "!"}});
  CHECK(json::parse(test::read_file(folder / "report.json")) == expected);
  const std::string page = test::read_file(folder / "report.html");
  CHECK(test::occurrences(page, "<b>stopped</b> at 1970-01-01 00:33:20 UTC") == 1);
  CHECK((test::contains(page, "train.cpp:7") && test::contains(page, "2 ranks, 41 steps")));
  CHECK((!test::contains(page, "refresh") && !test::contains(page, "<script")));
}

TEST_CASE("a writer that has been replaced changes nothing, even if it stalled after it had its permit") {
  const test::scratch_folder folder;
  const std::string path = folder / "report.json";
  reporting::publish(path, "older", [&] {
    reporting::remove_drafts(folder.path());
    reporting::publish(path, "newer", {});
    return true;
  });
  reporting::publish(path, "older", [] { return false; });
  CHECK(test::read_file(path) == "newer");
  CHECK(test::names_in(folder.path()).size() == 1);
}

TEST_CASE("in a job that may be replaced, a rank 0 that has been away for long writes nothing") {
  for (const double away : {0, 600}) {
    const test::scratch_folder folder;
    const lockstep::detail::recorder own;
    reporting::report_writer writer(folder.path(), 2, 600, true, {reporting::job_state::running, 5}, own);
    writer.feed()->vouch(lockstep::detail::wall_seconds() - away);
    writer.fail("its own view");
    writer.run({});
    CHECK(test::names_in(folder.path()).size() == (away == 0 ? 3 : 0));
  }
}

TEST_CASE("a host that waits for others removes an earlier run's report, and not a running job's") {
  const auto stays = [](reporting::job_state state, double age) {
    const test::scratch_folder folder;
    reporting::write_files(folder.path(), reporting::without_steps(1), {state, 5, 1000 - age});
    reporting::remove_earlier_report(folder.path(), 1000);
    return !test::names_in(folder.path()).empty();
  };
  CHECK(stays(reporting::job_state::running, 5));
  CHECK_FALSE(stays(reporting::job_state::running, 60));
  CHECK_FALSE(stays(reporting::job_state::finished, 5));
}

TEST_CASE("the page does not grow with the ranks or the recoveries, and keeps the straggler") {
  const auto page_of = [](int ranks, int recoveries) {
    const auto work = [&](int rank, int) { return test::made_up_step{rank == ranks - 9 ? 20.F : 10.F}; };
    const reporting::breakdown job = reporting::break_down(test::made_up_job(ranks, 1, work));
    reporting::job_story story;
    for (int each = 0; each < recoveries; ++each) story.earlier.add_job(job.records[0].samples, 41);
    return reporting::page::of({job}, story);
  };
  const std::string large = page_of(1000, 300);
  CHECK(test::occurrences(large, "<div class=track>") <= 66);
  CHECK(test::contains(large, "<span>rank 991</span>"));
  CHECK(test::occurrences(large, "<circle") <= 512);
  CHECK(test::contains(large, "<title>step 2: "));
  CHECK(test::occurrences(page_of(10, 0), "<circle") == 40);
}

TEST_SUITE_END();

}  // namespace file_tests
