"""What makes two nodes' checkpoints the same one, wherever each keeps it and however it is sharded.

Reading every byte would double a start, so the weights are sampled. Training changes nearly all
of a tensor that it touches, and --verify-checksums is there for damage.
"""

import os
from collections.abc import Iterable
from hashlib import blake2b

from msgspec import Struct, msgpack
from msgspec.structs import asdict

from launcher.checkpoint.checkpoint import Checkpoint, as_launch_error
from launcher.checkpoint.plan import DRAFT_MODEL, AdapterPlan, LoadPlan
from launcher.checkpoint.snapshot import Snapshot
from launcher.checkpoint.threads import IO_THREADS, map_threads
from launcher.nodes.messages import Facts
from launcher.tasks.progress import Progress
from server.layers.parameters import Source

_SAMPLE_BYTES = 1024
_MOST_TENSORS = 1024
_MOST_REMOTE_TENSORS = 32  # each sample is a request
_ADAPTER_SAMPLES = 256
# Every other field of a plan counts. A draft is its own checkpoint, or follows from the settings.
_NOT_COMPARED = ("files", "format", "ranks", "stream", "draft")
_OWNERS = ("the checkpoint's", "the draft model's")


def outline(snapshot: Snapshot) -> Facts:
    parts = map(_outline, snapshot.weights.checkpoints, _OWNERS)
    return {name: value for part in parts for name, value in part.items()}


def sample_weights(snapshot: Snapshot, progress: Progress) -> Facts:
    facts: Facts = {}
    for checkpoint, whose in zip(snapshot.weights.checkpoints, _OWNERS, strict=False):
        facts |= _sample_weights(checkpoint, progress, whose)
    return facts


def _outline(checkpoint: Checkpoint, whose: str) -> Facts:
    """All that the collectives' shapes depend on. It reads no file."""
    plan = checkpoint.plan
    assert plan is not None
    listing = [(name, each.dtype, each.shape) for name, each in _sources(plan).items()]
    return _describe(plan, f"{whose} ") | {
        f"{whose} weights": "dummy" if plan.format == "dummy" else "stored",
        f"{whose} list of tensors": _digest([msgpack.encode(listing)]),
    }


def _sample_weights(checkpoint: Checkpoint, progress: Progress, whose: str) -> Facts:
    """Blocks. A node that has yet to fetch the files samples only some of the same tensors."""
    facts: Facts = {}
    plan = checkpoint.plan
    assert plan is not None
    sources = _sources(plan)
    names = _thinned([*sources], _MOST_TENSORS)
    if checkpoint.missing_bytes:
        names = _thinned(names, _MOST_REMOTE_TENSORS)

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
    return {f"the adapter {plan.name}": _digest([msgpack.encode(plan.modules), *parts])}


def mismatch(node: str, ours: Facts, theirs: Facts, *, in_both: bool = True) -> str | None:
    """For node 0 to say. Unless `in_both`, a fact that one side lacks is a difference."""
    names = [name for name in ours | theirs if not in_both or (name in ours and name in theirs)]
    if not (differing := [name for name in names if ours.get(name) != theirs.get(name)]):
        return None
    shown = "; ".join(
        f"{name} is {theirs.get(name, 'not given')} there, "
        f"and {ours.get(name, 'not given')} on node 0"
        for name in differing[:3]
    )
    more = f"; and {len(differing) - 3} more" * (len(differing) > 3)
    return (
        f"{node} does not match node 0: {shown}{more}. "
        "Give every node the same version, settings and files."
    )


def _sources(plan: LoadPlan) -> dict[str, Source]:
    """By their stored names, without a separate draft model's."""
    own = (each for rank in plan.ranks for each in rank if not each.name.startswith(DRAFT_MODEL))
    sources = (source for each in own for piece in each.pieces for source in piece.sources)
    return {source.name: source for source in sources if source.file >= 0}


def _describe(struct: Struct, prefix: str) -> Facts:
    facts: Facts = {}
    for name, value in asdict(struct).items():
        if isinstance(struct, LoadPlan) and name in _NOT_COMPARED:
            continue
        if name == "config":
            facts |= _describe(value, prefix)
        else:
            facts[prefix + name] = repr(value)
    return facts


def _thinned(names: list[str], most: int) -> list[str]:
    """Evenly spaced. The step is odd, so that it does not keep meeting one tensor of each layer."""
    return names[:: -(-len(names) // most) | 1]


def _spans(first: int, last: int, count: int) -> list[tuple[int, int]]:
    """Samples from the first byte to the last."""
    if (room := last - first - _SAMPLE_BYTES) <= (count - 1) * _SAMPLE_BYTES:
        return [(first, last)]
    starts = (first + room * place // (count - 1) for place in range(count))
    return [(start, start + _SAMPLE_BYTES) for start in starts]


def _digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"".join(parts), digest_size=8).hexdigest()
