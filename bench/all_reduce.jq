# Compares the measurements of all_reduce.sh. Each has {who, bytes, median_us}, and all but memcpy's {read, latency_ns}.
# Those of lockstep and of the release have {memory}, and an MPI's {settings, in_place}.

def size_name: if . < 1048576 then "\(. / 1024) KiB" else "\(. / 1048576) MiB" end;
def contestant: [.who, .memory, .settings, .in_place];
def fastest: min_by(.median_us) // empty;

# Adds {cores}: "near" or "apart" if the latency between the ranks stayed below or above twice the run's least.
def with_cores:
  (2 * ([.[].latency_ns[]] | min // 0)) as $limit
  | map(.cores = if (.latency_ns | max) <= $limit then "near" elif (.latency_ns | min) > $limit then "apart" else "mixed" end);

# Of the measurements of one size, those of the first of these states in which every contestant was timed, or else all.
def in_one_state($states):
  (map(contestant) | unique) as $everyone
  | first(($states[] as $state | map(select(.cores == $state)) | select(map(contestant) | unique == $everyone)),
          map(.cores = "mixed"));

# The rows of one size, alone or with a read.
def rows_of_size($memcpy):
  map(select(.settings)) as $mpis
  | ("caller", "library") as $memory
  | (map(select(.who == "lockstep" and .memory == $memory)) | fastest) as $ours
  | def against($peer):
      ($ours | {bytes, memory, read, cores, latency_ns: (.latency_ns | max), seconds: (.median_us / 1e6)})
      + {size: ($ours.bytes | size_name), $peer, peer_seconds: (.median_us / 1e6), speed_up: (.median_us / $ours.median_us)};
    ($mpis | fastest | against("the best MPI") + {best: .who, settings, in_place}),
    (select($memory == "caller" and ($ours.read | not)) | $mpis | group_by(.who)[] | fastest | against(.who)),
    (map(select(.who == "the release" and .memory == $memory)) | fastest | against(.who)),
    (select($memory == "library" and ($ours.read | not)) | $memcpy | map(select(.bytes == $ours.bytes)) | fastest | against(.who));

def geometric_means:
  group_by([.memory, .read, .peer])[]
  | select(.[0].peer != "memcpy")
  | (.[0] | {memory, read, peer}) + {size: "geometric mean", speed_up: (map(.speed_up | log) | add / length | exp)};

def all_reduce_comparisons($states):
  map(select(.who == "memcpy")) as $memcpy
  | [map(select(.who != "memcpy")) | with_cores | group_by([.read, .bytes])[] | in_one_state($states) | rows_of_size($memcpy)]
  | . + [geometric_means]
  | sort_by(.read)
  | map({work: "all-reduce\(if .read then " and read" else "" end), \(.size), \(.memory)"} + .);

def all_reduce_comparisons: all_reduce_comparisons(["near", "apart"]);

# For two ranks, on the all-reduce alone. Within 1.25 times memcpy is a speed-up of 0.8.
def all_reduce_target:
  if .read then null
  elif .peer == "memcpy" then (if .bytes >= 25 * 1048576 then 0.8 else null end)
  elif .bytes then (if .memory == "caller" and .peer == "the best MPI" then 1.4 else null end)
  else {"caller / the best MPI": 1.8, "caller / the release": 1.15, "library / the best MPI": 3}["\(.memory) / \(.peer)"]
  end;
