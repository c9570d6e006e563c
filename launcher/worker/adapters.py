"""Reads and verifies a model's adapters, and keeps them in the rank's host memory."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import BufferedReader
from itertools import chain

import numpy as np
from msgspec import msgpack

from launcher.checkpoint.plan import AdapterPlan, LoadPlan, LoraCapacity, StoredTensor
from launcher.checkpoint.sources.folder import stat_file
from launcher.worker.weights.arrays import from_numpy, to_numpy
from server.core.buffer import Buffer, BufferOps, memory_of
from server.core.device import Device
from server.engine.adapters import AdapterCache
from server.engine.batch import CANARY_PAGE, Row
from server.engine.inputs import build_forward_batch
from server.engine.runner import ModelRunner
from server.errors import LaunchError
from server.layers.lora.slots import AdapterSlotShape, AdapterWeights, Matrices
from server.layers.lora.targets import EXPERTS, Module, find_targets, kind_of, separate_experts
from server.models.spec import ModelSpec


def adapter_slot_shape(plan: LoadPlan, lora: LoraCapacity, device: Device) -> AdapterSlotShape:
    spec = plan.spec(device.group.rank)
    start, stop = spec.vocabulary
    saved = dict.fromkeys(lora.saved, (stop - start, spec.config.hidden_size))
    targets = find_targets(spec, lora.kinds)
    return AdapterSlotShape(targets, saved, lora.slots, lora.max_rank, plan.dtype)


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
    with _explaining_read_errors(plan):
        _check_unchanged(plan)
        # With plain reads, a file that is truncated meanwhile gives an error and not SIGBUS.
        with open(plan.file.path, "rb") as file:
            weights = _ShardReader(plan, file, dtype, ops).read(spec)
        _check_unchanged(plan)
    return weights


class _ShardReader:
    def __init__(self, plan: AdapterPlan, file: BufferedReader, dtype: str, ops: BufferOps) -> None:
        self._plan, self._file, self._dtype, self._ops = plan, file, dtype, ops

    def read(self, spec: ModelSpec) -> AdapterWeights:
        low_rank, has_experts = {}, EXPERTS in map(kind_of, self._plan.modules)
        for module in chain.from_iterable(find_targets(spec).values()):
            if module.name in self._plan.modules:
                low_rank[module.name] = self._matrices(module)
            elif has_experts and module.kind == EXPERTS and (stack := self._stack(module)):
                low_rank[module.name] = stack
        whole = {  # A tied matrix is read once.
            tensor: self._cast(tensor.name, self._rows(tensor, *spec.vocabulary))
            for tensor in set(self._plan.saved.values())
        }
        saved = {name: whole[tensor] for name, tensor in self._plan.saved.items()}
        return AdapterWeights(low_rank, saved)

    def _matrices(self, module: Module) -> Matrices:
        stored, ops = self._plan.modules[module.name], self._ops
        a, b = (to_numpy(ops, self._rows(t, 0, t.shape[0])) for t in (stored.a, stored.b))
        with np.errstate(all="ignore"):  # `_cast` names a matrix that is not finite
            b = np.concatenate([b[slice(*rows)] for rows in module.rows]) * stored.scale
        # PEFT stacks A's rows by expert and then by rank, and B's columns the other way round.
        a = a[:, slice(*module.columns)].reshape(module.experts, stored.rank, -1)
        b = b.reshape(-1, stored.rank, module.experts).T
        return Matrices(
            self._cast(stored.a.name, from_numpy(ops, a)),
            self._cast(stored.b.name, from_numpy(ops, b)),
        )

    def _stack(self, module: Module) -> Matrices | None:
        """Stack experts that were saved one by one. Return None if the adapter has none of them.

        Gate and up become one matrix: their ranks add up, and B is block-diagonal.
        """
        stored = self._plan.modules
        experts = [separate_experts(module, expert) for expert in range(module.experts)]
        ranks = (sum(stored[p.name].rank for p in parts if p.name in stored) for parts in experts)
        if not (rank := max(ranks)):
            return None
        a = self._ops.empty((module.experts, rank, module.width), self._dtype).fill_(0)
        b = self._ops.empty((module.experts, rank, module.height), self._dtype).fill_(0)
        for expert, parts in enumerate(experts):
            first = 0
            for index, part in enumerate(parts):
                if part.name in stored:
                    matrices = self._matrices(part)
                    rows = slice(first, first := first + stored[part.name].rank)
                    columns = slice(index * part.height, (index + 1) * part.height)
                    a[expert, rows].copy_(matrices.a[0])
                    b[expert, rows, columns].copy_(matrices.b[0])
        return Matrices(a, b)

    def _rows(self, tensor: StoredTensor, start: int, stop: int) -> Buffer:
        values = self._ops.empty((stop - start, tensor.shape[1]), tensor.dtype)
        self._file.seek(tensor.offset + start * tensor.shape[1] * values.itemsize)
        if self._file.readinto(memory := memory_of(values)) < len(memory):
            raise OSError("the file ends too soon")
        return values

    def _cast(self, name: str, values: Buffer) -> Buffer:
        cast = self._ops.empty(values.shape, self._dtype).copy_(values)
        if not self._ops.is_finite(cast):
            raise LaunchError(
                f"The adapter {self._plan.name}: {name} in {self._plan.file.path} holds values "
                f"that are not finite (NaN or infinity) in {self._dtype}. Export it again."
            )
        return cast


def _content_digest(plan: AdapterPlan) -> bytes:
    """Hash the file, the scales from the adapter's config, and which whole matrices apply."""
    with _explaining_read_errors(plan), open(plan.file.path, "rb") as file:
        content = hashlib.file_digest(file, "sha256").digest()
    return hashlib.sha256(content + msgpack.encode((plan.modules, plan.saved))).digest()[:16]


@contextmanager
def _explaining_read_errors(plan: AdapterPlan) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"The adapter {plan.name}: {plan.file.path} cannot be read: {error}. "
            "Load it once it is complete."
        ) from error


def _check_unchanged(plan: AdapterPlan) -> None:
    if stat_file(plan.file.path) != plan.file:
        raise OSError("it has changed since its header was read")
