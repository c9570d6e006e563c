"""The identity check: every address in a graph lies in a tensor that is unchanged since capture."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from typing import NamedTuple, cast

from server.core.buffer import Buffer, extent
from server.engine.runner import ModelRunner
from server.errors import LaunchError


class TensorIdentity(NamedTuple):
    data_pointer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: object
    device: object
    storage_offset: int


class Manifest:
    """Lists the runner's tensors by name. A graph may refer to no others, so none is unchecked.

    The manifest keeps those tensors alive, so that no object id or address can be reused.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._entries = {name: (tensor, _identity(tensor)) for name, tensor in _tensors(runner)}

    def check(self, runner: ModelRunner) -> None:
        found = dict(_tensors(runner))
        for name in found.keys() - self._entries.keys():
            raise _changed(name, "it was added")
        for name, (tensor, before) in self._entries.items():
            if found.get(name) is not tensor:
                raise _changed(name, "it was replaced by another object")
            if (now := _identity(tensor)) != before:
                changes = [
                    f"its {field.replace('_', ' ')} went from {old} to {new}"
                    for field, old, new in zip(TensorIdentity._fields, before, now, strict=True)
                    if old != new
                ]
                raise _changed(name, ", and ".join(changes))
        self._check_graphs(runner)

    def _check_graphs(self, runner: ModelRunner) -> None:
        extents = sorted(_address_range(tensor) for tensor, _ in self._entries.values())
        starts = [start for start, _ in extents]
        reached = [0, *accumulate((stop for _, stop in extents), max)]
        captured = (r.graphs.captured.items() for r in runner.all_runners if r.graphs)
        for size, graph in chain(*captured):
            for address in graph.addresses:
                if address >= reached[bisect_right(starts, address)]:
                    how = f"it uses the address {address:#x}, which is in no tensor of the model"
                    raise _changed(f"the graph for batch size {size}", how)


def _changed(name: str, how: str) -> LaunchError:
    return LaunchError(
        f"The identity check failed for {name}: since capture, {how}. A graph would compute with "
        "stale memory. This is a bug in launch-server; please report it."
    )


def _tensors(runner: ModelRunner) -> Iterator[tuple[str, Buffer]]:
    return _walk(runner, "", set())


def _walk(item: object, path: str, seen: set[int]) -> Iterator[tuple[str, Buffer]]:
    if hasattr(item, "data_ptr"):
        yield path[1:], cast(Buffer, item)
    elif id(item) not in seen:
        seen.add(id(item))
        for name, child in _children(item):
            if child is not None and not isinstance(child, int | float | str):
                yield from _walk(child, f"{path}.{name}", seen)


def _children(item: object) -> Iterator[tuple[object, object]]:
    # Copy a mutable container first: a finalizer or another thread may change a scratch pool's.
    if isinstance(item, tuple):
        yield from zip(getattr(item, "_fields", range(len(item))), item, strict=True)
    elif isinstance(item, list):
        yield from enumerate(item.copy())
    elif isinstance(item, Mapping):
        yield from dict(item).items()
    elif type(item).__module__.startswith("server."):
        yield from getattr(item, "__dict__", {}).items()
        for kind in type(item).__mro__:
            for name in vars(kind).get("__slots__", ()):
                yield name, getattr(item, name, None)


def _identity(tensor: Buffer) -> TensorIdentity:
    offset = int(tensor.storage_offset())
    return TensorIdentity(
        tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, offset
    )


def _address_range(tensor: Buffer) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + extent(tensor.shape, tensor.stride()) * tensor.itemsize
