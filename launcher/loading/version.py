"""One version of a model: its snapshot, and what this node has derived from that snapshot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import structs, to_builtins

from launcher.checkpoint.plan import LoadPlan
from launcher.checkpoint.snapshot import Snapshot
from launcher.cluster.interface import Facts
from launcher.ipc.messages import Allocation, Deferred, Footprint
from server.core.config import ModelConfig
from server.errors import LaunchError
from server.frontend.engine_client import EngineClient
from server.frontend.lifecycle import ServedModel, ServedVision, TowerStage
from server.frontend.text.vocabulary.proxy import TokenizerProxy

if TYPE_CHECKING:
    from launcher.checkpoint.streaming.stream import WeightStream
    from server.frontend.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: "Tokenizer"
    path: str  # for /model_info
    digest: str  # of the files that it was read from


@dataclass(eq=False)
class ModelVersion:
    """Invariant: the first four fields never change, and the others are computed from them.
    Other files always make another `ModelVersion`, so no two versions can be mixed."""

    snapshot: Snapshot
    name: str  # the `weight_version` in replies
    is_update: bool

    # Identifies weights that a trainer has sent. The snapshot's files then have older ones.
    sent_id: str | None = None
    mode: str = "overlap"
    # With plain reads nothing is mapped, so a file that is truncated gives an error and no SIGBUS,
    # and the files may be deleted once the weights are loaded.
    plain_reads: bool = False
    tokenizer: LoadedTokenizer | None = None
    inherited: LoadedTokenizer | None = None  # an earlier version's, until `tokenizer` is loaded
    inherited_preprocessor: Mapping[str, Any] | None = None  # for an update whose folder has none
    inherited_tower_error: str | None = None  # why the model that it updates has no vision tower
    samples: Facts | None = None  # of the weights, for comparing nodes
    footprint: Footprint | None = None
    allocation: Allocation | None = None  # at its last load
    deferred_work: Deferred | None = None  # that its last load has left for after ready
    stream: "WeightStream | None" = None  # while a download that the ranks read is open
    has_served: bool = False
    tower_is_due: bool = False  # the decoder has been written, and the vision tower has not

    @property
    def plan(self) -> LoadPlan:
        assert self.snapshot.weights.plan is not None
        return self.snapshot.weights.plan

    @property
    def proxy(self) -> TokenizerProxy | None:
        """The proxy of the child that has loaded the vocabulary, if one did."""
        backend: object = self.tokenizer.tokenizer.backend if self.tokenizer else None
        return backend if isinstance(backend, TokenizerProxy) else None

    @property
    def preprocessor(self) -> Mapping[str, Any]:
        """The image processor's keys. They are empty if no version has had any."""
        tower = self.snapshot.tower
        return (tower.preprocessor if tower else None) or self.inherited_preprocessor or {}

    def load_tokenizer(self, previous: "ModelVersion | None", use_proxy: bool = False) -> None:
        """Read the tokenizer, template and generation defaults, unless `previous` has the same.

        An update keeps each of those parts from `previous` if its own folder lacks that part.
        """
        snapshot, digest = self.snapshot, self.snapshot.tokenizer_digest()
        if self.is_update and previous and not (previous.tokenizer or self.inherited):
            try:
                previous.load_tokenizer(None)
            except LaunchError:  # An update with its own vocabulary can repair such a model.
                if not snapshot.has_tokenizer:
                    raise
        old = (previous.tokenizer if previous else None) or self.inherited
        if old and old.digest == digest:
            tokenizer = old.tokenizer
        else:
            inherited = old.tokenizer if old and self.is_update else None
            tokenizer = snapshot.load_tokenizer(inherited, use_proxy=use_proxy)
        path = snapshot.options.tokenizer_path or snapshot.options.model_path
        if old and self.is_update and not snapshot.has_tokenizer:
            path = old.path
        self.tokenizer, self.inherited = LoadedTokenizer(tokenizer, path, digest), None

    def inherit_vision(self, previous: "ModelVersion") -> None:
        """Keep the preprocessor config, which a trainer seldom saves, and any tower's fault."""
        self.inherited_preprocessor = previous.preprocessor
        if self.snapshot.options.language_model_only:
            self.inherited_tower_error = (
                previous.snapshot.tower_error or previous.inherited_tower_error
            )

    def release_downloads(self, *, keeps_files: bool = False) -> None:
        """Free the downloaded bytes that are held in memory. Another load fetches them again."""
        if self.stream is not None:
            self.stream.discard()
            self.stream = None
        if not keeps_files:
            self.snapshot.weights.release()

    def check_can_replace(self, serving: "ModelVersion") -> None:
        """Refuse this update unless its weights fit the storage and the graphs of `serving`."""
        plan = self.snapshot.weights.plan
        if serving.plan.tower and (error := self.snapshot.tower_error):
            raise LaunchError(f"The new vision tower cannot replace the old one. {error}")
        if plan is None:  # Only its tensors show whether a pickled model's head is tied.
            tied_head = serving.plan.config.tied_head
            self._check_config(structs.replace(self.snapshot.config, tied_head=tied_head), serving)
            return
        self._check_config(plan.config, serving)
        if plan.draft != serving.plan.draft:
            raise LaunchError("The draft model has changed its config. Start a new server.")

    def _check_config(self, config: ModelConfig, serving: "ModelVersion") -> None:
        old, new = structs.asdict(serving.plan.config), structs.asdict(config)
        if changes := [
            f"{key} is {new[key]}, not {old[key]}" for key in old if new[key] != old[key]
        ]:
            raise LaunchError(
                f"{self.snapshot.options.model_path} is another model: {'; '.join(changes)}. "
                "Start a new server for it."
            )

    def served_model(
        self, name: str, engine: EngineClient, tower: TowerStage | None
    ) -> ServedModel:
        """Return what requests bind to. Call it only when `verify` has passed for this version."""
        assert self.tokenizer is not None and self.allocation is not None
        plan, context_length = self.plan, self.allocation.context_length
        info = {
            "model_path": self.snapshot.options.model_path,
            "tokenizer_path": self.tokenizer.path,
            "served_model_name": name,
            "commit": self.snapshot.commit,
            "fingerprint": self.snapshot.fingerprint,
            "weight_version": self.name,
            "is_generation": plan.config.head == "tokens",
            "model_type": plan.config.model_type,
            "dtype": plan.dtype,
            "quantization": plan.quantization and plan.quantization.method,
            "load_format": plan.format,
            "dummy_weights": plan.format == "dummy",
            "context_length": context_length,
            "max_total_tokens": self.allocation.kv_tokens,
            "config": to_builtins(plan.config),
        }
        if self.sent_id is not None:
            info |= {"commit": None, "fingerprint": self.sent_id, "load_format": "memory"}
            info["dummy_weights"] = False
        vision = None
        if plan.config.vision and self.snapshot.tower and tower:
            vision = ServedVision(plan.config.vision, self.preprocessor, tower)
        vision_error = self.snapshot.tower_error
        if cause := self.inherited_tower_error:
            vision_error = f"{cause} Then restart the server, as an update cannot add a tower."
        return ServedModel(
            name,
            engine,
            self.tokenizer.tokenizer,
            plan.config.vocab_size,
            context_length,
            info,
            self.snapshot.task,
            plan.config.hidden_size,
            vision=vision,
            vision_error=vision_error,
        )
