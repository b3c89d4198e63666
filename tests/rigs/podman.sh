#!/usr/bin/env bash
# Podman's service for Docker's API, with the images of images.sh. Needs root and cgroup v1.
#   podman.sh install | up | down
#   podman.sh env   puts Docker's client and Compose on PATH, and points them at it, for `eval`
RIG=podman
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$(realpath "$0")")/lib.sh"

BESIDE=$(dirname "$SELF")
export DOCKER_HOST=unix://$STATE/podman.sock DOCKER_CONFIG=$STATE/docker

install() {
  apt_install podman runc catatonit netavark aardvark-dns iptables iproute2 procps
  conda_install docker-cli=29.5.2
  "$BESIDE/compose.sh" install
  "$BESIDE/images.sh" install
}

write_config() {
  mkdir -p docker/cli-plugins networks
  ln -s "$("$BESIDE/compose.sh" path)" docker/cli-plugins/docker-compose
  cat >storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$STATE/storage"
runroot = "/run/storage"
options = {additionalimagestores = ["$RIGS_DIR/tools/images/storage"]}
END
  cat >containers.conf <<END
[containers]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
network_config_dir = "$STATE/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "runc"
END
  echo 'unqualified-search-registries = []' >registries.conf
}

boot() {
  ip link set lo up
  # Keep podman's fixed paths off the host.
  for name in /run /var/lib; do mount -t tmpfs tmpfs $name; done
  mount_cgroups
  touch booted
  export CONTAINERS_CONF=$STATE/containers.conf CONTAINERS_STORAGE_CONF=$STATE/storage.conf \
    CONTAINERS_REGISTRIES_CONF=$STATE/registries.conf PATH=/usr/sbin:/usr/bin
  daemon podman podman system service --time 0 "$DOCKER_HOST"
  wait
}

up() {
  is_up sandbox && return
  install
  begin
  cd "$STATE"
  write_config
  make_cgroups
  start_sandbox
  wait_for 60 "$TOOLS/bin/docker" version
  touch ready
}

down() { stop_all; remove_cgroups; rm -f "$STATE/ready"; }

case ${1:-} in
  install | up | down) "$1" ;;
  boot) (($$ == 1)) || usage; boot ;;
  env) printf 'export %s=%q\n' PATH "$TOOLS/bin:$PATH" DOCKER_HOST "$DOCKER_HOST" \
    DOCKER_CONFIG "$DOCKER_CONFIG" && "$BESIDE/images.sh" env ;;
  *) usage ;;
esac
