"""Connects one model's engine to the rank's channels. The worker's loop calls it."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from msgspec.structs import replace

from launcher.ipc.channel import ModelChannel
from launcher.ipc.messages import RankConfig
from launcher.worker.loaded_model import LoadedModel
from server.core.config import MAX_IMAGE_TOKENS, PAGE_SIZE
from server.core.protocol import Abort, FlushCache, Output, Submit, step_results
from server.engine.batch import EncodeSlice, SchedulerOutput
from server.engine.core import EngineCore, Executor
from server.engine.inputs import NO_IMAGES
from server.engine.outputs import StepOutputs
from server.engine.runner import ForwardOutputs, ModelRunner
from server.engine.scheduler import Scheduler

if TYPE_CHECKING:
    from launcher.worker.prefixes.service import SavedPrefixes
    from server.engine.images import ImageEncoder

_IMAGES = "server.engine.images"


def make_core(
    loaded: LoadedModel, config: RankConfig, scheduler: Scheduler, executor: Executor
) -> EngineCore:
    run_ahead = loaded.runner.is_asynchronous
    if loaded.speculation is None or not config.draft_tokens:
        return EngineCore(scheduler, executor, run_ahead=run_ahead)
    return loaded.speculation.make_core(config, scheduler, executor, run_ahead=run_ahead)


class Stepper:
    """Only rank 0 schedules. The other ranks run the batches that it broadcasts, and read nothing.

    This is the core's `Executor`. The core outlives a release, and so holds no runner itself.
    """

    def __init__(
        self,
        rank: int,
        front: ModelChannel,
        followers: list[ModelChannel],
        prefixes: "SavedPrefixes | None" = None,
    ) -> None:
        self._rank, self._front, self._followers = rank, front, followers
        self._prefixes = prefixes
        self._loaded: LoadedModel | None = None
        self._core: EngineCore | None = None
        self._encoder: ImageEncoder | None = None
        self._has_launched = False  # since the last `finish_in_flight`

    @property
    def busy(self) -> bool:
        return self._core is not None and self._core.scheduler.has_work

    @property
    def has_requests(self) -> bool:
        """Unlike `busy`, this counts the requests that wait for a saved prefix."""
        return self.busy or (self._prefixes is not None and self._prefixes.num_held > 0)

    @property
    def kv_tokens(self) -> int | None:
        """The first load's pool size. Later loads reuse it, to keep the same context length."""
        return self._core.scheduler.pool.size * PAGE_SIZE if self._core else None

    def attach(self, loaded: LoadedModel, config: RankConfig) -> None:
        self._loaded = loaded
        if self._core is None:
            lora, images = loaded.runner.model.lora, None
            if (model := loaded.runner.model.config).vision:
                module, context = resolve_name(_IMAGES), loaded.allocation.context_length
                images = module.ImageScheduler(min(MAX_IMAGE_TOKENS, context))
                chunk_flops = config.chunked_prefill_size * model.flops_per_token / config.tp_size
                self._encoder = module.ImageEncoder(
                    loaded.runner.device, slice_flops=chunk_flops / 2
                )
            scheduler = Scheduler(
                loaded.allocation.kv_tokens // PAGE_SIZE,
                max_running_requests=config.max_running_requests,
                chunked_prefill_size=config.chunked_prefill_size,
                disable_chunked_prefill=config.disable_chunked_prefill,
                low_priority_first=config.low_priority_first,
                adapter_slots=lora.count if lora else 0,
                prefix_cache=config.prefix_cache,
                seed=config.seed,
                state_slots=loaded.state_slots,
                images=images,
            )
            self._core = make_core(loaded, config, scheduler, self)

    def open_prefixes(self, fingerprint: str) -> None:
        assert self._prefixes is not None and self._core is not None
        self._prefixes.open(fingerprint, self._runner, self._core.scheduler)

    def release(self) -> None:
        """Drop the model, and the prefixes that were cached in its KV pool."""
        self._loaded = None
        self.drop_caches()

    def drop_caches(self) -> None:
        """Forget the cached prefixes and images. Every rank calls this, while no sequence runs."""
        if self._core is not None:
            self._core.flush()
        if self._encoder is not None:
            self._encoder.clear()

    def handle(self, message: Submit | Abort | FlushCache | SchedulerOutput | EncodeSlice) -> None:
        planner = self._prefixes.planner if self._prefixes else None
        match message:
            case SchedulerOutput(for_draft=True):
                self.launch_draft(message)
            case SchedulerOutput(rows=[]):
                self.start_requests(message)
            case EncodeSlice():
                self.encode(message)
            case SchedulerOutput():
                self.sample(self.launch(message), {})
            case Submit() if planner:
                planner.submit(message)
            case Submit() if self._core:
                self._core.scheduler.submit(message)
            case Abort(id) if self._core:
                if planner:
                    planner.restorer.abort(id)
                self._core.scheduler.remove(id)
                self.publish([])
            case FlushCache() if self._core:
                self._core.flush()

    def step(self) -> None:
        """Run one engine step. Call this while `busy`."""
        assert self._core is not None
        self._deliver(self._core.step())

    def finish_in_flight(self) -> None:
        """Wait until no step is in flight. Call this before anything else touches the model.

        The device may still be running a request that the front has already seen stop.
        """
        if self._has_launched:
            assert self._core is not None
            self._deliver(self._core.finish())
            self._runner.device.synchronize()
            self._has_launched = False

    def publish(self, outputs: list[Output]) -> None:
        if self._rank == 0 and self._core is not None:
            stats = self._core.stats()
            if prefixes := self._prefixes:
                queued = stats.queued + prefixes.num_held
                stats = replace(stats, queued=queued, saved_prefixes=prefixes.stats())
            for result in step_results(outputs, stats):
                self._front.send(result)

    def launch(self, batch: SchedulerOutput) -> ForwardOutputs:
        self._broadcast(batch)
        return self._runner.launch(batch, self._encoder.features if self._encoder else NO_IMAGES)

    def start_requests(self, batch: SchedulerOutput) -> None:
        self._broadcast(batch)
        self._runner.start_requests(batch)

    def encode(self, work: EncodeSlice) -> bool:
        assert self._loaded and self._loaded.vision_tower and self._encoder
        self._broadcast(work)
        return self._encoder.run(self._loaded.vision_tower, work)

    def sample(self, outputs: ForwardOutputs, masks: Mapping[int, list[bytes]]) -> StepOutputs:
        return self._runner.sample(outputs, masks)

    def launch_draft(self, batch: SchedulerOutput) -> StepOutputs:
        self._broadcast(batch)
        return self._runner.launch_draft(batch)

    @property
    def _runner(self) -> ModelRunner:
        assert self._loaded is not None
        return self._loaded.runner

    def _broadcast(self, work: SchedulerOutput | EncodeSlice) -> None:
        for follower in self._followers:
            follower.send(work)
        self._has_launched = True

    def _deliver(self, outputs: list[Output] | None) -> None:
        if outputs is not None:
            assert self._loaded is not None
            self._loaded.mapped.check_unchanged()  # before any token of this step is sent
            self.publish(outputs)
