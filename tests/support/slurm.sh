# shellcheck shell=bash disable=SC2154  # the script that sources this has made `$work`

# configure_slurm CONTROLLER NODES [SETTING...]: a cluster that keeps all its files in $work. NODES has commas between names.
configure_slurm() {
  export SLURM_CONF=$work/slurm.conf
  cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$1
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation=$work
SlurmdSpoolDir=$work/%n
SlurmctldPidFile=$work/controller.pid
SlurmdPidFile=$work/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
$(printf '%s\n' "${@:3}")
NodeName=$2 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
END
  local node
  for node in ${2//,/ }; do mkdir "$work/$node"; done
}
