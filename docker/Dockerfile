# docker build -f docker/Dockerfile --target cpu -t rlsys:cpu .      (or cuda)
# Both have one Python and one Ray, which nodes of a cluster must agree on.
FROM python:3.11.14-slim-bookworm AS base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# KubeRay's probes use wget, and the cluster launcher uses ssh and rsync.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 rlsys && install -d -o rlsys /shared
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 PIP_NO_CACHE_DIR=1
WORKDIR /opt/rlsys
COPY pyproject.toml constraints.txt README.md ./
COPY rlsys rlsys

FROM base AS cpu
# Where pip's default build of torch is for CUDA, an index of CPU builds saves gigabytes.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --constraint constraints.txt '.[lora,world]'
USER 1000
WORKDIR /home/rlsys

FROM base AS cuda
# Triton compiles its launchers. The wheels bring CUDA, and the host its driver.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# vLLM decides the version of torch, and of much else.
RUN grep -E '^(ray|deepspeed|transformers|peft)==' constraints.txt > pins.txt \
    && pip install --constraint pins.txt '.[lora,world,vllm]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/rlsys
