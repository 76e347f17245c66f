#!/bin/bash
# programs.sh LOCKSTEP_RUN MLP EMBEDDING: the programs keep the release's flags and variables, and open its files.
#
# With `record` as a fourth argument, it first writes stored/embedding*, and stored/mlp.tar.gz. That was done once, with
# the release's programs, which also gave the losses below.
set -euo pipefail
launcher=$(realpath "$1")
mlp=$(realpath "$2")
embedding=$(realpath "$3")
stored=$(cd "$(dirname "$0")/stored" && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

fail() {
  echo "$*" >&2
  exit 1
}

train() { "$@" --device cpu --json >lines 2>said || fail "$* failed: $(cat said)"; }

# gives KEY VALUE: the last line of JSON has that figure, but for the rounding of another CPU or number of ranks.
gives() {
  local found
  found=$(tail -n 1 lines | sed -n "s/.*\"$1\":\([0-9][^,}]*\).*/\1/p")
  awk "BEGIN { exit !((${found:--1} - $2) ^ 2 <= (1e-4 * $2) ^ 2) }" || fail "line ${BASH_LINENO[0]}: $1 is $found, not $2"
}

# The names, dtypes and shapes of a safetensors file.
header_of() { head -c $((8 + $(od -An -tu4 -N4 "$1"))) "$1" | tail -c +9; }

# Twelve images with three lit pixels each.
mkdir images
for split in train t10k; do
  {
    printf '\0\0\10\3\0\0\0\14\0\0\0\34\0\0\0\34'
    for lit in '~!!' '!~!' '!!~' 'z0!' '0z!' '!0z' 'p!0' '!p0' '0!p' 'h00' '0h0' '00h'; do
      printf %s "$lit"
      head -c 781 /dev/zero
    done
  } >"images/$split-images-idx3-ubyte"
  printf '\0\0\10\1\0\0\0\14\0\1\2\0\1\2\0\1\2\0\1\2' >"images/$split-labels-idx1-ubyte"
done
images=(--data images --batch-size 5 --lr 0.02 --seed 3 --epochs 4)
ratings=(--generate '8,6,200' --factors 2 --batch-size 16 --lr 0.05 --seed 3)

if [[ ${4:-} == record ]]; then
  train "$embedding" "${ratings[@]}" --nproc-per-node 2 --max-steps 13 --checkpoint "$stored/embedding" \
    --save "$stored/embedding.safetensors"

  # Only a few units of this network are alive, so its files are nearly all zeros, and compress to a few kilobytes.
  train "$mlp" "${images[@]}" --nproc-per-node 1 --max-steps 0 --save random.safetensors
  start=$((8 + $(header_of random.safetensors | wc -c)))
  head -c "$start" random.safetensors >sparse.safetensors
  truncate -r random.safetensors sparse.safetensors
  for offset in $(header_of random.safetensors | grep -o '"data_offsets":\[[0-9]*' | cut -d[ -f2); do
    printf '\0\0\0\77\0\0\200\76\0\0\100\77' | dd of=sparse.safetensors bs=1 seek=$((start + offset)) conv=notrunc status=none
  done
  train "$mlp" "${images[@]}" --nproc-per-node 2 --shard-optimizer --max-steps 4 --init sparse.safetensors \
    --checkpoint mlp --save mlp.safetensors
  tar --sort=name --owner=0 --group=0 --numeric-owner --mtime=@0 -c mlp mlp.safetensors | gzip -9n >"$stored/mlp.tar.gz"
fi

# Flags.

lists() {
  local help flag
  help=$("$1" --help)
  for flag in "${@:2}"; do grep -qE -- "--$flag([^a-z_-]|$)" <<<"$help" || fail "$1 no longer lists --$flag"; done
}
shared=(help nproc-per-node threads device data batch-size epochs max-steps optimizer lr seed no-shuffle init save
  checkpoint checkpoint-every json)
lists "$mlp" "${shared[@]}" accumulate precision clip-norm shard-optimizer reproducible
lists "$embedding" "${shared[@]}" factors generate tables sparse
lists "$launcher" help nproc-per-node nnodes node-rank master-addr master-port standalone max-restarts rdzv-id \
  shutdown-timeout tag no-bind no-python

train "$mlp" "${images[@]}" --nproc_per_node 2 --threads --optimizer sgd --no-shuffle --accumulate 2 --precision bf16 \
  --clip-norm 1 --max-steps 2 --checkpoint flags --checkpoint-every 1
gives steps 2
train "$mlp" "${images[@]}" --nproc-per-node 1 --optimizer adam --precision fp16 --reproducible --max-steps 1
gives steps 1
printf '1,1,5\n1,2,3\n2,1,1\n' >ratings.csv
train "$embedding" --data ratings.csv --nproc_per_node 2 --threads --tables sharded --sparse --no-shuffle --epochs 1
gives ratings 3

# The launcher.

"$launcher" --nproc-per-node 2 --nnodes 1 --node-rank 0 --standalone --max-restarts 3 --rdzv-id pinned \
  --shutdown-timeout 5 --tag all --no-bind --no-python env >variables
for variable in RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=0 GROUP_WORLD_SIZE=1 ROLE_NAME=default \
  ROLE_RANK=1 ROLE_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 'MASTER_PORT=[0-9]+' 'OMP_NUM_THREADS=[0-9]+' \
  TORCHELASTIC_RUN_ID=pinned TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=3 TORCHELASTIC_USE_AGENT_STORE=False; do
  grep -qxE "\[rank 1\] $variable" variables || fail "rank 1 did not get $variable"
done
found=$("$launcher" --nproc_per_node 1 --nnodes 1:1 --node_rank 0 --master_addr localhost --master_port 29611 \
  --max_restarts 0 --rdzv_id pinned --shutdown_timeout 5 --tag none --no_bind --no_python printenv MASTER_ADDR MASTER_PORT)
[[ $found == $'localhost\n29611' ]] || fail "the master flags gave $found"

exits() {
  local status=0
  "$launcher" "${@:2}" >said 2>&1 || status=$?
  ((status == $1)) || fail "lockstep-run ${*:2} exited with $status, not $1: $(cat said)"
}
exits 0 --nproc-per-node cpu --tag auto --master-addr 127.0.0.1 --master-port 29611 true
exits 0 --nproc-per-node auto true
exits 2 --nproc-per-node 1 --tag sideways true
exits 7 --nproc-per-node 1 sh -c 'exit 7'
# shellcheck disable=SC2016  # for the inner shell
{
  exits 137 --nproc-per-node 1 sh -c 'kill -KILL $$'
  exits 0 --nproc-per-node 1 --max-restarts 1 sh -c '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ]'
}

# The embedding trainer's files.

train "$launcher" --nproc-per-node 2 "$embedding" "${ratings[@]}" --init "$stored/embedding.safetensors" --max-steps 0 \
  --save again.safetensors
gives world_size 2
gives valid_loss 4.650606
cmp again.safetensors "$stored/embedding.safetensors"
for way in '1 sharded' '2 sharded' '3 replicated'; do
  rm -rf state
  cp -r "$stored/embedding" state
  train "$embedding" "${ratings[@]}" --checkpoint state --nproc-per-node "${way% *}" --tables "${way#* }"
  (($(wc -l <lines) == 2)) || fail "the embedding trainer did not resume in its second epoch"
  gives steps 30
  gives valid_loss 1.208528
done

# The MLP's files.

tar -xzf "$stored/mlp.tar.gz"
train "$mlp" "${images[@]}" --nproc-per-node 1 --init mlp.safetensors --max-steps 0 --save again.safetensors
gives valid_loss 1.656772
cmp again.safetensors mlp.safetensors
for way in '--nproc-per-node=1' '--nproc-per-node=3 --shard-optimizer'; do
  rm -rf state
  cp -r mlp state
  read -ra flags <<<"$way"
  train "$mlp" "${images[@]}" --checkpoint state "${flags[@]}"
  (($(wc -l <lines) == 3)) || fail "the MLP did not resume in its second epoch"
  gives steps 12
  gives valid_loss 1.336984
done
