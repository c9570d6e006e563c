#!/bin/sh
# Shrinks the packages of the CUDA image. The Dockerfile runs this in the layer that installs them,
# because a later layer would only hide the files.
set -eu
patterns=$(grep -v '^#' "$(dirname "$0")/unused-files.txt")
cd "$(python -c "import sysconfig; print(sysconfig.get_path('platlib'))")"
# shellcheck disable=SC2086 # the shell must expand the patterns
rm -rf $patterns

# NVIDIA's libraries are left as NVIDIA ships them.
apt-get update
apt-get install -y --no-install-recommends --mark-auto binutils
strip triton/_C/libtriton.so torch/lib/libtorch_cpu.so torch/lib/libtorch_cuda.so \
    torch/lib/libtorch_python.so
apt-get autoremove -y --purge -o APT::AutoRemove::SuggestsImportant=false
apt-get clean
rm -rf /var/lib/apt/lists/*

# The import fails if a library that torch links to is gone.
python -B -c "import torch, triton; assert torch.version.cuda, 'this torch has no CUDA'"
