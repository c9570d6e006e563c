"""Makes the facts that show whether two nodes have the same checkpoint, and compares them.

The facts do not depend on where a node keeps its files, or on how they are sharded. Reading every
byte would double a start, so the weights are sampled. That is enough to tell two fine-tunes apart,
since training changes nearly all of a tensor. --verify-checksums is there for damage.
"""

import os
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct, msgpack
from msgspec.structs import asdict

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.plan import AdapterPlan, LoadPlan
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.checkpoint.weights import WeightSet
from launcher.cluster.interface import Facts
from launcher.tasks.progress import Progress
from server.layers.parameters import Source

_SAMPLE_BYTES = 1024
_MAX_TENSORS = 1024
_MAX_REMOTE_TENSORS = 32  # each sample is a request
_ADAPTER_SAMPLES = 256
# Every other field of a plan counts. A draft is its own checkpoint, or follows from the settings.
# A vision tower has no collectives, and its own stage compares its tensors.
_NOT_COMPARED = ("files", "format", "ranks", "stream", "draft", "tower")
_OWNERS = ("the checkpoint's", "the draft model's")


def describe_plan(weights: WeightSet) -> Facts:
    """Return all that the shapes of the collectives depend on. This reads no file."""
    facts: dict[str, str] = {}
    for checkpoint, whose in zip(weights.checkpoints, _OWNERS, strict=False):
        plan = checkpoint.plan
        assert plan is not None
        listing = [(name, source.dtype, source.shape) for name, source in _sources(plan).items()]
        facts |= _describe(plan, f"{whose} ")
        facts[f"{whose} weights"] = "dummy" if plan.format == "dummy" else "stored"
        facts[f"{whose} list of tensors"] = _digest([msgpack.encode(listing)])
    return facts


def sample_weights(weights: WeightSet, progress: Progress) -> Facts:
    """Hash samples of the tensors. A node that has yet to fetch the files samples fewer of them."""
    facts: dict[str, str] = {}
    for checkpoint, whose in zip(weights.checkpoints, _OWNERS, strict=False):
        facts |= _sample_checkpoint(checkpoint, whose, progress)
    return facts


def _sample_checkpoint(checkpoint: Checkpoint, whose: str, progress: Progress) -> Facts:
    facts: dict[str, str] = {}
    plan = checkpoint.plan
    assert plan is not None
    sources = _sources(plan)
    names = _thin_out([*sources], _MAX_TENSORS)
    if checkpoint.missing_bytes:
        names = _thin_out(names, _MAX_REMOTE_TENSORS)

    def sample(name: str) -> Facts:
        source = sources[name]
        first, last = source.byte_span((0, source.shape[0]))
        parts = [checkpoint.peek(plan.files[source.file], *span) for span in _spans(first, last, 3)]
        read = [part for part in parts if part is not None]
        return {f"{whose} tensor {name}": _digest(read)} if read else {}

    with as_launch_error():
        for sampled in map_threads(sample, names, IO_THREADS, progress):
            facts |= sampled
    return facts


def sample_adapter(plan: AdapterPlan) -> Facts:
    with as_launch_error(), open(plan.file.path, "rb", buffering=0) as file:
        spans = _spans(0, plan.file.size, _ADAPTER_SAMPLES)
        parts = [os.pread(file.fileno(), stop - start, start) for start, stop in spans]
    return {
        f"the adapter {plan.name}": _digest([msgpack.encode((plan.modules, plan.saved)), *parts])
    }


def describe_mismatch(
    node: str, ours: Facts, theirs: Facts, *, shared_only: bool = False
) -> str | None:
    """Return an error message if a follower's facts differ from the leader's.

    With `shared_only`, a fact that only one of them has is not a difference.
    """
    names = [name for name in ours if name in theirs] if shared_only else [*{**ours, **theirs}]
    if not (differing := [name for name in names if ours.get(name) != theirs.get(name)]):
        return None
    shown = "; ".join(
        f"{name} is {theirs.get(name, 'not given')} there, "
        f"and {ours.get(name, 'not given')} on node 0"
        for name in differing[:3]
    )
    more = f"; and {len(differing) - 3} more" if len(differing) > 3 else ""
    return (
        f"{node} does not match node 0: {shown}{more}. "
        "Give every node the same version, settings and files."
    )


def _sources(plan: LoadPlan) -> dict[str, Source]:
    """Return the stored tensors that the plan reads, by name."""
    pieces = (piece for rank in plan.ranks for parameter in rank for piece in parameter.pieces)
    sources = (source for piece in pieces for source in piece.sources)
    return {source.name: source for source in sources if source.file >= 0}


def _describe(struct: Struct, prefix: str) -> dict[str, str]:
    facts: dict[str, str] = {}
    for name, value in asdict(struct).items():
        if isinstance(struct, LoadPlan) and name in _NOT_COMPARED:
            continue
        if name == "config":
            facts |= _describe(value, prefix)
        else:
            facts[prefix + name] = repr(value)
    return facts


def _thin_out(names: list[str], limit: int) -> list[str]:
    """Pick evenly spaced names. The step is odd, so as not to pick the same one in each layer."""
    return names[:: -(-len(names) // limit) | 1]


def _spans(first: int, last: int, count: int) -> list[tuple[int, int]]:
    """Return the byte ranges of `count` samples, spread from the first byte to the last."""
    if (slack := last - first - _SAMPLE_BYTES) <= (count - 1) * _SAMPLE_BYTES:
        return [(first, last)]
    starts = (first + slack * index // (count - 1) for index in range(count))
    return [(start, start + _SAMPLE_BYTES) for start in starts]


def _digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"".join(parts), digest_size=8).hexdigest()
