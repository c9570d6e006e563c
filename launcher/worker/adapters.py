"""A model's adapters in a rank. They stay in host memory, so their files are read only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.checkpoint.plan import AdapterPlan, LoadPlan, LoraCapacity
from launcher.checkpoint.sources.folder import stat_file
from launcher.worker.weights.readers import torch_dtype
from server.core.device import Device
from server.core.kernels import Kernels
from server.engine.adapters import AdapterCache
from server.engine.batch import CANARY_PAGE, Row
from server.engine.runner import ModelRunner, build_forward_batch
from server.errors import LaunchError
from server.layers.lora.slots import AdapterWeights, LoraSlots, Matrices, Targets
from server.layers.lora.targets import find_targets
from server.models.spec import ModelSpec


def slot_bytes(plan: LoadPlan, lora: LoraCapacity, device: Device) -> int:
    return LoraSlots.nbytes(*_slot_shape(plan, lora, device))


def make_slots(plan: LoadPlan, lora: LoraCapacity, device: Device, kernels: Kernels) -> LoraSlots:
    return LoraSlots(*_slot_shape(plan, lora, device), device, kernels)


def _slot_shape(
    plan: LoadPlan, lora: LoraCapacity, device: Device
) -> tuple[Targets, int, int, torch.dtype]:
    targets = find_targets(plan.spec(device.group.rank), lora.kinds)
    return targets, lora.slots, lora.max_rank, torch_dtype(plan.dtype)


class AdapterStore:
    """It outlives a release, so a resume needs no adapter's files."""

    def __init__(self) -> None:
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
            weights = _read(plan, spec, torch_dtype(dtype))
            report(done := done + plan.file.size, total)  # a cancelled read ends here
            self._weights[id] = weights

    def drop(self, id: int, runner: ModelRunner | None) -> None:
        self._weights.pop(id, None)
        if runner and runner.adapters:
            runner.adapters.forget(id)

    def find(self, id: int) -> AdapterWeights:
        return self._weights[id]

    def check(self, ids: Sequence[int], runner: ModelRunner) -> int | None:
        """Commits each to a slot, and runs a token through it. Returns one that overflows, if any.

        Requests may be running: their next step takes back the slots that it needs.
        """
        assert runner.model.lora is not None
        # The slots may be new, or come from another model with its storage.
        if runner.adapters is None or runner.adapters.find != self.find:
            runner.adapters = AdapterCache(runner.model.lora, self.find)
        count = runner.model.lora.count
        for together in (ids[first : first + count] for first in range(0, len(ids), count)):
            if not _gives_finite_logits(together, runner):
                alone = (id for id in together if not _gives_finite_logits([id], runner))
                return next(alone, together[0])
        return None


def _gives_finite_logits(ids: Sequence[int], runner: ModelRunner) -> bool:
    """One pass over the weights has a row for each. Every rank gets the same logits."""
    assert runner.adapters is not None
    slots = torch.tensor(runner.adapters.assign_slots(ids), dtype=torch.int32).to(runner.device)
    rows = [Row([runner.model.config.vocab_size // 2], 0, [CANARY_PAGE])] * len(ids)
    batch = replace(build_forward_batch(rows, runner.device), adapter_slots=slots)
    if (graphs := runner.graphs) and (size := graphs.size_for(len(ids))):
        return bool(graphs.run(batch, size).sum().isfinite())
    return bool(runner.forward(batch).sum().isfinite())


def _read(plan: AdapterPlan, spec: ModelSpec, dtype: torch.dtype) -> AdapterWeights:
    """This rank's share, scaled and cast."""
    path, weights = plan.file.path, {}

    def check_unchanged() -> None:
        if stat_file(path) != plan.file:
            raise OSError("it has changed since its header was read")

    def finish(name: str, values: Tensor) -> Tensor:
        values = values.to(dtype, memory_format=torch.contiguous_format, copy=True)
        if not torch.stack(torch.aminmax(values)).isfinite().all():
            raise LaunchError(
                f"The adapter {plan.name}: {name} in {path} holds values that are not finite (NaN "
                f"or infinity) in {str(dtype).removeprefix('torch.')}. Export it again."
            )
        return values

    try:
        check_unchanged()
        # With plain reads, a file that is truncated meanwhile gives an error and no SIGBUS.
        with safe_open(path, "pt", backend="pread") as file:
            for module in (each for own in find_targets(spec).values() for each in own):
                if stored := plan.modules.get(module.name):
                    a, b = file.get_tensor(stored.a), file.get_tensor(stored.b)
                    b = torch.cat([b[slice(*rows)] for rows in module.rows]).float() * stored.scale
                    a = a[:, slice(*module.columns)]
                    weights[module.name] = Matrices(finish(stored.a, a), finish(stored.b, b.t()))
        check_unchanged()
    except (OSError, SafetensorError) as error:
        raise LaunchError(
            f"The adapter {plan.name}: {path} cannot be read: {error}. Load it once it is complete."
        ) from error
    return weights
