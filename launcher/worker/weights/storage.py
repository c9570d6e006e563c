"""Lays out and allocates a rank's parameters before their values are read."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from launcher.checkpoint.plan import DRAFT_MODEL, LoadPlan
from launcher.worker.weights.commit import Transfer
from server.core.buffer import Buffer
from server.core.device import Device
from server.errors import LaunchError
from server.layers.parameters import MATRICES, Parameter
from server.layers.quantization.registry import quant_method


class Storage:
    """Each parameter is a stack of blocks of rows: one block, unless the parameter is mapped."""

    def __init__(
        self,
        layout: Sequence[Parameter],
        device: Device,
        mapped: Mapping[str, list[Buffer]],
        offloaded: frozenset[str],
    ) -> None:
        self.blocks: dict[str, list[Buffer]] = {}  # what commit writes
        self.resident: dict[str, list[Buffer]] = {}  # what the model reads
        self.offloaded: dict[str, Buffer] = {}
        self._first_rows: dict[str, list[int]] = {}  # of each block
        buffers: dict[tuple[object, ...], Buffer] = {}
        for parameter in layout:
            name, shape, dtype = parameter.name, parameter.shape, parameter.dtype
            on_host = name in offloaded
            blocks = mapped.get(name) or [device.placeholder(shape, dtype, on_host=on_host)]
            self.blocks[name] = self.resident[name] = blocks
            self._first_rows[name] = [0, *accumulate(block.shape[0] for block in blocks[:-1])]
            if on_host:  # offloaded layers share one set of device buffers
                role = (name.split(".", 2)[2], shape, dtype)
                if role not in buffers:
                    buffers[role] = device.placeholder(shape, dtype, on_host=False)
                self.offloaded[name], self.resident[name] = blocks[0], [buffers[role]]

    def target(self, transfer: Transfer) -> Buffer:
        first_rows = self._first_rows[transfer.parameter]
        index = bisect_right(first_rows, transfer.row) - 1
        row = transfer.row - first_rows[index]
        return self.blocks[transfer.parameter][index][row : row + transfer.height]


def choose_offloaded(layout: Sequence[Parameter], budget: int) -> frozenset[str]:
    """Choose the first layers' matrices to offload, up to `budget` bytes."""
    chosen = []
    for parameter in layout:
        if parameter.name.startswith("layers.") and parameter.kind in MATRICES:
            if (budget := budget - parameter.nbytes) < 0:
                break
            chosen.append(parameter.name)
    return frozenset(chosen)


def lay_out(plan: LoadPlan, device: Device) -> list[Parameter]:
    """List this rank's parameters in the form in which the device stores them."""
    parameters, method = plan.ranks[device.group.rank], quant_method(plan.quantization)
    if plan.draft is None:
        return method.lay_out(parameters, device)
    target = target_parameters(parameters)
    drafts = quant_method(plan.draft.quantization).lay_out(parameters[len(target) :], device)
    return method.lay_out(target, device) + drafts


def target_parameters(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Leave out the draft model's parameters, which come last."""
    return [parameter for parameter in parameters if not parameter.name.startswith(DRAFT_MODEL)]


def check_fits(update: Sequence[Parameter], old: Sequence[Parameter], *, is_partial: bool) -> None:
    """Refuse an update's layout unless it can be written into the storage of the old one."""
    new_forms, old_forms = _storage_forms(update), _storage_forms(old)
    if differing := new_forms - old_forms if is_partial else new_forms ^ old_forms:
        raise LaunchError(
            f"{min(name for name, _ in differing)} is quantized differently in the new "
            "weights, so it cannot be written in place. Start a new server for it."
        )


def _storage_forms(layout: Sequence[Parameter]) -> set[tuple[str, object]]:
    return {(param.name, (param.shape, param.dtype, param.packing)) for param in layout}
