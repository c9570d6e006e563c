"""Reads and verifies a model's adapters, and keeps them in the rank's host memory."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedReader
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from launcher.checkpoint.plan import AdapterPlan, LoadPlan, LoraCapacity, StoredTensor
from launcher.checkpoint.sources.folder import stat_file
from launcher.worker.weights.arrays import from_numpy, to_numpy
from server.core.buffer import Buffer, BufferOps, memory_of
from server.core.device import Device
from server.core.kernels import Kernels
from server.engine.adapters import AdapterCache
from server.engine.batch import CANARY_PAGE, Row
from server.engine.inputs import build_forward_batch
from server.engine.runner import ModelRunner
from server.errors import LaunchError
from server.layers.lora.slots import AdapterWeights, LoraSlots, Matrices, Targets
from server.layers.lora.targets import find_targets
from server.models.spec import ModelSpec


class AdapterSlotShape(NamedTuple):
    targets: Targets
    slots: int
    max_rank: int
    dtype: str

    def nbytes(self) -> int:
        return LoraSlots.nbytes(*self)

    def allocate(self, device: Device, kernels: Kernels) -> LoraSlots:
        return LoraSlots(*self, device, kernels)


def adapter_slot_shape(plan: LoadPlan, lora: LoraCapacity, device: Device) -> AdapterSlotShape:
    targets = find_targets(plan.spec(device.group.rank), lora.kinds)
    return AdapterSlotShape(targets, lora.slots, lora.max_rank, plan.dtype)


class AdapterStore:
    """Outlives a release, so that each adapter's file is read only once."""

    def __init__(self, ops: BufferOps, digests: dict[int, bytes] | None = None) -> None:
        """`digests`, if given, is kept filled with a hash of each checked adapter's content.

        Rank 0 may run any adapter that is in `digests`. Until its check, another rank may still be
        reading the adapter, and the runner may have no adapter cache.
        """
        self._ops, self._checked_digests = ops, digests
        self._digests: dict[int, bytes] = {}
        self._weights: dict[int, AdapterWeights] = {}

    def read(
        self,
        plans: Mapping[int, AdapterPlan],
        spec: ModelSpec,
        dtype: str,
        report: Callable[[int, int], None],
    ) -> None:
        done, total = 0, sum(plan.file.size for plan in plans.values())
        for id, plan in plans.items():
            digest = b"" if self._checked_digests is None else _content_digest(plan)
            weights = _read(plan, spec, dtype, self._ops)  # This checks that the file is unchanged.
            report(done := done + plan.file.size, total)  # a cancelled read ends here
            self._weights[id], self._digests[id] = weights, digest

    def drop(self, id: int, runner: ModelRunner | None) -> None:
        self._weights.pop(id, None)
        self._digests.pop(id, None)
        if self._checked_digests:
            self._checked_digests.pop(id, None)
        if runner and runner.adapters:
            runner.adapters.evict(id)

    def find(self, id: int) -> AdapterWeights:
        return self._weights[id]

    def check(self, ids: Sequence[int], runner: ModelRunner) -> int | None:
        """Run a token with each adapter, and return one whose logits are not finite, if any.

        Requests may be running. Their next step reloads any adapter that this evicts.
        """
        assert runner.model.lora is not None
        # The slots may be new, or taken over from another model along with its storage.
        if runner.adapters is None or runner.adapters.find != self.find:
            runner.adapters = AdapterCache(runner.model.lora, self.find)
        count = runner.model.lora.count
        for group in (ids[first : first + count] for first in range(0, len(ids), count)):
            if not _gives_finite_logits(group, runner):
                faulty = (id for id in group if not _gives_finite_logits([id], runner))
                return next(faulty, group[0])
        if self._checked_digests is not None:
            self._checked_digests.update({id: self._digests[id] for id in ids})
        return None


def _gives_finite_logits(ids: Sequence[int], runner: ModelRunner) -> bool:
    """Run one batch with a row for each adapter. Every rank gets the same logits."""
    assert runner.adapters is not None
    slots = runner.device.constant(array("i", runner.adapters.assign_slots(ids)))
    rows = [Row([runner.model.config.vocab_size // 2], 0, [CANARY_PAGE])] * len(ids)
    batch = replace(build_forward_batch(rows, runner.device), adapter_slots=slots)
    if (graphs := runner.graphs) and (size := graphs.size_for(len(ids))):
        return runner.device.ops.is_finite(graphs.run(batch, size))
    return runner.device.ops.is_finite(runner.run_eagerly(batch))


def _read(plan: AdapterPlan, spec: ModelSpec, dtype: str, ops: BufferOps) -> AdapterWeights:
    """Read this rank's shard of an adapter, scaled and cast."""
    weights = {}
    with _explaining_read_errors(plan):
        _check_unchanged(plan)
        # With plain reads, a file that is truncated meanwhile gives an error and not SIGBUS.
        with open(plan.file.path, "rb") as file:
            for module in chain.from_iterable(find_targets(spec).values()):
                if stored := plan.modules.get(module.name):
                    a, b = (_read_matrix(file, tensor, ops) for tensor in (stored.a, stored.b))
                    with np.errstate(all="ignore"):  # `_cast` names a matrix that is not finite
                        b = np.concatenate([b[slice(*rows)] for rows in module.rows]) * stored.scale
                    weights[module.name] = Matrices(
                        _cast(plan, stored.a.name, a[:, slice(*module.columns)], dtype, ops),
                        _cast(plan, stored.b.name, b.T, dtype, ops),
                    )
        _check_unchanged(plan)
    return weights


def _content_digest(plan: AdapterPlan) -> bytes:
    """Hash the file, and the scales that come from the adapter's config."""
    with _explaining_read_errors(plan), open(plan.file.path, "rb") as file:
        content = hashlib.file_digest(file, "sha256").digest()
    return hashlib.sha256(content + msgpack.encode(plan.modules)).digest()[:16]


@contextmanager
def _explaining_read_errors(plan: AdapterPlan) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"The adapter {plan.name}: {plan.file.path} cannot be read: {error}. "
            "Load it once it is complete."
        ) from error


def _read_matrix(file: BufferedReader, tensor: StoredTensor, ops: BufferOps) -> NDArray[Any]:
    values = ops.empty(tensor.shape, tensor.dtype)
    file.seek(tensor.offset)
    if file.readinto(memory := memory_of(values)) < len(memory):
        raise OSError("the file ends too soon")
    return to_numpy(ops, values)


def _check_unchanged(plan: AdapterPlan) -> None:
    if stat_file(plan.file.path) != plan.file:
        raise OSError("it has changed since its header was read")


def _cast(plan: AdapterPlan, name: str, values: NDArray[Any], dtype: str, ops: BufferOps) -> Buffer:
    cast = ops.empty(values.shape, dtype).copy_(from_numpy(ops, values))
    if not ops.is_finite(cast):
        raise LaunchError(
            f"The adapter {plan.name}: {name} in {plan.file.path} holds values that are not finite "
            f"(NaN or infinity) in {dtype}. Export it again."
        )
    return cast
