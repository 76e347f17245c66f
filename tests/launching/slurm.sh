#!/bin/bash
# Batch scripts under a real Slurm, whose two nodes are network namespaces.
# Usage: slurm.sh LOCKSTEP_RUN SCENARIO [TRAINER ARGUMENTS...]
# With a trainer that needs no MPI, it also checks that the two nodes save the very weights that one does.
# shellcheck disable=SC2016  # the batch scripts expand the variables
set -euo pipefail
if [[ ! $(command -v slurmd) || ! $(command -v slurmctld) || $(id -u) != 0 ]] || ! unshare -m true; then
  echo "skipped: needs Slurm, and root"
  exit 77
fi
# The nodes need names, and so an /etc/hosts of their own.
if [[ -z ${SLURM_TEST_INSIDE:-} ]]; then
  SLURM_TEST_INSIDE=1 exec unshare -m sh -c 'mount --bind "$(dirname "$0")/hosts" /etc/hosts && exec "$0" "$@"' "$0" "$@"
fi
# shellcheck source=tests/support/two_hosts.sh
source "$(dirname "$0")/../support/two_hosts.sh"
# shellcheck source=tests/launching/support.sh
source "$(dirname "$0")/support.sh"
# shellcheck source=tests/support/slurm.sh
source "$(dirname "$0")/../support/slurm.sh"
trainer=("${@:3}")
if ((${#trainer[@]})); then trainer[0]=$(realpath "$3"); fi
cd "$work"

export run scenario
configure_slurm first first,second SchedulerParameters=batch_sched_delay=0
slurmctld -D >controller.log 2>&1 &
daemons=($!)
slurmd -D >first.log 2>&1 &
daemons+=($!)
nsenter -t "$other" -n -u -m slurmd -D >second.log 2>&1 &
daemons+=($!)
trap 'kill "${daemons[@]}" "$other" && wait; rm -rf "$work"' EXIT
timeout 120 srun -N 2 true || fail "Slurm did not start"

cat >job.sh <<'END'
#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=4
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
line=(srun -K -c "$SLURM_CPUS_PER_TASK" "$run" --nnodes "$SLURM_NNODES" --nproc-per-node 2
  --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID")
"${line[@]}" "$scenario" meet >c10d.log 2>&1
srun bash -c '"$run" --nnodes 2 --nproc_per_node 2 --node_rank $SLURM_PROCID --master_addr '"$head"' "$scenario" meet' >static.log 2>&1
srun -K -n 4 --ntasks-per-node 2 -c 1 "$scenario" meet >tasks.log 2>&1
srun "$run" --nproc-per-node 2 "$scenario" meet >separate.log 2>&1
"$run" --nproc-per-node 2 "$scenario" meet >unused.log 2>&1
srun -m arbitrary -w second,first "$scenario" meet >arbitrary.log 2>&1
MASTER_ADDR=second srun -m arbitrary -w second,first "$scenario" meet >exported.log 2>&1
[ $# = 0 ] || "${line[@]}" "$@" --save across >trainer.log 2>&1
echo finished
END
sbatch -o job.log job.sh "${trainer[@]}"
patience=300
comes_to_say job finished
for log in c10d static tasks; do
  says $log "joined 0 of 4, local 0 of 2" "joined 3 of 4, local 1 of 2"
  never_says $log warning
done
says separate "warning: SLURM_STEP_NUM_NODES is 2, but this job has 2 ranks on 1 host"
says unused "warning: SLURM_JOB_NUM_NODES is 2"
says arbitrary "export MASTER_ADDR with the name of its node, second"
says exported "joined 0 of 2" "joined 1 of 2"
if ((${#trainer[@]})); then
  says trainer "4 ranks on 2 hosts"
  "${trainer[@]}" --nproc-per-node 4 --save alone >alone.log 2>&1
  cmp across alone
fi
echo passed
