"""Compares an adapter's copy of the embedding or the head with the served model's matrix.

PEFT saves such a copy beside LoRA on either module. One that equals the served matrix needs no room
in the adapter slots.
"""

from collections.abc import Callable
from math import prod
from typing import Any, Literal

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.plan import RemoteFile, StoredTensor
from launcher.tasks.progress import Progress
from server.core.buffer import ITEMSIZE, row_major
from server.layers.lora.targets import EMBEDDING

# "unchecked" means that the two have not been compared whole, and that no difference is known.
Comparison = Literal["same", "different", "incomparable", "unchecked"]

_CHUNK_ELEMENTS = 4 << 20
_SAMPLE_ELEMENTS = 64 << 10
# Training may have rounded the matrix to bfloat16, or to float16's smallest step.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2.0**-8, 2.0**-24


def compare_copy(
    module: str,
    copy: StoredTensor,
    read_adapter: Callable[[int, int], bytes | None],
    base: Checkpoint,
    progress: Progress | None,
    *,
    is_remote: bool,
) -> Comparison:
    """Compare the two up to rounding. Without `progress`, only sample a file that is remote."""
    base.check_unchanged()
    if (plan := base.plan) is None or plan.format == "dummy":
        return "unchecked"  # The weights are random, or pickles that have not been read.
    name = "embed.weight" if module == EMBEDDING or plan.config.tied_head else "head.weight"
    (piece,) = next(parameter for parameter in plan.ranks[0] if parameter.name == name).pieces
    matrix, size, file = piece.source, prod(copy.shape), plan.files[piece.source.file]
    if piece.scale or matrix.shape != copy.shape or matrix.stride != row_major(matrix.shape):
        return "incomparable"
    samples = progress is None and (is_remote or isinstance(file, RemoteFile))
    step = _SAMPLE_ELEMENTS if samples else _CHUNK_ELEMENTS
    starts = range(0, size, step)
    for start in {starts[0], *starts[-2:]} if samples else starts:  # New tokens come last.
        if progress:
            progress.advance()
            progress.note_movement()
        elements = start, min(start + step, size)
        served = base.peek(file, *(matrix.offset + n * ITEMSIZE[matrix.dtype] for n in elements))
        saved = read_adapter(*(copy.offset + n * ITEMSIZE[copy.dtype] for n in elements))
        if served is None or saved is None:
            return "unchecked" if samples else "incomparable"
        if (matrix.dtype, served) != (copy.dtype, saved) and not _is_close(
            _values(served, matrix.dtype), _values(saved, copy.dtype)
        ):
            return "different"
    return "unchecked" if samples else "same"


def _values(content: bytes, dtype: str) -> Any:
    import numpy as np  # slow to import, and identical bytes need none

    if dtype == "bfloat16":
        return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(content, dtype).astype(np.float32)


def _is_close(served: Any, saved: Any) -> bool:
    bound = abs(served) * _RELATIVE_TOLERANCE + _ABSOLUTE_TOLERANCE
    return served.shape == saved.shape and bool((abs(served - saved) <= bound).all())
