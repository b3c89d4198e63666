#!/bin/sh
# The steps of k8s/Dockerfile, whose build arguments arrive as variables.
#   install.sh apt PACKAGE... | lists | torch | libraries | setup | extras | nvcc | weightline
set -euf
step=$1
shift

export DEBIAN_FRONTEND=noninteractive PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 VIRTUAL_ENV=/opt/venv
if [ -f /run/secrets/settings ]; then
  set -a
  # shellcheck source=/dev/null
  . /run/secrets/settings
  set +a
fi
bin=$VIRTUAL_ENV/bin

# The pods' user can't write bytecode, and without it every start is slow.
uv_install() { "$bin/uv" pip install --compile-bytecode --constraint constraints.txt "$@"; }

case $step in
  apt)
    apt-get update
    apt-get install --yes --no-install-recommends "$@"
    apt-get clean
    find /var/lib/apt/lists -mindepth 1 -delete
    ;;
  lists)
    grep '^torch==' constraints.txt >torch.txt
    python3 -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
      <pyproject.toml >libraries.txt
    ;;
  torch)
    python3 -m venv "$VIRTUAL_ENV"
    "$bin/pip" install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --requirement torch.txt
    "$bin/pip" install uv
    ;;
  libraries)
    uv_install --requirement libraries.txt
    ;;
  setup)
    sh -ec "$SETUP"
    ;;
  extras)
    # shellcheck disable=SC2086
    uv_install --requirement pyproject.toml ${EXTRAS:+--extra "$EXTRAS"} $PIP_PACKAGES
    ;;
  nvcc)
    cuda=$("$bin/python" -c 'import torch; print(torch.version.cuda or "")')
    if [ -n "$cuda" ] && ! nvcc --version | grep "release $cuda,"; then
      echo "install.sh: torch is built for CUDA $cuda, so WORKER_BASE needs nvcc $cuda" >&2
      exit 1
    fi
    ;;
  weightline)
    uv_install --no-deps .
    "$bin/weightline" --help >/dev/null
    install -d -o 65534 -g 65534 /home/weightline
    ;;
  *)
    echo "install.sh: there is no step $step" >&2
    exit 2
    ;;
esac
