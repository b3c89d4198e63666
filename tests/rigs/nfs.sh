#!/usr/bin/env bash
# Linux's own NFS server and client, in a User-mode Linux that has no network device.
#   nfs.sh install
#   nfs.sh run COMMAND...   runs it there. /mnt/a and /mnt/b mount one export
RIG=nfs
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$(realpath "$0")")/lib.sh"

export LD_LIBRARY_PATH=$TOOLS/usr/lib/x86_64-linux-gnu

# The packages are only unpacked: installed, they would start servers on this machine.
install() {
  apt_install iproute2 libtirpc3 libkmod2
  [[ -e $TOOLS/.installed ]] && return
  mkdir -p "$TOOLS"
  cd "$TOOLS"
  local packages=(user-mode-linux nfs-kernel-server nfs-common libnfsidmap1 libevent-core-2.1-7
    libwrap0 libvdeplug2 kmod)
  apt-get download -qq "${packages[@]}" || { apt-get update -qq && apt-get download -qq "${packages[@]}"; }
  for file in *.deb; do dpkg -x "$file" . && rm "$file"; done
  ln -sf ../bin/kmod sbin/insmod
  touch .installed
}

# In the guest, which sees this machine's files read-only.
boot() {
  local kernel module file folder
  mount -t proc proc /proc
  for folder in /mnt /run /var/lib; do mount -t tmpfs tmpfs $folder; done
  mkdir -p /mnt/{a,b,export} /var/lib/nfs/v4recovery
  touch /var/lib/nfs/etab
  mount -t tmpfs tmpfs /mnt/export
  ip link set lo up
  kernel=$(echo "$TOOLS"/usr/lib/uml/modules/*)
  for module in nfsd nfsv4; do
    for file in $(grep "/$module.ko:" "$kernel/modules.dep" | tr -d : | tr ' ' '\n' | tac); do
      insmod "$kernel/$file" 2>/dev/null || true # The two share some.
    done
  done
  mount -t nfsd nfsd /proc/fs/nfsd
  exportfs -i -o rw,fsid=0,no_root_squash,insecure,no_subtree_check 127.0.0.1:/mnt/export
  rpc.mountd -N 2 -N 3
  rpc.nfsd -N 3 -G 10 -L 10 2
  echo Y >/proc/fs/nfsd/v4_end_grace || true
  for folder in a b; do mount.nfs 127.0.0.1:/ /mnt/$folder -n -o vers=4.2,nosharecache; done
}

run() {
  mkdir -p "$STATE"
  cat >"$STATE/init" <<INIT
#!/bin/bash
export PATH=$(printf %q "$TOOLS/sbin:$TOOLS/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin") TMPDIR=/run
export LD_LIBRARY_PATH=$(printf %q "$LD_LIBRARY_PATH") WEIGHTLINE_RIGS_DIR=$(printf %q "$RIGS_DIR")
$(printf %q "$SELF") boot && $(printf '%q ' "$@")
echo "exit code \$?"
echo o >/proc/sysrq-trigger
sleep 10
INIT
  chmod +x "$STATE/init"
  # It ends its whole process group with itself.
  TMPDIR=/dev/shm setsid -w timeout -k 3 300 "$TOOLS/usr/bin/linux.uml" mem=400M ro quiet \
    root=/dev/root rootfstype=hostfs rootflags=/ init="$STATE/init" uml_dir="$STATE" \
    con=null con0=null,fd:1 </dev/null 2>&1 | tee "$STATE/guest.log" || true
  grep -q '^exit code 0' "$STATE/guest.log"
}

case ${1:-} in
  install | boot) "$1" ;;
  run) run "${@:2}" ;;
  *) usage ;;
esac
