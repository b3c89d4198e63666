# shellcheck shell=bash
# Shared by the rigs. Set RIG to the rig's name, then source this file.
set -euo pipefail

RIGS_DIR=$(realpath -m "${WEIGHTLINE_RIGS_DIR:-${TMPDIR:-/tmp}/weightline-rigs}")
export WEIGHTLINE_RIGS_DIR=$RIGS_DIR
SELF=$(realpath "$0")
TOOLS=$RIGS_DIR/tools/$RIG # kept by `down`
STATE=${WEIGHTLINE_RIG_STATE:-$RIGS_DIR}/$RIG # emptied by the next `up`

die() { echo "$RIG: $*" >&2; exit 1; }

apt_install() {
  [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]] && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "$@" >/dev/null
}

conda_install() {
  [[ $(cat "$TOOLS/.installed" 2>/dev/null) == "$*" ]] && return
  rm -rf "$TOOLS"
  micromamba create -qy -p "$TOOLS" -c conda-forge "$@" >&2
  echo "$*" >"$TOOLS/.installed"
}

# wait_for SECONDS COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "gave up waiting for '$*'; see $STATE/*.log"
    sleep 0.2
  done
}

listening() { [[ -n $(ss -Hltn "sport = :$1") ]]; }
need_port() { ! listening "$1" || die "port $1 is taken"; }

# A pid file also holds the process's start time, so a reused pid is never signalled.
started_at() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }
pid_of() { cut -d' ' -f1 "$STATE/$1.pid"; }
running() {
  local pid since
  [[ -f $STATE/$1.pid ]] && read -r pid since <"$STATE/$1.pid" &&
    [[ -n $since && $(started_at "$pid") == "$since" ]]
}
gone() { ! pgrep --pgroup "$1" --runstates D,R,S,T; }

# start NAME COMMAND...: runs it in $STATE, in a process group of its own.
# Without --default-signal, a background command and all its children would ignore SIGINT.
start() {
  local name=$1
  shift
  setsid env --default-signal -C "$STATE" "$@" </dev/null >>"$STATE/$name.log" 2>&1 &
  echo "$! $(started_at $!)" >"$STATE/$name.pid"
  disown
}

stop_all() {
  local file name
  for file in "$STATE"/*.pid; do
    name=$(basename "$file" .pid)
    if running "$name"; then
      kill -KILL -- "-$(pid_of "$name")" || true
      wait_for 30 gone "$(pid_of "$name")"
    fi
    rm -f "$file"
  done
}

# Begins an `up`: clears what an earlier one left, and undoes this one if it fails.
begin() {
  down
  rm -rf "$STATE"
  mkdir -p "$STATE"
  trap '[[ -e $STATE/ready ]] || down' EXIT
}
is_up() { [[ -e $STATE/ready ]] && running "$1"; }

# The sandbox runs this script's `boot` as process 1 of new namespaces. Its network has no
# link to the host's, and its processes and mounts end when it does.
LAUNCHER=() # a command to start it through
start_sandbox() {
  start sandbox "${LAUNCHER[@]}" unshare --net --mount --uts --ipc --pid --cgroup --mount-proc \
    --kill-child "$SELF" boot
  wait_for 20 test -e "$STATE/booted"
}
sandbox_pid() { pgrep -P "$(pid_of sandbox)"; }
inside() {
  running sandbox || die "not up"
  nsenter --target "$(sandbox_pid)" --net --mount --uts --ipc --pid --wdns="$PWD" "$@"
}

# Makes a cgroup below the caller's own in each hierarchy, so the caller's limits hold inside.
make_cgroups() {
  local name path dir
  while IFS=: read -r _ name path; do
    [[ -n $name ]] || continue
    dir=/sys/fs/cgroup/${name#name=}$path/weightline-$$
    echo "$dir" >>cgroups
    mkdir "$dir"
    if [[ $name == cpuset ]]; then cp "$dir"/../cpuset.{cpus,mems} "$dir"; fi
  done </proc/self/cgroup
  # shellcheck disable=SC2016
  LAUNCHER=(sh -ec 'while read -r dir; do echo $$ >"$dir/cgroup.procs"; done <cgroups; exec "$@"' sh)
}

# mount_cgroups: for `boot`. Only the sandbox's own are then in sight.
mount_cgroups() {
  local name
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ name _; do
    [[ -z $name ]] || mount --mkdir -t cgroup -o "$name" cgroup "/sys/fs/cgroup/${name#name=}"
  done </proc/self/cgroup
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete; }
remove_cgroups() {
  local dir
  [[ -f $STATE/cgroups ]] || return 0
  while read -r dir; do wait_for 30 remove_cgroup "$dir"; done <"$STATE/cgroups"
  rm "$STATE/cgroups"
}

# daemon NAME COMMAND...: for `boot`.
daemon() { env --default-signal "${@:2}" >>"$STATE/$1.log" 2>&1 & }

# publish PORT: the sandbox's port, on the host's loopback.
publish() {
  need_port "$1"
  start "publish-$1-in" nsenter --target "$(sandbox_pid)" --net \
    socat "UNIX-LISTEN:$1.sock,fork,backlog=128" "TCP:127.0.0.1:$1,nodelay"
  start "publish-$1" socat "TCP-LISTEN:$1,bind=127.0.0.1,fork,reuseaddr,nodelay,backlog=128" \
    "UNIX-CONNECT:$1.sock"
  wait_for 10 test -S "$STATE/$1.sock"
  wait_for 10 listening "$1"
}

# share PORT: the host's loopback port, on every address of the sandbox.
share() {
  running sandbox || die "not up"
  running "share-$1" && return
  start "share-$1" socat "UNIX-LISTEN:$1.sock,fork,backlog=128" "TCP:127.0.0.1:$1,nodelay"
  start "share-$1-in" nsenter --target "$(sandbox_pid)" --net \
    socat "TCP-LISTEN:$1,fork,reuseaddr,nodelay,backlog=128" "UNIX-CONNECT:$1.sock"
  wait_for 10 test -S "$STATE/$1.sock"
  wait_for 10 inside sh -c "ss -Hltn 'sport = :$1' | grep -q ."
}

usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$SELF" | grep -v '^shellcheck' >&2; exit 2; }
