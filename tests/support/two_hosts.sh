# shellcheck shell=bash
# Source it first: it runs the script again as host 192.0.2.1, joined by the link `wire` to host 192.0.2.2. Both are
# network namespaces, and nothing outside them is touched. It gives `$work`, `on_other` and `mpirun_across`.

if [ -z "${TWO_HOSTS_INSIDE:-}" ]; then
  for flags in -nu -rnu; do
    if unshare "$flags" ip link add name one type veth peer name two 2>/dev/null; then
      TWO_HOSTS_INSIDE=1 exec unshare "$flags" "$0" "$@"
    fi
  done
  echo "skipped: needs iproute2, and the privilege to make network namespaces"
  exit 77
fi

work=$(mktemp -d)
unshare -nu sleep 3600 &
other=$!
trap 'kill "$other"; rm -rf "$work"' EXIT
while [ "$(readlink "/proc/$other/ns/net")" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done

on_other() { nsenter -t "$other" -n -u "$@"; }
ip link add wire type veth peer name wire netns "$other"
hostname first
on_other hostname second
set_up() { echo "ip link set lo up && ip addr add $1/24 dev wire && ip link set wire up"; }
sh -c "$(set_up 192.0.2.1)"
on_other sh -c "$(set_up 192.0.2.2)"

# Stands in for ssh: mpirun gives it a host, then a command.
printf '#!/bin/sh\nshift\nexec nsenter -t %s -n -u sh -c "$*"\n' "$other" >"$work/enter"
chmod +x "$work/enter"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
mpirun_across() {
  timeout -k 5 120 mpirun.openmpi --mca plm_rsh_agent "$work/enter" --mca btl self,vader,tcp --mca mpi_yield_when_idle 1 \
    --mca rtc ^hwloc --bind-to none "$@"
}
