"""`--warm-cache --cuda-arch`: compiles a model's kernels with no GPU, no rank and no weights."""

import logging
import os
from collections.abc import Sequence
from typing import cast

from launcher.caches import cache_variables
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.checkpoint.resolve import resolve
from launcher.ipc.messages import RankConfig
from launcher.loading.options import ModelOptions
from launcher.worker.loaded_model import LoadedModel
from server.core.device import Device
from server.errors import LaunchError
from server.platforms import cuda
from server.platforms.cuda.launch import Variant
from server.platforms.cuda.offline import OfflineDevice, fill_cache
from server.platforms.cuda.requirements import check_triton
from server.platforms.device import DeviceOptions

logger = logging.getLogger(__name__)


def compile_kernels(options: ModelOptions, archs: Sequence[int]) -> None:
    check_triton()
    requested, compilers = str(options.checkpoint.cache_dir), cuda.PLATFORM.cache_variables
    variables, _ = cache_variables(requested, compilers=compilers, warming=True)
    folder = (variables | dict(os.environ))[cuda.CACHE_VARIABLE]
    snapshot, lora = resolve(options.checkpoint), options.checkpoint.lora
    if (plan := snapshot.weights.plan) is None:
        raise LaunchError(
            "--cuda-arch cannot plan a pickled checkpoint without reading it. "
            "Add --load-format dummy, which gives the same kernels."
        )
    capacity = open_listed(snapshot, lora.paths.items())[1] if lora else None
    for arch in archs:
        variants = find_variants(plan, options.ranks, capacity, arch)
        try:
            compiled = fill_cache(variants, folder, arch)
        except OSError as error:
            raise LaunchError(f"--warm-cache cannot save the kernels: {error}.") from error
        logger.info(
            "sm_%d: compiled %d of the %d kernels of %s into %s; %d were already cached",
            *(arch, compiled, len(variants), options.name, folder, len(variants) - compiled),
        )


def find_variants(
    plan: LoadPlan, config: RankConfig, lora: LoraCapacity | None, arch: int
) -> list[Variant]:
    """Build each rank's share of the model, since the shares may differ in size, and warm it up."""
    variants: list[Variant] = []
    kv_tokens = config.context_length or plan.config.max_positions  # no kernel depends on this
    for rank in range(config.tp_size):
        options = DeviceOptions("triton", rank, config.tp_size, dequantize=config.dequantize)
        device = OfflineDevice(options, arch)
        loaded = LoadedModel(plan, config, cast(Device, device), kv_tokens=kv_tokens, lora=lora)
        variants += device.variants_of(loaded.warm_up)
    return list(dict.fromkeys(variants))
