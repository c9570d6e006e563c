"""The first start: runs every phase within --startup-timeout, and gives the model to serve."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import to_builtins

from launcher.ipc import messages as m
from launcher.ipc.ranks import Ranks
from launcher.loading.modes import check_memory, choose_mode
from launcher.loading.options import StartOptions
from launcher.loading.phases import FETCH, LOAD, CheckpointLoader
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.progress import Progress
from launcher.tasks.timeline import Deadline, Operation, Timeline
from server.errors import LaunchError
from server.frontend.lifecycle import ServedModel

if TYPE_CHECKING:
    from server.frontend.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Startup:
    def __init__(self, options: StartOptions, ranks: Ranks, timeline: Timeline) -> None:
        self.mode = options.load.mode  # replaced by the chosen one, if it is "auto"
        self.tokenizer: Tokenizer | None = None
        self.facts: dict[str, str] = {}  # what the ranks say of themselves, once imported
        self._options, self._ranks, self._timeline = options, ranks, timeline

    async def run(self, load: CheckpointLoader, front: list[Phase]) -> ServedModel:
        async with self.begin(front, load.resolve_phase()) as phases:
            await phases.finish("resolve")
            self.choose_mode(load)
            load.schedule(phases, FETCH + LOAD)
            phases.start(self.tokenizer_phase(load), ("resolve", "probes"))
        await self.finish(load)
        return self.served_model(load)

    @asynccontextmanager
    async def begin(self, front: list[Phase], *first: Phase) -> AsyncIterator[Orchestrator]:
        """`front` holds the HTTP side's phases, which run one after another."""
        spawned_at = round(self._ranks.spawned_at - self._timeline.origin, 4)
        async with self.phases(Operation.START) as phases:
            phases.start(Phase("import", "ranks", self._import, started_at=spawned_at))
            for phase in first:
                phases.start(phase)
            for phase in front:
                phases.start(phase, [earlier.name for earlier in front])
            yield phases

    async def finish(self, load: CheckpointLoader) -> None:
        await self.on_storage(load.checkpoint.make_current)
        context, most = load.allocation.context_length, load.plan.config.max_positions
        if load.source.context_length is None and context < most:
            logger.warning(
                "The context is %d tokens, not the model's %d: the KV pool holds no more",
                context,
                most,
            )

    def served_model(self, load: CheckpointLoader) -> ServedModel:
        """For a load whose `verify` has passed. The name and the tokenizer never change."""
        plan, first, name = load.plan, self._options.checkpoint, self._options.served_model_name
        context = load.allocation.context_length
        assert self.tokenizer is not None
        info = {
            "model_path": load.source.model_path,
            "tokenizer_path": first.tokenizer_path or first.model_path,
            "served_model_name": name,
            "commit": load.checkpoint.commit,
            "weight_version": load.weight_version,
            "is_generation": plan.config.head == "tokens",
            "model_type": plan.config.model_type,
            "dtype": plan.dtype,
            "quantization": plan.quantization and plan.quantization.method,
            "load_format": plan.format,
            "dummy_weights": plan.format == "dummy",
            "context_length": context,
            "max_total_tokens": load.allocation.kv_tokens,
            "config": to_builtins(plan.config),
        }
        return ServedModel(
            name,
            self._ranks.engine,
            self.tokenizer,
            plan.config.vocab_size,
            context,
            info,
            load.checkpoint.task,
            plan.config.hidden_size,
        )

    @asynccontextmanager
    async def phases(self, operation: Operation) -> AsyncIterator[Orchestrator]:
        """Waits on exit for the phases that the block started, within --startup-timeout."""
        async with Orchestrator(self._timeline, operation) as phases:
            phases.guard(self._enforce_timeout())
            yield phases
            await phases.finish()

    async def on_storage(self, work: Callable[[], None]) -> None:
        """Runs brief file work off the loop, with a time limit: a network mount can hang."""
        limit = self._options.stall_timeout
        try:
            await asyncio.wait_for(in_thread(work), limit)
        except TimeoutError:
            raise LaunchError(
                f"The checkpoint's storage gave no answer in {limit:g} s (--watchdog-timeout)."
            ) from None

    def tokenizer_phase(self, load: CheckpointLoader) -> Phase:
        async def run(_: Progress) -> None:
            self.tokenizer = await in_thread(load.checkpoint.load_tokenizer)

        return Phase("tokenizer", "front", run)

    def choose_mode(self, load: CheckpointLoader) -> None:
        """Once it is resolved. It refuses a model that cannot fit."""
        check_memory(load.options, load.checkpoint)
        self.mode, reason = choose_mode(load.options, load.checkpoint)
        logger.info("Mode: %s (%s)", self.mode, reason)
        if load.checkpoint.weights.format == "dummy":
            logger.warning("The weights are dummy ones: what this model says is noise")
        load.mode = self.mode

    async def _import(self, progress: Progress) -> None:
        done = await self._ranks.call(m.Start(self._options.ranks), progress)
        self.facts = done[0].facts
        for note in done[0].notes:
            logger.info("%s", note)
        for warning in done[0].warnings:
            logger.warning("%s", warning)

    async def _enforce_timeout(self) -> None:
        limit, began = self._options.timeout, self._timeline.now()
        while self._time_counted(began) < limit:
            await asyncio.sleep(0.25)
            self._timeline.check_progress(self._options.stall_timeout)
        activity = self._ranks.activity(self._ranks.slot)
        raise LaunchError(
            f"--startup-timeout ({limit:g} s) ran out during {activity}: {self._explain_delay()}"
        )

    def _explain_delay(self) -> str:
        return f"{self._ranks.describe_stall()}. Raise it if the storage is just slow."

    def _time_counted(self, began: float) -> float:
        now = self._timeline.now()
        exempt = sum(
            (span.end or now) - span.start - span.progress.idle_seconds
            for span in self._timeline.spans()
            if span.deadline is not Deadline.OPERATION
            and span.start is not None
            and span.start >= began
        )
        return now - began - exempt
