#!/bin/sh
# Open MPI's launcher for the tests, on this host alone. Each run has a session folder of its own, which mpirun makes
# and removes: runs that share one can fail to start while another makes or removes it.
exec mpirun.openmpi --oversubscribe --bind-to none --mca btl self,vader \
  --mca orte_top_session_dir "${TMPDIR:-/tmp}/lockstep-mpirun.$$" "$@"
