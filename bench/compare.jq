# What bench/run makes of its measurements, each of which is {work, who, round, seconds}, an all-reduce's, a
# line of bench/two-hosts, or {work, who, mebibytes}.

include "all_reduce";
include "two_hosts";

def median: sort | .[length / 2 | floor];

# {work: {who: the best of the rounds' medians}}, with the works in the order in which they first ran.
def best_times:
  . as $all
  | reduce .[] as $one ({}; .[$one.work][$one.who] //= (
      $all | map(select(.work == $one.work and .who == $one.who)) | group_by(.round) | map(map(.seconds) | median) | min));

# The least speed-up that is our target on two ranks, or null. Within 1.25 times a floor is a speed-up of 0.8.
def target:
  if .work | startswith("all-reduce") then all_reduce_target
  elif .work | startswith("two hosts") then two_hosts_target
  elif .work | startswith("GPU step") then (if .peer == "PyTorch DDP" and (.work | endswith("host time")) then 1 else null end)
  elif .work | startswith("GPU") then (if .peer == "PyTorch" then 1 else 0.9 end)
  else
    {
      "bert-base, caller / PyTorch DDP": 4,
      "bert-base, library / PyTorch DDP": 7,
      "MLP epoch / PyTorch DDP": 1.3,
      "MLP epoch / PyTorch, threads": 1,
      "MLP epoch / its products alone": 0.8,
      "fully sharded, peak memory of four ranks / replicated": 2.23,
      "fully sharded step / replicated": 0.87,
      "fully sharded step / PyTorch FSDP2": 1.5,
      "pipeline step / one core": 1.3,
      "pipeline step / PyTorch 1F1B": 1,
      "remote call, 4 B / PyTorch RPC": 30,
      "remote call, 1 MiB / PyTorch RPC": 4,
      "MLP epoch with commits / without": 0.971,
      "MLP epoch with commits, sharded optimizer / without": 0.971,
      "ratings epoch / fastai": 30,
      "ratings epoch, with a range / fastai": 30,
      "ResNet step / PyTorch DDP": 1,
      "VGG step / PyTorch DDP": 1,
      "GPT-2 step / PyTorch DDP": 1,
      "ratings epoch / one rank": 1.3,
      "sparse step / PyTorch at its best": 6,
      "sparse step / one rank": 1.5,
      "checks in a step / the MLP step": 100,
      "step on one rank / no library": 0.99,
      "step with the replica check / without": 0.99
    }["\(.work) / \(.peer)"]
  end;

# Its `speed_up` is how many times less memory ours takes, so at most 0.45 of the peer's is 2.23.
def memory_comparisons:
  group_by(.work) | map((.[] | select(.who == "lockstep")) as $ours | .[] | select(.who != "lockstep")
    | {work, mebibytes: $ours.mebibytes, peer: .who, peer_mebibytes: .mebibytes, speed_up: (.mebibytes / $ours.mebibytes)});

def comparisons($ranks):
  (map(select(.bytes)) | all_reduce_comparisons) + (map(select(.mebibytes)) | memory_comparisons) +
  [map(select(.work and .seconds), (select(.way) | two_hosts_times)) | best_times | to_entries[] | {work: .key, seconds: .value.lockstep} as $ours
   | select($ours.seconds)
   | .value | del(.lockstep)
   | if length == 0 then $ours
     else to_entries[] | $ours + {peer: .key, peer_seconds: .value, speed_up: (.value / $ours.seconds)} end]
  | map((if $ranks == 2 and .peer then target else null end) as $target
        | if $target then . + {target: $target, met: (.speed_up >= $target)} else . end);
