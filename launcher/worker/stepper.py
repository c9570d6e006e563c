"""A rank's part in generation: requests in, steps through the model, tokens out."""

from launcher.ipc.channel import SlotChannel
from launcher.ipc.messages import RankConfig
from launcher.worker.loaded_model import LoadedModel
from server.core.config import PAGE_SIZE
from server.core.protocol import Abort, FlushCache, Output, StepResult, Submit
from server.engine.batch import SchedulerOutput
from server.engine.core import EngineCore, Launch, Launched, Masks
from server.engine.scheduler import Scheduler


def make_core(
    loaded: LoadedModel, config: RankConfig, scheduler: Scheduler, launch: Launch
) -> EngineCore:
    run_ahead, most = loaded.runner.is_asynchronous, config.draft_tokens
    if not most:
        return EngineCore(scheduler, launch, run_ahead=run_ahead)
    from server.engine.speculation.core import Drafter, SpeculativeCore

    drafter: Drafter
    if loaded.draft is None:
        from server.engine.speculation.ngram import NgramDrafter

        drafter = NgramDrafter(most)
    else:
        from server.engine.speculation.model import ModelDrafter

        drafter = ModelDrafter(
            loaded.draft, launch, max_tokens=most, chunked_prefill_size=config.chunked_prefill_size
        )
    max_rows = config.cuda_graph_max_bs or config.max_running_requests + most
    return SpeculativeCore(scheduler, launch, drafter, run_ahead=run_ahead, max_rows=max_rows)


class Stepper:
    """Only rank 0 schedules. The others launch the batches that it sends them, and read nothing."""

    def __init__(self, rank: int, front: SlotChannel, followers: list[SlotChannel]) -> None:
        self._rank, self._front, self._followers = rank, front, followers
        self._loaded: LoadedModel | None = None
        self._core: EngineCore | None = None
        self._has_launched = False  # since the last `finish_in_flight`

    @property
    def busy(self) -> bool:
        return self._core is not None and self._core.scheduler.has_work

    @property
    def kv_tokens(self) -> int | None:
        """The first model's pool size, which later ones keep so that the context length holds."""
        return self._core.scheduler.pool.size * PAGE_SIZE if self._core else None

    def attach(self, loaded: LoadedModel, config: RankConfig) -> None:
        self._loaded = loaded
        if self._core is None:
            lora = loaded.runner.model.lora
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
            )
            self._core = make_core(loaded, config, scheduler, self._launch)

    def release(self) -> None:
        """Lets go of the model, and of the prefixes that were cached in its pool."""
        self._loaded = None
        if self._core is not None:
            self._core.flush()

    def handle(self, message: Submit | Abort | FlushCache | SchedulerOutput) -> None:
        match message, self._core and self._core.scheduler:
            case SchedulerOutput(), _:
                self._launch(message)
            case Submit(), Scheduler() as scheduler:
                scheduler.submit(message)
            case Abort(id), Scheduler() as scheduler:
                scheduler.remove(id)
                self.publish([])
            case FlushCache(), _ if self._core is not None:
                self._core.flush()

    def step(self) -> None:
        """Call it while `busy`."""
        assert self._core is not None
        self._deliver(self._core.step())

    def finish_in_flight(self) -> None:
        """Leaves no step in flight. Call it before anything else touches the model.

        The front may see no request running while the device is still at work on one that stopped.
        """
        if self._has_launched:
            assert self._core is not None and self._loaded is not None
            self._deliver(self._core.finish())
            self._loaded.runner.synchronize()
            self._has_launched = False

    def publish(self, outputs: list[Output]) -> None:
        if self._rank == 0 and self._core is not None:
            self._front.send(StepResult(outputs, self._core.stats()))

    def _deliver(self, outputs: list[Output] | None) -> None:
        if outputs is not None:
            assert self._loaded is not None
            self._loaded.mapped.check_unchanged()  # before any token of this step leaves
            self.publish(outputs)

    def _launch(self, batch: SchedulerOutput, masks: Masks | None = None) -> Launched:
        assert self._loaded is not None
        for follower in self._followers:
            follower.send(batch)
        self._has_launched = True
        return self._loaded.runner.launch(batch, masks)
