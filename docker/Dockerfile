# docker build -f docker/Dockerfile --target cpu -t rlsys:cpu .      (or cuda; or efa, which is cuda for AWS's network)
# All have one Python, one Ray and one torch, which nodes of a cluster must agree on.
FROM python:3.11.14-slim-bookworm AS base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# KubeRay's probes use wget, and the cluster launcher uses ssh and rsync. Kernels are compiled at run time.
# Docker would make ~/.ray as root, to mount the token in it.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 rlsys && install -d -o rlsys /shared /home/rlsys/.ray
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 PIP_NO_CACHE_DIR=1
WORKDIR /opt/rlsys
COPY --chmod=755 docker/rlsys-job.sh /usr/local/bin/rlsys-job
COPY pyproject.toml constraints.txt README.md ./
COPY rlsys rlsys

FROM base AS cpu
# Where pip's default build of torch is for CUDA, an index of CPU builds saves gigabytes.
ARG PIP_EXTRA_INDEX_URL
# On the cluster launcher's head, the autoscaler starts machines with boto3.
RUN pip install --constraint constraints.txt '.[agent,hub,lora,math,mcp,mlflow,s3,tensorboard,wandb,world]' 'boto3>=1.35,<2'
# The cluster launcher mounts the token in the image's HOME, or else in /root. It is set after the steps that root
# runs, so that they leave no files there: compilers keep their caches in it.
ENV HOME=/home/rlsys
USER 1000
WORKDIR /home/rlsys

FROM base AS cuda
# The wheels bring CUDA, and the host its driver. NCCL takes TCP in place of InfiniBand or RoCE without the verbs
# libraries.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
# vLLM decides the version of much else. With this torch, pip takes the vLLM that the tests use.
RUN grep -E '^(ray|torch|deepspeed|transformers|peft|math-verify)==' constraints.txt > pins.txt \
    && pip install --constraint pins.txt '.[agent,hub,lora,math,mcp,mlflow,s3,tensorboard,vllm,wandb,world]'
# NVIDIA's container runtime mounts the driver only for an image that asks. GKE mounts it in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV HOME=/home/rlsys
USER 1000
WORKDIR /home/rlsys

FROM cuda AS efa
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
USER 0
WORKDIR /tmp/efa
ARG EFA_VERSION=1.49.0
# libfabric and NCCL's plugin for it. The kernel module and the device are the host's.
RUN export HOME=/root \
    && wget -qO- "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" | tar -xz --strip-components=1 \
    && apt-get update && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
    && ls /opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so \
    && rm -rf /tmp/efa/* /var/lib/apt/lists/*
ENV NCCL_NET_PLUGIN=ofi LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:$LD_LIBRARY_PATH
USER 1000
WORKDIR /home/rlsys
