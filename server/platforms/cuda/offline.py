"""A stand-in for a GPU, on which `--cuda-arch` builds a model to find its kernels.

Its tensors are on torch's `meta` device, so they have shapes but take no memory.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from server.core.buffer import Shape
from server.core.device import Compiled, WeightUploader
from server.platforms.cuda import CACHE_VARIABLE, launch, requirements
from server.platforms.cuda.device import CudaDevice
from server.platforms.cuda.kernel_cache import KernelCache
from server.platforms.device import DeviceOptions, SingleRank


class _ShapesOnlyGroup(SingleRank):
    def all_gather_columns(self, x: Tensor, total: int) -> Tensor:  # type: ignore[override]
        return x.new_empty((len(x), total))


class OfflineDevice(CudaDevice):
    def __init__(
        self, options: DeviceOptions, arch: int, variants: dict[launch.Variant, None]
    ) -> None:
        """`load_kernels` adds to `variants`."""
        self._variants = variants
        super().__init__(
            options._replace(rank=0, tp_size=1), torch.device("meta"), divmod(arch, 10)
        )
        self.group = _ShapesOnlyGroup()
        self.group.rank, self.group.size = options.rank, options.tp_size

    def load_kernels(self, warm_up: Callable[[], None]) -> Compiled:
        with self.ops.inference_mode(), launch.collect_variants() as variants:
            warm_up()
        self._variants |= variants
        return Compiled()

    def recorder(self) -> None:
        """Return no recorder, since a graph launches the same kernels as the warm-up."""

    def placeholder(self, shape: Shape, dtype: str, *, on_host: bool) -> Tensor:
        return self.zeros(shape, dtype)

    def uploader(self, threads: int) -> WeightUploader[Tensor]:
        return WeightUploader()

    def to_device(self, host: Tensor) -> Tensor:
        return host.to(self.torch_device)


class OfflineCompiler:
    """Gathers the kernels that the devices it has opened would load, and then compiles them."""

    def __init__(self, arch: int) -> None:
        requirements.check_triton()
        self._arch = arch
        self.variants: dict[launch.Variant, None] = {}

    def open_device(self, options: DeviceOptions) -> OfflineDevice:
        return OfflineDevice(options, self._arch, self.variants)

    def fill_cache(self, environment: Mapping[str, str]) -> str:
        """Compile and save what a rank with this environment would miss. Return a log line."""
        kernel_cache = KernelCache(folder := environment[CACHE_VARIABLE], self._arch)
        missing = [variant for variant in self.variants if not kernel_cache.get(variant.cache_key)]
        for variant, binary in launch.compile_missing(missing, self._arch).items():
            kernel_cache.put(variant.cache_key, binary)
        return (
            f"sm_{self._arch}: compiled {len(missing)} of {len(self.variants)} kernels into "
            f"{folder}, and found the others cached"
        )
