# Build both from the top of the checkout, at the same commit:
#   docker build --file k8s/Dockerfile --target worker --tag REGISTRY/weightline-worker:TAG .
#   docker build --file k8s/Dockerfile --target orchestrator --tag REGISTRY/weightline-orchestrator:TAG .
# docs/reference/clusters.md has the build arguments, the secret `settings` and the context `files`.
# Podman and buildah work too. An edit of the source rebuilds only the last layers.

# DeepSpeed compiles its ops on first use. That takes nvcc of torch's CUDA version, which only
# the devel image has, a C++ compiler and Python's headers.
ARG WORKER_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG ORCHESTRATOR_BASE=debian:bookworm-slim

# Stands for `--build-context files=FOLDER`, if that is not given.
FROM scratch AS files
COPY LICENSE /

# The large layers depend on these lists alone, so other edits of the two files keep them.
FROM $ORCHESTRATOR_BASE AS lists
WORKDIR /opt/weightline
COPY k8s/install.sh ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh apt ca-certificates python3-venv
COPY constraints.txt pyproject.toml ./
RUN sh install.sh lists

# Dagster's webserver, daemon, code location and run pods, and MLflow. None of them uses a GPU.
FROM $ORCHESTRATOR_BASE AS orchestrator
WORKDIR /opt/weightline
COPY k8s/install.sh ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh apt ca-certificates python3-venv
ARG TORCH_INDEX=
COPY --from=lists /opt/weightline/torch.txt ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh torch
COPY --from=lists /opt/weightline/libraries.txt /opt/weightline/constraints.txt ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh libraries

ARG EXTRAS=boto3,e2b,gcs,harness,math,postgres,tensorboard,wandb
ARG PIP_PACKAGES=
COPY constraints.txt pyproject.toml ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh extras
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
COPY . .
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh weightline
USER 65534:65534
ENV HOME=/home/weightline
WORKDIR /home/weightline

# It begins as the orchestrator does, so on one base the two share their large layers.
FROM $WORKER_BASE AS worker
WORKDIR /opt/weightline
COPY k8s/install.sh ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh apt ca-certificates python3-venv
ARG TORCH_INDEX=
COPY --from=lists /opt/weightline/torch.txt ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh torch
COPY --from=lists /opt/weightline/libraries.txt /opt/weightline/constraints.txt ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh libraries

ARG APT_PACKAGES=
ARG SETUP=
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh apt g++ ibverbs-providers libaio-dev python3-dev $APT_PACKAGES \
    && sh install.sh setup
ARG EXTRAS=gcs,math
ARG PIP_PACKAGES=
COPY constraints.txt pyproject.toml ./
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh extras && sh install.sh nvcc
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
COPY . .
RUN --mount=type=secret,id=settings --mount=type=bind,from=files,target=/run/files \
    sh install.sh weightline
USER 65534:65534
ENV HOME=/home/weightline
WORKDIR /home/weightline
