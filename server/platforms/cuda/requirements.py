"""Checks that the machine can run the CUDA platform. Each error says how to fix the problem."""

from importlib.util import find_spec

import torch

from server.errors import LaunchError
from server.platforms.device import DeviceOptions

_TRITON_CAPABILITY = (8, 0)  # before Ampere, attention's tiles do not fit the shared memory
_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def check_gpus(options: DeviceOptions, device: torch.device) -> None:
    """Check the GPUs, and create the CUDA context so that its time counts in this phase."""
    needed, found = options.base_gpu_id + options.local_size, torch.cuda.device_count()
    if found < needed:
        wanted = "CUDA needs a GPU"
        if needed > 1:
            wanted = f"--base-gpu-id and --tp-size call for {needed} GPUs"
        raise LaunchError(
            f"{wanted}, and torch {torch.__version__} sees {found}. "
            "Check the driver and CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    try:
        torch.cuda.set_device(device)
        torch.cuda.mem_get_info(device)
    except RuntimeError as error:  # counting GPUs works with any driver, but a context does not
        raise _cannot_start(error) from error

    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    gpu = "The GPU, {}, has compute capability {}.{}".format(name, *capability)
    targets = torch.cuda.get_arch_list()
    built_for = [divmod(int(target.split("_")[1].rstrip("af")), 10) for target in targets]
    if capability < min(built_for, default=capability):
        raise LaunchError(
            f"{gpu}, which is older than torch {torch.__version__} was built for. "
            "Use a newer GPU, a build of torch for this one, or --device cpu."
        )
    # A binary runs only within its major version. A later GPU needs PTX.
    has_ptx = any(target.startswith("compute_") for target in targets)
    if capability[0] > max(built_for, default=capability)[0] and not has_ptx:
        raise LaunchError(
            f"{gpu}, which is newer than torch {torch.__version__} was built for. "
            "Install a build of torch for a later CUDA."
        )
    if options.attention_backend == "triton" and capability < _TRITON_CAPABILITY:
        raise LaunchError(
            f"{gpu}, and the triton attention backend needs 8.0 or more. "
            "Use --attention-backend torch_native --dtype float16."
        )


def check_triton() -> None:
    if find_spec("triton") is None:
        raise LaunchError(
            "The triton attention backend needs the triton package. "
            "Install it, or use --attention-backend torch_native."
        )


def _cannot_start(error: RuntimeError) -> LaunchError:
    cause = str(error).splitlines()[0].partition(". Please")[0].rstrip(".")
    remedy = "Check the GPU with nvidia-smi, or use --device cpu."
    if "driver" in cause.lower():
        cuda = str(torch.version.cuda)
        oldest = _OLDEST_DRIVER.get(cuda.partition(".")[0], "one for that CUDA")
        remedy = (
            f"torch {torch.__version__} is built for CUDA {cuda}. Update the driver to {oldest} or "
            "later, or install a build of torch for the CUDA version that nvidia-smi shows."
        )
    return LaunchError(f"CUDA cannot start: {cause}. {remedy}")
