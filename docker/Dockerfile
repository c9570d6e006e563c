# Both images, built from the repository's root. See docs/guides/kubernetes.md.

# Any Debian or Ubuntu whose python3 is 3.11 or 3.12. It needs no CUDA toolkit: torch's wheels
# bring the libraries, Triton brings ptxas, and the container runtime mounts the driver.
ARG BASE_IMAGE=debian:bookworm-slim
# cuda or cpu
ARG DEVICE=cuda

# hadolint ignore=DL3006
FROM ${BASE_IMAGE} AS common
ARG DEBIAN_FRONTEND=noninteractive
# The base is a choice, so its packages' versions cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/launch-server
ENV PATH=/opt/launch-server/bin:$PATH

FROM common AS cpu
# Named in full, so that a build without this wheel fails instead of taking gigabytes of CUDA.
ENV TORCH_BUILD=+cpu

FROM common AS cuda
ARG DEBIAN_FRONTEND=noninteractive
# The label of a build for another CUDA, such as +cu126. PyPI's own has none.
ARG CUDA_TORCH_BUILD=""
# Triton compiles a C extension to launch its kernels.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver at this path and leave the linker's cache alone.
ENV TORCH_BUILD=${CUDA_TORCH_BUILD} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# The CPU's kernels are compiled here, so that the CPU image needs no compiler.
FROM common AS wheel
ARG DEBIAN_FRONTEND=noninteractive
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml setup.py MANIFEST.in README.md /source/
COPY launcher /source/launcher
COPY server /source/server
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# Only this is mounted below: Docker would rerun that step for a change to any mounted file.
FROM scratch AS dependencies
# A pattern, so that the folder may be absent.
COPY requirements.txt wheel[s] /

# hadolint ignore=DL3006
FROM ${DEVICE}
ARG TORCH_VERSION=2.13.0
# Where pip also looks for torch, besides the folder wheels/.
ARG PIP_EXTRA_INDEX_URL=""
# Copied, not mounted: buildah's layer cache does not notice a change in a mount.
COPY requirements.txt /source/
# A layer of its own, so that a change to the server does not make nodes pull torch again.
# The root is read-only at run time, so bytecode that is not made here is compiled at every start.
# Unchecked hashes keep it valid in a build that rewrites timestamps.
# Three equals signs, because two would let a +cpu wheel in wheels/ into the CUDA image.
RUN --mount=type=bind,from=dependencies,target=/wheels \
    pip install --no-cache-dir --no-compile --find-links /wheels \
        --requirement /source/requirements.txt "torch===${TORCH_VERSION}${TORCH_BUILD}" \
    && if [ "${TORCH_BUILD}" != +cpu ]; then \
        python -B -c "import torch, triton; assert torch.version.cuda, 'this torch has no CUDA'"; fi \
    && python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash \
        -x /torch/testing/_internal/py312 /opt/launch-server/lib

COPY --from=wheel /wheel /source/wheel
# pip lets a failed build of the kernels pass, so the import checks that they are there.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --no-compile --no-deps /source/wheel/*.whl \
    && rm -r /source \
    && python -B -c "from server.platforms.cpu.library import load_library; assert load_library()" \
    && python -m compileall -q --invalidation-mode unchecked-hash \
        /opt/launch-server/lib/*/site-packages/launcher \
        /opt/launch-server/lib/*/site-packages/server \
    && install -d -m 1777 /models /cache
COPY configs/*.yaml /etc/launch-server/

# Nothing depends on this UID, a home or a passwd entry: any other user works too.
USER 10001:10001
ENV LAUNCH_SERVER_HOST=0.0.0.0 \
    LAUNCH_SERVER_DOWNLOAD_DIR=/models \
    LAUNCH_SERVER_CACHE_DIR=/cache \
    HF_HOME=/cache/huggingface
EXPOSE 30000
ENTRYPOINT ["launch-server"]
