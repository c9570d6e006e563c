# Builds the cuda, cpu or cpu-slim image, from the repository's root. See docs/reference/deployment.md.

# The base may be any Debian or Ubuntu whose python3 is 3.11 to 3.13. It needs no CUDA toolkit:
# torch's wheels have the libraries, Triton has ptxas, and the container runtime mounts the driver.
ARG BASE_IMAGE=debian:bookworm-slim
# cuda, cpu or cpu-slim
ARG DEVICE=cuda

# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS common
ARG DEBIAN_FRONTEND=noninteractive
# The user chooses the base image, so the versions of its packages cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/launch-server
ENV PATH=/opt/launch-server/bin:$PATH

FROM common AS cpu
# Ask for the CPU build by name, so that pip fails rather than install gigabytes of CUDA libraries.
ENV TORCH_BUILD=+cpu

# This image has no torch, which one rank on the CPU does not need.
FROM common AS cpu-slim

FROM common AS cuda
ARG DEBIAN_FRONTEND=noninteractive
# Selects a torch build for another CUDA version, such as +cu126. PyPI's build has no such suffix.
ARG CUDA_TORCH_BUILD=""
# NCCL needs libibverbs, and the provider for the network card, to use InfiniBand or RoCE.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver at this path without updating the linker's cache.
ENV TORCH_BUILD=${CUDA_TORCH_BUILD} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# The CPU's kernels are compiled here, so that the CPU images need no compiler.
FROM common AS wheel
ARG DEBIAN_FRONTEND=noninteractive
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml setup.py MANIFEST.in README.md /source/
COPY launcher /source/launcher
COPY server /source/server
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# The pip step below mounts only this stage, because Docker reruns a step if any mounted file changes.
FROM scratch AS dependencies
# `wheel[s]` is a pattern, so that the copy succeeds if there is no such folder.
COPY requirements.txt wheel[s] /

# hadolint ignore=DL3006
FROM ${DEVICE}
ARG DEVICE
ARG TORCH_VERSION=2.13.0
# pip looks for torch in this index as well as in the wheels/ folder.
ARG PIP_EXTRA_INDEX_URL=""
# Copy requirements.txt as well, because buildah's layer cache does not notice a change in a mount.
COPY requirements.txt docker/trim.sh docker/unused-files.txt /source/
# The dependencies get their own layer, so that nodes do not pull torch again for a new server.
# Compile the bytecode here: the root filesystem is read-only at run time, so every start would
# otherwise compile it again. Unchecked hashes keep it valid if the builder rewrites timestamps.
# The torch pin uses `===`, because `==` would let a +cpu wheel from wheels/ into the CUDA image.
RUN --mount=type=bind,from=dependencies,target=/wheels \
    if [ "${DEVICE}" = cpu-slim ]; then sed -i '/^# torch/,$d' /source/requirements.txt; \
    else echo "torch===${TORCH_VERSION}${TORCH_BUILD}" >>/source/requirements.txt; fi \
    && pip install --no-cache-dir --no-compile --find-links /wheels \
        --requirement /source/requirements.txt \
    && if [ "${DEVICE}" = cuda ]; then sh /source/trim.sh; fi \
    && python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash \
        -x /torch/testing/_internal/py312 /opt/launch-server/lib

COPY --from=wheel /wheel /source/wheel
# pip succeeds even if the C kernels failed to build, so check that they load.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --no-compile --no-deps /source/wheel/*.whl \
    && rm -r /source \
    && python -B -c "from server.platforms.cpu.library import load_library; assert load_library()" \
    && python -m compileall -q --invalidation-mode unchecked-hash \
        /opt/launch-server/lib/*/site-packages/launcher \
        /opt/launch-server/lib/*/site-packages/server \
    && install -d -m 1777 /models /cache
COPY configs/*.yaml /etc/launch-server/

# Compile the presets' kernels into the cache that every rank reads after its own. Each folder in
# docker/shapes has a preset's name and its model's sizes, so the build needs no hub and no GPU.
ARG CUDA_ARCHS="80 86 89 90"
COPY docker/shapes /shapes
# hadolint ignore=SC2086
RUN if [ "${DEVICE}" = cuda ]; then for shape in /shapes/*; do \
        launch-server --config "/etc/launch-server/${shape##*/}.yaml" --model-path "${shape}" \
            --load-format dummy --warm-cache --cuda-arch ${CUDA_ARCHS} \
            --cache-dir /opt/launch-server/share/launch-server || exit; \
    done; fi \
    && rm -r /shapes

# Any other user works too: the server needs no particular UID, home folder or passwd entry.
USER 10001:10001
ENV LAUNCH_SERVER_HOST=0.0.0.0 \
    LAUNCH_SERVER_DOWNLOAD_DIR=/models \
    LAUNCH_SERVER_CACHE_DIR=/cache \
    HF_HOME=/cache/huggingface
EXPOSE 30000
ENTRYPOINT ["launch-server"]
