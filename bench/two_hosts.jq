# Compares the lines of bench/two-hosts, each {way, seconds, accuracy, weights, models_each_way}.

def epoch($way): "two hosts, MLP epoch, \($way)";

# One line as times of the works that it is, or is a peer of.
def two_hosts_times:
  {round, seconds} + (
    if .way == "ddp" then {work: epoch("mpi", "ucx", "mpi-int8", "ucx-int8"), who: "PyTorch DDP"}
    else {work: epoch(.way), who: "lockstep"}, (select(.way == "mpi") | {work: epoch("ucx"), who: "MPI"})
    end);

def two_hosts_target: if .peer == "MPI" then 0.91 elif .work | endswith("int8") then 2 else 1.4 end;

def verdict($met): if $met then "met" else "MISSED" end;

# What is not a time, as lines of text.
def two_hosts_findings:
  (map(select(.way)) | group_by(.way) | map({key: .[0].way, value: max_by(.models_each_way)}) | from_entries) as $runs
  | ($runs[] | "two hosts, \(.way): \(.models_each_way * 1000 | round / 1000) models each way a step, accuracy \(.accuracy * 10000 | round / 100)%"
      + if .way == "mpi" or .way == "ucx" then "; at most 1.1 models: \(verdict(.models_each_way <= 1.1))"
        elif .way == "ddp" then ""
        else "; within half a point of fp32: \(verdict(.accuracy - $runs[.way[:3]].accuracy | fabs <= 0.005))"
        end),
    (map(select(.way == "mpi" or .way == "ucx").weights) | select($runs.mpi and $runs.ucx)
     | "two hosts: the same weights over MPI and UCX, in every round: \(verdict(unique | length == 1))");
