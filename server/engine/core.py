"""The engine's step: schedule, launch, finish."""

from collections.abc import Callable
from typing import Protocol

from server.core.protocol import EngineStats, Output
from server.engine.batch import RowResult, SchedulerOutput
from server.engine.sampling.masks import MaskClient
from server.engine.scheduler import Scheduler
from server.engine.sequence import Sequence

Launched = Callable[[], list[RowResult]]  # waits for a step, and gives its results
# Waits for the tokens that grammars allow, one bit for each, and gives them by request index: a
# mask for each of its rows in turn, but for those of a draft that the grammar has cut.
Masks = Callable[[], dict[int, list[bytes]]]


class Launch(Protocol):
    def __call__(self, batch: SchedulerOutput, masks: Masks | None = None, /) -> Launched:
        """It calls `masks` once, after it has launched the model and before the sampler."""


class EngineCore:
    def __init__(self, scheduler: Scheduler, launch: Launch, *, run_ahead: bool) -> None:
        """With `run_ahead`, a step is launched before the last one's tokens are read."""
        self.scheduler = scheduler
        self._launch, self._run_ahead = launch, run_ahead
        self._launched: list[Launched] = []
        self._masks = MaskClient()

    def stats(self) -> EngineStats:
        return self.scheduler.stats()

    def flush(self) -> None:
        """Forgets every cached prefix."""
        self.scheduler.flush()

    def step(self) -> list[Output] | None:
        """The outputs of the step that this call finished, or None if it only launched one."""
        if (batch := self.scheduler.schedule()) is not None:
            if constrained := self.scheduler.constrained():
                return self._step_with_masks(batch, constrained)
            self._launched.append(self._launch(batch))
            if self._run_ahead and len(self._launched) == 1:
                return None
        return self.finish()

    def finish(self) -> list[Output] | None:
        """The outputs of the step in flight, or None if there is none."""
        return self.scheduler.finish(self._launched.pop(0)()) if self._launched else None

    def _step_with_masks(
        self, batch: SchedulerOutput, constrained: list[Sequence]
    ) -> list[Output] | None:
        """A mask follows from the last token, but only the sampler needs it.

        So the model is launched ahead as ever, and the step before is finished while it runs.
        """
        scheduler, outputs = self.scheduler, list[Output]()
        is_ahead = bool(self._launched)

        def ask() -> None:
            self._masks.ask(
                [*filter(scheduler.is_running, constrained)], scheduler.take_ended_matches()
            )

        def masks() -> dict[int, list[bytes]]:
            if is_ahead:
                outputs.extend(self.finish() or ())
                ask()
            by_id, failures = self._masks.collect()
            for failure in failures:
                scheduler.remove(failure.id)
            outputs.extend(failures)
            found = {s: by_id[s.request.id] for s in constrained if s.request.id in by_id}
            for sequence, own in found.items():
                del sequence.draft[len(own) - 1 :]
            return {sequence.index: own for sequence, own in found.items()}

        if not is_ahead:
            ask()
        launched = self._launch(batch, masks)
        self._launched.append(launched)
        if not self._run_ahead:
            outputs += self.finish() or ()
        return outputs
