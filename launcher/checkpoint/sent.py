"""Plans tensors that a trainer sends from memory, as one more source for a model's load plan."""

from collections import defaultdict
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from msgspec.structs import replace

from launcher.checkpoint.formats.names import TensorNames, is_in_tower
from launcher.checkpoint.plan import IN_MEMORY, LoadPlan
from launcher.checkpoint.planner import specs_by_rank
from launcher.checkpoint.snapshot import Snapshot
from server.core.buffer import row_major
from server.errors import LaunchError
from server.frontend.training import SentTensor
from server.layers.parameters import Parameter, ParameterSpec, Source
from server.layers.quantization.registry import quant_method
from server.models.spec import EMBEDDING, HEAD, MTP

_VISION_PARAMETERS = "server.models.vision:vision_parameters"


class PieceId(NamedTuple):
    """Identifies one piece of a parameter, by indices that are the same on every rank."""

    parameter: int
    piece: int


class SentPlan(NamedTuple):
    plan: LoadPlan  # only the parameters that change; only their `IN_MEMORY` pieces are written
    pieces: set[PieceId]
    tower_pieces: set[PieceId]


class _SentTensors:
    """Implements `StoredTensors` for one call's tensors, by their canonical names."""

    config_name, interleaved = "the model", 0

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.taken: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.sources

    def where(self, name: str) -> str:
        return self.sources[name].name

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Source:
        if (source := self.sources.get(name)) is None:
            raise LaunchError(f"{name} must come in the same call as its quantized weight.")
        if shape is not None and source.shape != shape:
            raise LaunchError(
                f"{source.name} has the shape {list(source.shape)}, but the model needs "
                f"{list(shape)}. Send whole tensors, and not one rank's shards."
            )
        self.taken.add(name)
        return source


class SentPlanner:
    """Plans each call. It indexes the model only once, since a step may have hundreds of calls."""

    def __init__(self, snapshot: Snapshot) -> None:
        base = snapshot.weights.plan
        assert base is not None
        mtp = base.draft if base.draft and base.draft.is_mtp else None
        specs = list(specs_by_rank(base.config, mtp, len(base.ranks), EMBEDDING))
        names = TensorNames(draft=snapshot.options.draft_model_idx)
        # Some tied models also store the head, but their trainers send only the embedding.
        is_tied = snapshot.weights.checkpoints[0].stored.model.tied_head
        self._decoder = _StagePlanner(base, specs, names, is_tied and not base.config.tied_head)
        # Text needs none of the vision tower, and a trainer that has frozen it sends none.
        self.required = self._decoder.required
        self._tower, self.tower_size = None, 0  # in pieces
        if base.tower is not None:
            specs = [list(resolve_name(_VISION_PARAMETERS)(base.config))] * len(base.ranks)
            self._tower = _StagePlanner(base.tower, specs, TensorNames(tower=True), False)
            self.tower_size = len(self._tower.required)

    def plan(self, tensors: Sequence[SentTensor]) -> SentPlan:
        """Plan one call, or raise `LaunchError` if any of its tensors does not fit the model."""
        tower, tower_pieces = None, set[PieceId]()
        if self._tower and (visual := [tensor for tensor in tensors if is_in_tower(tensor.name)]):
            tower, tower_pieces = self._tower.plan(visual)
        plan, pieces = self._decoder.plan(tensors)
        return SentPlan(replace(plan, tower=tower), pieces, tower_pieces)


class _StagePlanner:
    """Plans the tensors of the decoder, or those of the vision tower."""

    def __init__(
        self,
        base: LoadPlan,
        specs: list[list[ParameterSpec]],
        names: TensorNames,
        head_follows_embedding: bool,
    ) -> None:
        self._base, self._specs, self._names = base, specs, names
        self._head_follows_embedding = head_follows_embedding
        self._parameters = [{p.name: p for p in parameters} for parameters in base.ranks]
        self._method = quant_method(base.quantization)
        self._pieces_of = defaultdict[str, list[PieceId]](list)
        # The pieces that the model needs to serve, each with its tensor's name in a checkpoint.
        # A trainer need not send an MTP layer, which only drafts.
        self.required: dict[PieceId, str] = {}
        for number, spec in enumerate(self._specs[0]):
            for parts in (spec.parts, spec.fused):
                for index, part in enumerate(parts):
                    self._pieces_of[part.name].append(PieceId(number, index))
                    if not part.name.startswith(MTP):
                        name = self._names.stored(part.name)
                        self.required.setdefault(PieceId(number, index), name)

    def plan(self, tensors: Sequence[SentTensor]) -> tuple[LoadPlan, set[PieceId]]:
        sent = self._index(tensors)
        pieces = [piece for name in sent.sources for piece in self._pieces_of.get(name, ())]
        if len(set(pieces)) < len(pieces):
            raise LaunchError("A layer's experts came both in one tensor and one by one.")
        changed = sorted({piece.parameter for piece in pieces})
        ranks = tuple(
            tuple(self._plan_parameter(specs[number], old, sent) for number in changed)
            for specs, old in zip(self._specs, self._parameters, strict=True)
        )
        for name in sent.sources.keys() - sent.taken:
            raise LaunchError(
                f"The model has no place for {sent.where(name)}. Use the checkpoint's tensor "
                "names, merge any adapter, and send a scale in the same call as its weight."
            )
        self._head_follows_embedding &= not any(self._canonical(t.name) == HEAD for t in tensors)
        return replace(self._base, files=(), ranks=ranks, stream=None), set(pieces)

    def _canonical(self, name: str) -> str:
        return self._method.canonical(self._names.canonical(name))

    def _index(self, tensors: Sequence[SentTensor]) -> _SentTensors:
        sent = _SentTensors()
        for tensor in tensors:
            name, shape = self._canonical(tensor.name), tensor.shape or (1,)
            if name in sent.sources:
                raise LaunchError(f"{tensor.name} is given twice.")
            is_unused = self._names.why_unused(tensor.name) or self._method.why_unused(name)
            if not is_unused and (name != HEAD or name in self._pieces_of):
                source = Source(tensor.name, IN_MEMORY, tensor.dtype, shape, 0, row_major(shape))
                sent.sources[name] = source
        if self._head_follows_embedding and sent.has(EMBEDDING):
            sent.sources.setdefault(HEAD, sent.sources[EMBEDDING])
        return sent

    def _plan_parameter(
        self, spec: ParameterSpec, parameters: dict[str, Parameter], sent: _SentTensors
    ) -> Parameter:
        old = parameters[spec.name]
        parts = spec.fused if spec.fused and sent.has(spec.fused[0].name) else spec.parts
        pieces = (
            self._method.plan_piece(part, sent) if sent.has(part.name) else piece
            for part, piece in zip(parts, old.pieces, strict=True)
        )
        return replace(old, pieces=tuple(pieces))
