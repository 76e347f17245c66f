#include "lockstep/detail/rendezvous/environment.hpp"

#include <doctest/doctest.h>

#include <map>

#include "lockstep/detail/launch/child.hpp"
#include "lockstep/detail/rendezvous/larger_job.hpp"
#include "lockstep/detail/rendezvous/taken_ranks.hpp"
#include "support/ranks.hpp"

namespace lockstep::detail {
namespace {

/// From "A=1 B=2".
environment_reader reader_of(std::string_view settings) {
  std::map<std::string, std::string> variables;
  for (const std::string_view setting : split_text(settings, ' ')) {
    const std::size_t equals = setting.find('=');
    variables[std::string(setting.substr(0, equals))] = setting.substr(equals + 1);
  }
  return environment_reader([variables](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  });
}

std::string summary_of(const std::string& settings) {
  const launch_environment found = reader_of(settings).launch();
  return concat(found.rank, "/", found.size, " ", found.local_rank, "/", found.local_size, " ", found.master_address);
}

const std::string hand_set = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=1234 ";
const std::string open_mpi =
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3 ";
const std::string srun =
    "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 "
    "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[08-10],fat1 ";

}  // namespace

TEST_CASE("a launcher's rank belongs to the process that took it, and to none below") {
  const auto mark = [](const std::string& settings, pid_t pid) {
    return concat(settings, taken_ranks_variable, "=", taken_ranks(reader_of(settings), pid).marks(), " ");
  };
  const auto place = [](const std::string& settings, pid_t pid) {
    const launch_environment found = taken_ranks(reader_of(settings), pid).own_variables().launch();
    return concat(found.rank, "/", found.size);
  };
  const std::string hydra = "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1 ";
  const std::string torchrun = hand_set + "LOCAL_RANK=1 TORCHELASTIC_RUN_ID=a ";
  const std::string all_at_once = srun + open_mpi + torchrun;
  for (const std::string& launcher : {hand_set, torchrun, open_mpi, hydra, srun, all_at_once}) {
    CHECK(place(launcher, 10) != "0/1");
    CHECK(place(mark(launcher, 10), 10) == place(launcher, 10));
    CHECK(place(mark(launcher, 10), 11) == "0/1");
  }
  // A rank of torchrun starts mpirun, whose rank then runs two jobs and a program.
  const std::string nested = mark(torchrun, 10) + open_mpi;
  CHECK(place(nested, 20) == "5/6");
  CHECK(place(mark(nested, 20), 20) == "5/6");
  CHECK(place(mark(nested, 20), 21) == "0/1");
  CHECK(place(mark(torchrun, 10) + "TORCHELASTIC_RUN_ID=b", 11) == "1/4");
  CHECK(place(mark(torchrun, 10) + "LOCKSTEP_RANK_TAKEN=", 11) == "1/4");
}

TEST_CASE("lists of nodes are never expanded, and a host's name has a limit") {
  CHECK(summary_of(srun + "SLURM_STEP_NODELIST=n[0-999999999] SLURM_STEP_TASKS_PER_NODE=1(x999999999)") ==
        "6/7 0/1 n0");
  const std::string name(100'000, 'n');
  for (const char* variable : {"SLURM_STEP_NODELIST", "MASTER_ADDR"}) {
    const std::string message = test::message_of([&] { summary_of(concat(srun, variable, "=", name)); });
    CHECK(test::contains(message, variable));
    CHECK(test::contains(message, "at most 255 bytes"));
    CHECK(message.size() < 400);
  }
}

TEST_CASE("each launcher's variables are read") {
  CHECK(summary_of("") == "0/1 -1/-1 ");
  CHECK(summary_of("MASTER_ADDR=head") == "0/1 -1/-1 ");
  CHECK(summary_of("RANK=0 WORLD_SIZE=1") == "0/1 -1/-1 ");
  CHECK(summary_of(hand_set) == "1/4 -1/-1 head");
  CHECK(summary_of(hand_set + "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=[fd00::1]") == "1/4 1/2 fd00::1");
  CHECK(summary_of(open_mpi) == "5/6 2/3 ");
  CHECK(summary_of("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2") == "1/2 1/2 ");
  CHECK(summary_of(srun) == "6/7 0/1 gpu08");
  CHECK(summary_of(srun + "MASTER_ADDR=other") == "6/7 0/1 other");
}

TEST_CASE("of nested launchers, the inner one counts") {
  CHECK(summary_of(srun + hand_set + "TORCHELASTIC_RUN_ID=a") == "1/4 -1/-1 head");
  CHECK(summary_of(srun + hand_set + "RANK=13 WORLD_SIZE=14") == "13/14 -1/-1 head");
  CHECK(reader_of(open_mpi + "RANK=5 WORLD_SIZE=6").launch().launcher == launcher_kind::open_mpi);
  CHECK(reader_of("RANK=0 WORLD_SIZE=1").launch().launcher == launcher_kind::none);
  CHECK(summary_of(srun + open_mpi) == "5/6 2/3 ");
  CHECK(summary_of(srun + "PMI_RANK=6 PMI_SIZE=7 WORLD_SIZE=7") == "6/7 0/1 gpu08");
  CHECK(reader_of("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1").launch().launcher == launcher_kind::none);
}

TEST_CASE("a launcher that gives only the rank takes the size from WORLD_SIZE") {
  const std::string prterun = "PMIX_RANK=2 PRTE_LAUNCHED=1 WORLD_SIZE=3 MASTER_ADDR=head ";
  CHECK(summary_of(prterun) == "2/3 -1/-1 head");
  CHECK(summary_of(srun + prterun) == "2/3 -1/-1 head");
  CHECK(summary_of("PALS_RANKID=2 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2 WORLD_SIZE=4") == "2/4 0/2 ");
  CHECK(summary_of("PMI_ID=1 PMI_PORT=a:1 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 WORLD_SIZE=2") == "1/2 1/2 ");
  CHECK(summary_of("PMIX_RANK=0") == "0/1 -1/-1 ");
  CHECK(summary_of(srun + "PMIX_RANK=6 PALS_RANKID=6") == "6/7 0/1 gpu08");
  CHECK(summary_of(hand_set + "PALS_RANKID=0") == "1/4 -1/-1 head");
}

TEST_CASE("Kubeflow's RANK is a pod's, unless something in the pod has set it") {
  const std::string pod = hand_set + "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=2 ";
  CHECK(reader_of(pod).launch().launcher == launcher_kind::none);
  CHECK(summary_of(pod + "RANK=3") == "3/4 -1/-1 head");
  CHECK(summary_of(pod + "LOCAL_RANK=0") == "1/4 0/-1 head");
  CHECK(summary_of(pod + "TORCHELASTIC_RUN_ID=none") == "1/4 -1/-1 head");
}

TEST_CASE("the hosts of a job are read from torchrun's settings, and then from SageMaker's") {
  const auto plan_of = [](const std::string& settings) {
    const host_plan plan = host_plan_reader(launch_settings(reader_of(settings))).read();
    return concat(plan.index, "/", plan.least_hosts, ":", plan.most_hosts, " ", plan.address, " ", plan.port);
  };
  const std::string sagemaker = R"(SM_HOSTS=["algo-1","algo-10","algo-2"] SM_CURRENT_HOST=algo-2 )";
  CHECK(plan_of(sagemaker) == "2/3:3 algo-1 7777");
  CHECK(plan_of(sagemaker + "PET_NNODES=3 PET_MASTER_PORT=9") == "2/3:3 algo-1 9");
  CHECK(plan_of(sagemaker + "PET_NNODES=1") == "0/1:1 127.0.0.1 0");
  CHECK(plan_of("PET_NNODES=2 PET_NODE_RANK=01 PET_MASTER_ADDR=a") == "1/2:2 a 29500");
  CHECK(plan_of("PET_NNODES=1:4 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=[fd00::1]") == "0/1:4 fd00::1 29400");
  CHECK(plan_of("PET_NNODES=2 PET_MASTER_ADDR=a PET_RDZV_ENDPOINT=[fd00::1]:5") == "0/2:2 fd00::1 5");
  const auto refusal = [&](const std::string& settings) { return test::message_of([&] { plan_of(settings); }); };
  CHECK(test::contains(refusal("PET_NNODES=2 PET_NODE_RANK=2"), "PET_NODE_RANK is '2'"));
  CHECK(test::contains(refusal(sagemaker + "SM_CURRENT_HOST=algo-3"), "SM_CURRENT_HOST is 'algo-3'"));
  for (const std::string list : {"a,b", "[]", R"(["a","b")", R"(["a""b"])", R"(["a",""])", R"(["a)"}) {
    CHECK(test::contains(refusal("SM_HOSTS=" + list), "SM_HOSTS is"));
  }
}

TEST_CASE("a job is smaller than its environment only if that has more hosts or tasks") {
  const auto warns = [](const std::string& settings, formed_job job) {
    return !larger_job_warning(reader_of(settings), job).empty();
  };
  const std::string step = "SLURM_JOB_NUM_NODES=4 SLURM_NTASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS=2 ";
  CHECK(!warns(step, {16, 2, 2}));
  CHECK(warns(step + "SLURM_STEP_NUM_TASKS=16", {16, 2, 2}));
  CHECK(!warns("SLURM_JOB_NUM_NODES=1 SLURM_NTASKS=32 RANK=0 WORLD_SIZE=4", {4, 1, 1}));
  CHECK(warns("RANK=1 WORLD_SIZE=2", {4, 1, 1}));
  CHECK(!warns("PET_NNODES=2:8 PET_NPROC_PER_NODE=auto", {2, 2, 2}));
  CHECK(warns("PET_NNODES=2 PET_NPROC_PER_NODE=8", {2, 2, 2}));
  for (const std::string two_hosts : {"NHOSTS=2", "NODE_RANK=1", "PET_NODE_RANK=1"}) {
    CHECK(warns(two_hosts, {2, 1, 2}));
    CHECK(!warns(two_hosts, {2, 2, 2}));
  }
  CHECK(warns("NODE_RANK=2", {2, 2, 2}));
  CHECK(!warns("NHOSTS=1 NODE_RANK=0 PET_NODE_RANK=0", {}));
  for (const std::string size : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE"}) {
    CHECK(warns(size + "=2", {8, 1, 1}));
    CHECK(!warns(size + "=2", {2, 1, 2}));
  }
}

TEST_CASE("Slurm's steps get ports of their own") {
  const int port = reader_of(srun).launch().master_port;
  CHECK(port == reader_of(srun + "SLURM_PROCID=0 SLURM_NODEID=0").launch().master_port);
  CHECK(port != reader_of(srun + "SLURM_STEP_ID=1").launch().master_port);
  CHECK(reader_of(srun + "MASTER_PORT=99").launch().master_port == 99);
}

TEST_CASE("a half-set or contradictory environment names the variable") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"RANK=1", "RANK is set but WORLD_SIZE is not"},
      {"WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"},
      {"RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not"},
      {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=a", "MASTER_PORT is not"},
      {hand_set + "RANK=4", "RANK is '4', but it must be a whole number from 0 to 3, since WORLD_SIZE is 4"},
      {hand_set + "RANK=1x", "RANK is '1x'"},
      {hand_set + "WORLD_SIZE=0", "WORLD_SIZE is '0'"},
      {hand_set + "WORLD_SIZE=99999999999999999999", "WORLD_SIZE is '9999"},
      {hand_set + "MASTER_PORT=65536", "MASTER_PORT is '65536'"},
      {hand_set + "LOCAL_WORLD_SIZE=5", "LOCAL_WORLD_SIZE is '5'"},
      {hand_set + "LOCAL_WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK is '2'"},
      {hand_set + "LOCKSTEP_TOKEN=" + std::string(1025, 'x'), "LOCKSTEP_TOKEN is longer"},
      {open_mpi + "WORLD_SIZE=8", "WORLD_SIZE is '8', but the launcher that set OMPI_COMM_WORLD_SIZE makes it 6"},
      {open_mpi + "RANK=0 WORLD_SIZE=1", "WORLD_SIZE is '1', but the launcher that set OMPI_COMM_WORLD_SIZE"},
      {srun + hand_set + "WORLD_SIZE=7", "RANK is '1', but the launcher that set SLURM_STEP_NUM_TASKS makes it 6"},
      {"PMIX_RANK=1 RANK=0 WORLD_SIZE=1", "PMIX_RANK is '1'"},
      {"PMIX_RANK=1 WORLD_SIZE=2", "MASTER_ADDR is not"},
      {"PALS_RANKID=0 PALS_LOCAL_SIZE=4", "PALS_RANKID is '0'"},
      {"PMI_ID=0 PMI_PORT=a:1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", "leave out -pmi-port"},
      {srun + "SLURM_PROCID=0 SLURM_NODEID=0 SLURMD_NODENAME=fat1", "task 0 is not on gpu08"},
      {"LOCAL_RANK=1", "LOCAL_RANK is set but RANK is not"},
      {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not"},
      {srun + "SLURM_STEP_TASKS_PER_NODE=2(x3", "SLURM_STEP_TASKS_PER_NODE is"},
      {srun + "SLURM_NODEID=4", "SLURM_NODEID"},
      {srun + "SLURM_STEP_NODELIST=gpu[08", "SLURM_STEP_NODELIST is"}};
  for (const auto& each : cases) {
    const std::string message = test::message_of([&] { reader_of(each.first).launch(); });
    CHECK_MESSAGE(test::contains(message, each.second), message);
  }
}

TEST_CASE("Slurm's compressed node lists give their first host") {
  CHECK(first_slurm_node("login") == "login");
  CHECK(first_slurm_node("a1,b[2-3]") == "a1");
  CHECK(first_slurm_node("n[007,010-012]") == "n007");
  CHECK(first_slurm_node("rack[1-2]-n[03,05].ib,x") == "rack1-n03.ib");
  for (const char* broken : {"", ",a", "n[", "n[]", "n]", "n[a-b]", "n[-1]"}) CHECK(!first_slurm_node(broken));
}

TEST_CASE("the timeout comes from the options, then LOCKSTEP_TIMEOUT") {
  CHECK(reader_of("").timeout_seconds(0) == 600);
  CHECK(reader_of("LOCKSTEP_TIMEOUT=2.5").timeout_seconds(0) == 2.5);
  CHECK(reader_of("LOCKSTEP_TIMEOUT=.25").timeout_seconds(0) == 0.25);
  CHECK(reader_of("LOCKSTEP_TIMEOUT=2").timeout_seconds(7) == 7);
  for (const std::string bad : {"0", "-1", "nan", "1.2.3", "5s", "."}) {
    CHECK_THROWS_AS(reader_of("LOCKSTEP_TIMEOUT=" + bad).timeout_seconds(0), error);
  }
}

TEST_CASE("--local-rank is taken out of the arguments, in every spelling") {
  for (const std::string_view line : {"a --local-rank=3 -x", "a --local_rank=3 -x", "a -x --local-rank 3"}) {
    const auto parts = split_text(line, ' ');
    std::vector<std::string> words(parts.begin(), parts.end());
    std::vector<char*> argv = pointers_to(words);
    auto argc = static_cast<int>(words.size());
    CHECK(strip_local_rank(argc, argv.data()) == 3);
    CHECK(argc == 2);
    CHECK(std::string(argv[1]) == "-x");
    CHECK(argv[2] == nullptr);
  }
}

}  // namespace lockstep::detail
