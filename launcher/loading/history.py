"""Decides which version of a model is current, and makes and names new ones, for `ModelLoader`."""

import dataclasses
import logging
import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.checkpoint.resolve import resolve
from launcher.cluster.interface import Work
from launcher.loading.modes import check_memory, choose_mode
from launcher.loading.options import ModelOptions
from launcher.loading.version import ModelVersion
from launcher.tasks.orchestrator import in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Operation

if TYPE_CHECKING:
    from launcher.loading.adapters import AdapterLoader

logger = logging.getLogger(__name__)


class VersionHistory:
    """Invariant: `current` is what the ranks hold, or what the next load will put there. Only
    `accept_update` replaces it while the ranks hold the model."""

    def __init__(self, options: ModelOptions, adapters: "AdapterLoader | None") -> None:
        self.current: ModelVersion | None = None  # None until the model is first resolved
        self.candidate: ModelVersion | None = None  # an update that has passed its check
        self.accepted_updates = 0
        self.must_resolve = False  # the last load failed, and its fix may have changed any file
        self.mode = options.load.mode  # replaced by the chosen mode, if it is "auto"
        self._options, self._adapters = options, adapters
        self._last_number = 0
        self._candidate_is_repair = False

    @property
    def resolved(self) -> ModelVersion:
        """The current version, of a model that is known to have one."""
        assert self.current is not None
        return self.current

    def accept_update(self) -> None:
        assert self.candidate is not None
        self._make_current(self.candidate)
        # A repair may be another model, for which the memory and the adapters must be checked.
        self.candidate, self.must_resolve = None, self._candidate_is_repair
        self.accepted_updates += 1

    def accept_sent_weights(self, name: str | None) -> None:
        """Make a version whose weights are a trainer's, and whose other parts stay the same."""
        name, sent_id = name or str(self._last_number + 1), os.urandom(16).hex()
        version = dataclasses.replace(self.resolved, name=name, is_update=True, sent_id=sent_id)
        self._make_current(version)

    def discard_update(self) -> None:
        if self.candidate is not None:
            self.candidate.release_downloads()
            self.candidate = None

    async def resolve(self, work: Work, _: Progress) -> ModelVersion:
        """Make a new version. This is the `resolve` phase."""
        is_update = work.operation is Operation.CHECK_UPDATE
        return await (self._resolve_update(work) if is_update else self._resolve_current())

    async def _resolve_current(self) -> ModelVersion:
        """Resolve the model's path as it is now, and make that the current version."""
        old, options = self.current, self._options.load
        source = old.snapshot.options if old else self._options.checkpoint
        snapshot = await in_thread(resolve, source)
        check_memory(options, snapshot)
        name = self._name_after(old, snapshot.fingerprint)
        if old and old.is_update:
            version = ModelVersion(snapshot, name, is_update=True, plain_reads=True)
            version.inherited = old.tokenizer or old.inherited
            version.inherit_vision(old)
        else:
            version = ModelVersion(snapshot, name, is_update=False)
            version.mode, reason = choose_mode(options, snapshot.weights)
            self.mode = version.mode
            logger.info("Mode: %s (%s)", version.mode, reason)
        if snapshot.weights.format == "dummy":
            logger.warning("The weights are dummy ones: what this model says is noise")
        if self._adapters:
            await self._adapters.resolve(snapshot)
        if old and old.snapshot.fingerprint == snapshot.fingerprint:
            version.has_served = old.has_served
        self._make_current(version)
        return version

    async def _resolve_update(self, work: Work) -> ModelVersion:
        serving = None if work.is_repair else self.resolved
        source = replace(  # the server's options, without those that describe the old files
            self._options.checkpoint,
            model_path=work.model_path,
            revision=None,
            load_format="auto",
            dtype=serving.plan.dtype if serving else self._options.checkpoint.dtype,
            refresh=True,
            previous_task=serving.snapshot.task if serving else None,
        )
        if serving is not None and serving.plan.tower is None:  # No memory is reserved for one.
            source = replace(source, language_model_only=True)
        if serving is not None:  # A failed update is undone from these files.
            await in_thread(serving.snapshot.weights.keep_cached)
        snapshot = await in_thread(resolve, source)
        name = work.weight_version or str(self._last_number + 1)
        # A trainer may overwrite an update's files, so they are never mapped.
        update = ModelVersion(snapshot, name, is_update=True, plain_reads=True)
        self._candidate_is_repair = serving is None
        if serving is not None:
            update.check_can_replace(serving)
            update.inherit_vision(serving)
            if work.is_loaded:  # It will be written into the same storage.
                update.allocation, update.footprint = serving.allocation, serving.footprint
        return update

    def _name_after(self, old: ModelVersion | None, fingerprint: str) -> str:
        """Name a version. Changed files never reuse a name that a client may have seen."""
        if old is None:
            return "0"
        is_known = old.has_served or old.is_update
        has_changed = fingerprint != old.snapshot.fingerprint
        return str(self._last_number + 1) if is_known and has_changed else old.name

    def _make_current(self, version: ModelVersion) -> None:
        self.current, self.must_resolve = version, False
        if version.name.isdecimal():
            self._last_number = int(version.name)
