"""Indexes a checkpoint's tensors by their canonical names, for the planner."""

import logging
from collections import Counter
from collections.abc import Sequence

from launcher.checkpoint.configs.config import StoredConfig
from launcher.checkpoint.formats.names import VALUE_HEAD, TensorNames
from launcher.checkpoint.formats.selection import GATHER_REMEDY
from launcher.checkpoint.plan import StoredTensor, WeightFile
from server.core.buffer import ITEMSIZE, row_major
from server.errors import LaunchError
from server.layers.parameters import Source
from server.layers.quantization.method import unsupported_type
from server.layers.quantization.registry import quant_method

logger = logging.getLogger(__name__)

_MISMATCH_REMEDY = "Check that the config and the weights belong to the same model."


class Inventory:
    """Implements `StoredTensors`. Every stored tensor must be either taken or skipped."""

    def __init__(
        self,
        stored: StoredConfig,
        names: TensorNames,
        files: Sequence[WeightFile],
        headers: Sequence[Sequence[StoredTensor]],
    ) -> None:
        self.stored, self._names, self._files = stored, names, files
        self._method = quant_method(stored.quantization)
        self.config_name = stored.path.name
        self.interleaved = stored.model.head_dim if names.mistral else 0
        self.tensors: dict[str, Source] = {}
        self.skipped: Counter[str] = Counter()  # by reason
        self._taken: set[str] = set()
        for file, header in enumerate(headers):
            for tensor in header:
                shape = tensor.shape or (1,)
                stride = tensor.stride or row_major(shape)
                self._add(Source(tensor.name, file, tensor.dtype, shape, tensor.offset, stride))

    def has(self, name: str) -> bool:
        return name in self.tensors

    def where(self, name: str) -> str:
        return self._where(self.tensors[name])

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Source:
        if (source := self.tensors.get(name)) is None:
            raise LaunchError(
                f"The weights in {self.stored.path.parent} lack {self._names.stored(name)}, "
                f"which {self.config_name} calls for. {_MISMATCH_REMEDY}"
            )
        if shape and len(shape) > 1 and len(source.shape) == 1:
            raise self._ungathered_error(source, "is flat")
        if shape is not None and source.shape != shape:
            raise LaunchError(
                f"{self._where(source)} has the shape {list(source.shape)}, but "
                f"{self.config_name} calls for {list(shape)}. {_MISMATCH_REMEDY}"
            )
        if source.dtype not in ITEMSIZE:
            raise unsupported_type(self._where(source), source.dtype)
        self._taken.add(name)
        return source

    def skip(self, prefix: str, why: str) -> None:
        for name in [name for name in self.tensors if name.startswith(prefix)]:
            del self.tensors[name]
            self.skipped[why] += 1

    def check_all_taken(self) -> None:
        if extra := [self.where(name) for name in self.tensors if name not in self._taken]:
            more = f", nor for {len(extra) - 1} more" if len(extra) > 1 else ""
            raise LaunchError(
                f"{self.config_name} has no place for {extra[0]}{more}. {_MISMATCH_REMEDY}"
            )

    def _add(self, source: Source) -> None:
        if why := self._names.why_unused(source.name):
            self.skipped[why] += 1
            if why == VALUE_HEAD:
                logger.info("Skipped %s: %s", self._where(source), why)
            return
        if ".base_layer." in source.name or "lora_" in source.name:
            raise LaunchError(
                f"{self._where(source)} belongs to an unmerged adapter. Merge the LoRA adapter "
                "into the model (PEFT's merge_and_unload), and save the result."
            )
        if source.name.endswith("flat_param"):
            raise self._ungathered_error(source, "is flat")
        if source.name.endswith(".weight") and 0 in source.shape:
            raise self._ungathered_error(source, "is empty")
        name = self._method.canonical(self._names.canonical(source.name))
        if why := self._method.why_unused(name):
            self.skipped[why] += 1
        elif name in self.tensors:
            raise LaunchError(
                f"{self._where(source)} repeats {self.where(name)}, and no index says which to "
                "use. Remove one, or restore the index."
            )
        else:
            self.tensors[name] = source

    def _ungathered_error(self, source: Source, symptom: str) -> LaunchError:
        return LaunchError(
            f"{self._where(source)} {symptom}, as in ZeRO-3 or FSDP shards that were never "
            f"gathered. {GATHER_REMEDY}"
        )

    def _where(self, source: Source) -> str:
        return f"{source.name} in {self._files[source.file].path}"
