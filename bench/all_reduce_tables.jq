# Prints the all-reduce tables of docs/performance.md from bench/run's measurements:
#   jq -rs -L bench -f bench/all_reduce_tables.jq build/bench/measurements.jsonl

include "all_reduce";

def decimals($count): (. * pow(10; $count) | round | tostring) | ("00"[:[$count + 1 - length, 0] | max] + .) | "\(.[:-$count]).\(.[-$count:])";
def three_digits: if . < 10 then decimals(2) elif . < 100 then decimals(1) else round end;
def duration: if . < 1e-3 then "\(. * 1e6 | three_digits) µs" else "\(. * 1e3 | three_digits) ms" end;
def line: "| \(map(. // "" | tostring) | join(" | ")) |";
def heading: line, "|\(map("---") | join("|"))|";
def find($memory; $peer): first(.[] | select(.memory == $memory and .peer == $peer)) // {};
def time($field): .[$field] | if . then duration else null end;
def speed_up: .speed_up | if . then decimals(2) else null end;
def by_size($read): map(select(.read == $read)) | group_by(.bytes // infinite)[];

(map(select(.bytes)) | all_reduce_comparisons) as $rows
| (["Size", "Latency", "Caller's memory", "Library's memory", "The release, caller's", "Open MPI", "MPICH", "Intel MPI", "memcpy"] | heading),
  ($rows | by_size(false) | select(.[0].bytes)
   | [.[0].size, (.[0] | if .cores == "mixed" then .cores else "\(.latency_ns) ns" end),
      (find("caller", "library"; "the best MPI") | time("seconds")),
      (find("caller"; "the release", "Open MPI", "MPICH", "Intel MPI"), find("library"; "memcpy") | time("peer_seconds"))] | line),
  "",
  (["Speed-up at", "Caller's, over the best MPI", "with a read", "Library's, over the best MPI", "with a read",
    "Caller's, over the release", "with a read"] | heading),
  ([$rows | by_size(false)] as $alone | [$rows | by_size(true)] as $read | [$alone, $read] | transpose[]
   | [.[0][0].size, ((["caller", "the best MPI"], ["library", "the best MPI"], ["caller", "the release"]) as [$memory, $peer]
      | .[] | find($memory; $peer) | speed_up)] | line)
