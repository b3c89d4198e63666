#!/usr/bin/env bash
# The images of k8s/Dockerfile, built by buildah on a Debian base that is made here. Needs root.
#   images.sh install                builds those that this checkout's content has not had yet
#   images.sh env                    prints their names and where they are kept, for `eval`
#   images.sh build TARGET OPTION... builds a variant, with more options for `buildah build`
#   images.sh run IMAGE COMMAND...   runs a command as the image's user, without a network
RIG=images
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$(realpath "$0")")/lib.sh"

cd "$(dirname "$SELF")/../.."
export CONTAINERS_STORAGE_CONF=$TOOLS/storage.conf
BASE=localhost/weightline-base:bookworm SERVICES=localhost/weightline-services:1
TORCH=$(sed -n 's/^torch==//p' constraints.txt)
FILES=$TOOLS/files LAYOUT=$TOOLS/oci LISTS=$TOOLS/lists-$TORCH

# An image is named after all that goes into it, so a name never stands for older source.
content_hash() {
  { sed -n 's/^!//p' .dockerignore; echo .dockerignore k8s/Dockerfile; } |
    xargs -I{} sh -c 'find {} -name __pycache__ -prune -o -type f -print0' |
    LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c-16
}
TAG=$(content_hash)
WORKER=localhost/weightline-worker:$TAG ORCHESTRATOR=localhost/weightline-orchestrator:$TAG

# What this machine's pip and apt are set to, as the Dockerfile takes it.
write_settings() {
  local torch=torch==$TORCH+cpu
  mkdir -p "$FILES/wheels"
  compgen -G "$FILES/wheels/${torch/==/-}-*" >/dev/null ||
    python3 -m pip download --quiet --no-deps --dest "$FILES/wheels" "$torch" ||
    die "pip finds no $torch; set PIP_FIND_LINKS to a folder or page that has it"
  cp "${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" "$FILES/ca.crt"
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    'Origin: Debian' 'Identifier: Packages' | sort -u >"$FILES/sources.list"
  { apt-config dump Acquire; echo 'Dir::Etc::SourceList "/run/files/sources.list";'; } >"$FILES/apt.conf"
  local index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null || true)}
  (umask 077 && cat >"$TOOLS/settings") <<EOF
APT_CONFIG=/run/files/apt.conf
PIP_CERT=/run/files/ca.crt SSL_CERT_FILE=/run/files/ca.crt PIP_FIND_LINKS=/run/files/wheels
${index:+PIP_INDEX_URL=${index@Q} UV_DEFAULT_INDEX=${index@Q}}
UV_NO_CACHE=0 UV_CACHE_DIR=/run/uv UV_LINK_MODE=copy
EOF
}

prepare() {
  mkdir -p "$TOOLS"
  exec 9>"$TOOLS/lock"
  flock 9
  apt_install buildah runc mmdebstrap skopeo
  compgen -G '/var/lib/apt/lists/*_Packages*' >/dev/null || apt-get update -qq
  printf '[storage]\ndriver = "overlay"\ngraphroot = "%s"\nrunroot = "%s"\n' \
    "$TOOLS/storage" "$TOOLS/run" >"$CONTAINERS_STORAGE_CONF"
  write_settings
  has $BASE || logged make_base
}

has() { buildah inspect --type image "$1" &>/dev/null; }

logged() {
  local status
  set +e
  (set -e; "$@") &>"$TOOLS/build.log"
  status=$?
  set -e
  ((status == 0)) || { tail -40 "$TOOLS/build.log" >&2; die "'$*' failed"; }
}

make_base() {
  local container
  container=$(buildah from scratch)
  # shellcheck disable=SC2016
  mmdebstrap --variant=apt --aptopt="$FILES/apt.conf" --dpkgopt=force-unsafe-io \
    --setup-hook='sed -i /^Dir::/d "$1/etc/apt/apt.conf.d/99mmdebstrap"' \
    --customize-hook='cd "$1/etc" && rm hostname resolv.conf apt/apt.conf.d/99mmdebstrap apt/sources.list' \
    bookworm "$(buildah mount "$container")" - <"$FILES/sources.list"
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$container"
  buildah commit --rm "$container" $BASE
}

# The machine's uv cache is lent, so that nothing is downloaded twice.
build() {
  local cache=${UV_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uv}
  mkdir -p "$cache"
  buildah build --layers --pull-never --network host --volume "$cache:/run/uv" \
    --secret "id=settings,src=$TOOLS/settings" --build-context "files=$FILES" "$@"
}

# Later builds start from the first one's libraries, and the step for extras brings those up to
# date. So a new dependency costs a small layer, and not the minutes that all of them take.
keep_lists() {
  mkdir -p "$LISTS/opt/weightline"
  cp constraints.txt pyproject.toml "$LISTS/opt/weightline"
  env -C "$LISTS/opt/weightline" sh "$PWD/k8s/install.sh" lists
}

build_target() {
  [[ ! -d $LISTS ]] || set -- "$@" --build-context "lists=$LISTS"
  build --file k8s/Dockerfile --build-arg WORKER_BASE=$BASE --build-arg ORCHESTRATOR_BASE=$BASE \
    --target "$@" .
}

# Stands in for PostgreSQL's and MinIO's own images.
build_services() {
  build --tag $SERVICES --build-context "s3=$RIGS_DIR/tools/s3/bin" --file - k8s <<EOF
FROM $BASE
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
  --mount=type=bind,target=/run/k8s mkdir /etc/postgresql-common \
  && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
  && sh /run/k8s/install.sh apt postgresql-15
COPY --from=s3 minio /usr/local/bin/
ENV PATH=/usr/lib/postgresql/15/bin:\$PATH
EOF
}

exported() { grep -qsF "\"$1\"" "$LAYOUT/index.json"; }
export_image() {
  skopeo copy --quiet --dest-oci-accept-uncompressed-layers "containers-storage:$1" "oci:$LAYOUT:$1"
}

install() {
  exported "$WORKER" && exported "$ORCHESTRATOR" && exported $SERVICES && return
  prepare
  has "$WORKER" || logged build_target worker --tag "$WORKER"
  has "$ORCHESTRATOR" || logged build_target orchestrator --tag "$ORCHESTRATOR"
  has $SERVICES || { tests/rigs/s3.sh install; logged build_services; }
  [[ $(content_hash) == "$TAG" ]] || {
    buildah rmi "$WORKER" "$ORCHESTRATOR" >/dev/null
    die "the checkout changed during the build"
  }
  [[ -d $LISTS ]] || keep_lists
  for image in "$WORKER" "$ORCHESTRATOR" $SERVICES; do export_image "$image"; done
}

run() {
  CONTAINER=$(buildah from --pull-never "$1")
  trap 'buildah rm "$CONTAINER" >/dev/null' EXIT
  buildah run --network none "$CONTAINER" -- "${@:2}"
}

case ${1:-} in
  install) install ;;
  build) prepare && build_target "${@:2}" ;;
  run) run "${@:2}" ;;
  env) printf 'export %s=%q\n' RIG_WORKER_IMAGE "$WORKER" RIG_ORCHESTRATOR_IMAGE "$ORCHESTRATOR" \
    RIG_SERVICES_IMAGE $SERVICES RIG_IMAGE_LAYOUT "$LAYOUT" \
    CONTAINERS_STORAGE_CONF "$CONTAINERS_STORAGE_CONF" ;;
  *) usage ;;
esac
