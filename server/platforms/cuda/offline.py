"""A stand-in for a GPU, on which `--cuda-arch` builds a model to find its kernels.

Its tensors are on torch's `meta` device, so they have shapes but take no memory.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from server.core.buffer import Shape
from server.core.device import WeightUploader
from server.platforms.cuda import launch
from server.platforms.cuda.device import CudaDevice
from server.platforms.cuda.kernel_cache import KernelCache
from server.platforms.device import DeviceOptions, SingleRank


class _ShapesOnlyGroup(SingleRank):
    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:  # type: ignore[override]
        return x.new_empty((len(x), total))


class OfflineDevice(CudaDevice):
    def __init__(self, options: DeviceOptions, arch: int) -> None:
        super().__init__(
            options._replace(rank=0, tp_size=1), torch.device("meta"), divmod(arch, 10)
        )
        self.group = _ShapesOnlyGroup()
        self.group.rank, self.group.size = options.rank, options.tp_size

    def variants_of(self, warm_up: Callable[[], None]) -> list[launch.Variant]:
        with self.ops.inference_mode(), launch.collect_variants() as variants:
            warm_up()
        return list(variants)

    def recorder(self) -> None:
        """Return no recorder, since a graph launches the same kernels as the warm-up."""

    def placeholder(self, shape: Shape, dtype: str, *, on_host: bool) -> Tensor:
        return self.zeros(shape, dtype)

    def uploader(self, threads: int) -> WeightUploader[Tensor]:
        return WeightUploader()

    def to_device(self, host: Tensor) -> Tensor:
        return host.to(self.torch_device)


def fill_cache(variants: Iterable[launch.Variant], folder: str, arch: int) -> int:
    """Compile and save the variants that the cache lacks, and return how many those are."""
    kernel_cache = KernelCache(folder, arch)
    missing = [variant for variant in variants if not kernel_cache.get(variant.cache_key)]
    for variant, binary in launch.compile_missing(missing, arch).items():
        kernel_cache.put(variant.cache_key, binary)
    return len(missing)
