"""Finds out whether a checkpoint has act-order although its config does not say so.

Act-order is slower, so the planner assumes that such a checkpoint's `g_idx` tensors are in order.
`Checkpoint` tests that on a sample of them here, and the ranks check all of them as they load.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from launcher.checkpoint.plan import LoadPlan, RemoteFile, WeightFile
from launcher.checkpoint.threads import map_threads
from launcher.tasks.progress import Progress
from server.layers.parameters import OrderedIndices, Parameter, Piece

Peek = Callable[[WeightFile, int, int], bytes | None]

_LOCAL_SAMPLE = 1024  # enough for every matrix of a dense model
_THREADS = 16  # also the size of a remote sample, so that it costs one round trip


def assumed_in_order(plan: LoadPlan) -> list[OrderedIndices]:
    if plan.quantization is None:
        return []
    pieces = (piece for parameter in plan.ranks[0] for piece in parameter.pieces)
    return list(dict.fromkeys(piece.ordered for piece in pieces if piece.ordered))


def sample_order(plan: LoadPlan, peek: Peek) -> list[bool]:
    """Read a sample of `assumed_in_order`, and return whether each tensor is in order."""
    if not (assumed := assumed_in_order(plan)):
        return []
    is_remote = any(isinstance(file, RemoteFile) for file in plan.files)
    count = min(len(assumed), _THREADS if is_remote else _LOCAL_SAMPLE)
    sample = [assumed[index * len(assumed) // count] for index in range(count)]
    results = map_threads(partial(_is_in_order, plan, peek), sample, _THREADS, Progress())
    return [result for result in results if result is not None]


def detect_act_order(plan: LoadPlan, peek: Peek) -> LoadPlan:
    """Return a plan that applies the group indices if any in the sample is out of order."""
    if all(sample_order(plan, peek)):
        return plan
    assert plan.quantization is not None
    return replace(
        plan,
        quantization=replace(plan.quantization, act_order=True),
        ranks=tuple(tuple(map(_with_act_order, parameters)) for parameters in plan.ranks),
    )


def _is_in_order(plan: LoadPlan, peek: Peek, indices: OrderedIndices) -> bool | None:
    content = peek(plan.files[indices.source.file], *indices.byte_span)
    return None if content is None else indices.accepts(content)


def _with_act_order(parameter: Parameter) -> Parameter:
    return replace(parameter, pieces=tuple(map(_apply_indices, parameter.pieces)))


def _apply_indices(piece: Piece) -> Piece:
    if not (piece.four_bit and piece.ordered and piece.ordered.source.dtype == "int32"):
        return piece  # The kernels take only int32, so the ranks refuse others that are shuffled.
    return replace(
        piece, four_bit=replace(piece.four_bit, indices=piece.ordered.source), ordered=None
    )
