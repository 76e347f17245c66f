# shellcheck shell=bash
# Source it first: it runs the script again as host 192.0.2.1, joined by the link `wire` to host 192.0.2.2. Both are
# network namespaces, and nothing outside them is touched. It gives `$work`, `on_other`, `add_host` and `mpirun_across`.

if [ -z "${TWO_HOSTS_INSIDE:-}" ]; then
  for flags in -num -rnum; do
    if unshare "$flags" ip link add name one type veth peer name two 2>/dev/null; then
      TWO_HOSTS_INSIDE=1 exec unshare "$flags" "$0" "$@"
    fi
  done
  echo "skipped: needs iproute2, and the privilege to make network namespaces"
  exit 77
fi

work=$(mktemp -d)
host_processes=()
trap 'kill "${host_processes[@]}"; rm -rf "$work"' EXIT

# on_host PROCESS COMMAND...: in the namespaces that this process holds.
on_host() { nsenter -t "$1" -n -u -m --wd="$PWD" "${@:2}"; }

# UCX looks for devices in /sys, which shows those of the namespace that mounted it.
set_up() {
  echo "hostname $1 && ip link set lo up && ip addr add $2/24 dev wire && ip link set wire up || exit"
  echo "mount -t sysfs sysfs '$work' || exit 0"
  echo "for part in class/net devices/virtual/net; do mount --bind '$work'/\$part /sys/\$part; done; umount '$work'"
}

# add_host NAME ADDRESS LINK: its `wire` ends here as LINK. Its process is the last of `host_processes`.
add_host() {
  unshare -num sleep 3600 &
  host_processes+=($!)
  while [ "$(cat "/proc/$!/comm")" != sleep ]; do sleep 0.01; done
  ip link add "$3" type veth peer name wire netns $!
  on_host $! sh -c "$(set_up "$1" "$2")"
}

add_host second 192.0.2.2 wire
other=${host_processes[0]}
on_other() { on_host "$other" "$@"; }
sh -c "$(set_up first 192.0.2.1)"

# await_link NAME: the kernel takes up to a second to call a link running, and UCX passes over one that is not.
await_link() { until ip link show "$1" | grep -q 'state UP'; do sleep 0.02; done; }
await_link wire

# Stands in for ssh: mpirun gives it a host, then a command.
printf '#!/bin/sh\nshift\nexec nsenter -t %s -n -u -m sh -c "$*"\n' "$other" >"$work/enter"
chmod +x "$work/enter"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
mpirun_across() {
  timeout -k 5 120 mpirun.openmpi --mca plm_rsh_agent "$work/enter" --mca btl self,vader,tcp --mca mpi_yield_when_idle 1 \
    --mca rtc ^hwloc --bind-to none "$@"
}
