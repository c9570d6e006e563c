"""`--warm-cache --cuda-arch`: compiles a model's kernels with no GPU, no rank and no weights."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from launcher.caches import cache_variables
from launcher.checkpoint.adapters.folder import open_listed
from launcher.checkpoint.plan import LoadPlan, LoraCapacity
from launcher.checkpoint.resolve import resolve
from launcher.ipc.messages import RankConfig
from launcher.loading.options import ModelOptions
from launcher.worker.loaded_model import LoadedModel
from server.errors import LaunchError
from server.platforms.device import DeviceOptions, import_optional

logger = logging.getLogger(__name__)


def compile_kernels(options: ModelOptions, archs: Sequence[int]) -> None:
    requested, compilers = str(options.checkpoint.cache_dir), options.load.platform.cache_variables
    variables, _ = cache_variables(requested, compilers=compilers, warming=True)
    snapshot, lora = resolve(options.checkpoint), options.checkpoint.lora
    if (plan := snapshot.weights.plan) is None:
        raise LaunchError(
            "--cuda-arch cannot plan a pickled checkpoint without reading it. "
            "Add --load-format dummy, which gives the same kernels."
        )
    capacity = open_listed(snapshot, lora.paths.items())[1] if lora else None
    for arch in archs:
        compiler = find_kernels(plan, options.ranks, capacity, arch)
        try:
            logger.info("%s, %s", options.name, compiler.fill_cache(variables | dict(os.environ)))
        except OSError as error:
            raise LaunchError(f"--warm-cache cannot save the kernels: {error}.") from error


def find_kernels(plan: LoadPlan, config: RankConfig, lora: LoraCapacity | None, arch: int) -> Any:
    """Warm up each rank's share of the model, and return the compiler that has their kernels."""
    compiler = import_optional("offline_compiler")(arch)
    kv_tokens = config.context_length or plan.config.max_positions  # no kernel depends on this
    for rank in range(config.tp_size):  # The shares may differ in size.
        options = DeviceOptions("triton", rank, config.tp_size, dequantize=config.dequantize)
        device = compiler.open_device(options)
        loaded = LoadedModel(plan, config, device, kv_tokens=kv_tokens, lora=lora)
        device.load_kernels(loaded.warm_up)
        if loaded.vision_tower is not None:
            device.load_kernels(loaded.vision_tower.warm_up)
    return compiler
