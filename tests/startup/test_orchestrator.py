import asyncio

import pytest

from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.timeline import Timeline


def states(timeline):
    return {span.name: span.state for span in timeline.spans()}


async def forever(progress):
    await asyncio.Event().wait()


def test_independent_phases_overlap_and_dependent_ones_wait():
    timeline, met = Timeline(), asyncio.Barrier(2)

    async def slower(progress):
        await met.wait()
        await asyncio.sleep(0.01)

    async def run():
        async with Orchestrator(timeline) as phases:
            phases.start(Phase("a", "io", lambda _: met.wait()))
            phases.start(Phase("b", "io", slower))
            phases.start(Phase("extra", "io", forever, optional=True))
            phases.start(Phase("c", "io", lambda _: asyncio.sleep(0.01)), ["a", "b", "absent"])
            await phases.finish()

    asyncio.run(run())
    assert states(timeline) == {"a": "done", "b": "done", "extra": "cancelled", "c": "done"}
    assert [span.name for span in timeline.critical_path()] == ["b", "c"]


def test_a_failure_cancels_the_rest_and_reaches_their_threads():
    timeline = Timeline()

    async def fail(progress):
        raise KeyError("the cause")

    async def run():
        async with Orchestrator(timeline) as phases:
            phases.start(Phase("thread", "io", lambda p: in_thread(p.cancelled.wait)))
            phases.start(Phase("fails", "io", fail))
            phases.start(Phase("later", "io", forever), ["fails"])
            await phases.finish("thread")

    with pytest.raises(KeyError, match="the cause"):
        asyncio.run(run())
    assert states(timeline) == {"thread": "cancelled", "fails": "failed", "later": "cancelled"}
    assert timeline.spans()[0].progress.cancelled.is_set()


def test_an_optional_phase_that_fails_only_warns(caplog):
    timeline = Timeline()

    async def fail(progress):
        raise OSError("the disk hiccuped")

    async def run():
        async with Orchestrator(timeline) as phases:
            phases.start(Phase("extra", "io", fail, optional=True))
            phases.start(Phase("needed", "io", lambda _: asyncio.sleep(0.01)))
            await phases.finish()

    asyncio.run(run())
    assert states(timeline) == {"extra": "failed", "needed": "done"}
    assert "the disk hiccuped" in caplog.text
