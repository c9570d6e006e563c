"""Compares the head that PEFT saves beside an `lm_head` adapter with the served model's head.

The ranks never read that copy, which is correct only if the two are the same.
"""

from math import prod
from typing import Any

from launcher.checkpoint.checkpoint import Checkpoint
from launcher.checkpoint.plan import StoredTensor, WeightFile
from launcher.tasks.progress import Progress
from server.core.buffer import ITEMSIZE, row_major
from server.errors import LaunchError

_CHUNK_ELEMENTS = 4 << 20
# Training may have rounded the head to bfloat16, or to float16's smallest step.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2.0**-8, 2.0**-24
_REMEDY = (
    "Serve it on the model that it was trained on, or merge it (PEFT's merge_and_unload). If the "
    "head was not trained, save the adapter with save_embedding_layers=False."
)


def check_head_copy(
    file: WeightFile, copy: StoredTensor, base: Checkpoint, progress: Progress
) -> None:
    """Read both heads whole, and raise if they differ by more than rounding. `file` is local."""
    base.check_unchanged()
    if (plan := base.plan) is None or plan.format == "dummy":
        return  # No weights are served: these are random, or pickles that are only downloaded.
    name = "embed.weight" if plan.config.tied_head else "head.weight"
    (piece,) = next(parameter for parameter in plan.ranks[0] if parameter.name == name).pieces
    head, size = piece.source, prod(copy.shape)
    unknown = f"It has a copy of the head, which cannot be compared with {head.name}. {_REMEDY}"
    if piece.scale or head.stride != row_major(head.shape):
        raise LaunchError(unknown)
    for start in range(0, size, _CHUNK_ELEMENTS):
        progress.advance()
        progress.note_movement()
        elements = start, min(start + _CHUNK_ELEMENTS, size)
        served = base.peek(
            plan.files[head.file], *(head.offset + n * ITEMSIZE[head.dtype] for n in elements)
        )
        saved = base.peek(file, *(copy.offset + n * ITEMSIZE[copy.dtype] for n in elements))
        if served is None or saved is None:
            raise LaunchError(unknown)
        is_identical = (head.dtype, served) == (copy.dtype, saved)
        if not (is_identical or _is_close(_values(served, head.dtype), _values(saved, copy.dtype))):
            raise LaunchError(f"Its {copy.name} differs from the served model's head. {_REMEDY}")


def _values(content: bytes, dtype: str) -> Any:
    import numpy as np  # slow to import, and identical bytes need none

    if dtype == "bfloat16":
        return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(content, dtype).astype(np.float32)


def _is_close(served: Any, saved: Any) -> bool:
    bound = abs(served) * _RELATIVE_TOLERANCE + _ABSOLUTE_TOLERANCE
    return served.shape == saved.shape and bool((abs(served - saved) <= bound).all())
