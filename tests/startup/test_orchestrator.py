import asyncio
from graphlib import TopologicalSorter

import pytest

from launcher.loading import graphs
from launcher.tasks.orchestrator import Orchestrator, Phase, in_thread
from launcher.tasks.timeline import Operation, Timeline


def run_graph(timeline, graph, *batches):
    """Start each batch of phases a moment after the one before."""

    async def run():
        async with Orchestrator(timeline, Operation.START, graph) as orchestrator:
            for phases in batches:
                orchestrator.start(phases)
                await asyncio.sleep(0.01)

    asyncio.run(run())


def states(timeline):
    return {span.name: span.state for span in timeline.spans()}


async def forever(progress):
    await asyncio.Event().wait()


BRIEF = Phase("io", lambda _: asyncio.sleep(0.01))


def test_independent_phases_overlap_and_dependent_ones_wait():
    timeline, met = Timeline(), asyncio.Barrier(2)

    async def slower(progress):
        await met.wait()
        await asyncio.sleep(0.01)

    graph = {"a": (), "b": (), "extra": (), "skipped": (), "c": ("a", "b", "skipped")}
    phases = {"a": Phase("io", lambda _: met.wait()), "b": Phase("io", slower), "c": BRIEF}
    extra = Phase("io", forever, optional=True)
    run_graph(timeline, graph, phases | {"extra": extra, "skipped": None})
    assert states(timeline) == {"a": "done", "b": "done", "extra": "cancelled", "c": "done"}
    assert [span.name for span in timeline.critical_path()] == ["b", "c"]


def test_a_dependency_that_is_started_later_is_waited_for():
    timeline = Timeline()
    run_graph(timeline, {"first": (), "second": ("first",)}, {"second": BRIEF}, {"first": BRIEF})
    second, first = timeline.spans()
    assert first.end <= second.start


@pytest.mark.parametrize(
    ("graph", "phases", "error"),
    [
        ({"a": ("typo",)}, {"a": BRIEF}, "typo"),
        ({"a": ()}, {"a": BRIEF, "typo": BRIEF}, "typo"),
        ({"a": ()}, {"a": BRIEF, "typo": None}, "typo"),
        ({"a": (), "forgotten": ()}, {"a": BRIEF}, "forgotten"),
    ],
)
def test_an_unknown_or_forgotten_phase_is_an_error(graph, phases, error):
    with pytest.raises((KeyError, RuntimeError), match=error):
        run_graph(Timeline(), graph, phases)


@pytest.mark.parametrize("operation", Operation)
@pytest.mark.parametrize("edges", [*graphs.MODE_EDGES.values(), graphs.LATE_NODE_EDGES])
def test_every_operation_has_a_graph_that_can_finish(operation, edges):
    graph = {**graphs.SERVER, **graphs.GRAPHS[operation]}
    for extra in (edges, graphs.SHARED_RANK_EDGES) if "capture" in graph else ():
        graph |= {name: graph[name] + dependencies for name, dependencies in extra.items()}
    assert {*TopologicalSorter(graph).static_order()} == graph.keys()


def test_a_failure_cancels_the_rest_and_reaches_their_threads():
    timeline = Timeline()

    async def fail(progress):
        raise KeyError("the cause")

    thread = Phase("io", lambda progress: in_thread(progress.cancelled.wait))
    phases = {"thread": thread, "fails": Phase("io", fail), "later": Phase("io", forever)}
    with pytest.raises(KeyError, match="the cause"):
        run_graph(timeline, {"thread": (), "fails": (), "later": ("fails",)}, phases)
    assert states(timeline) == {"thread": "cancelled", "fails": "failed", "later": "cancelled"}
    assert timeline.spans()[0].progress.cancelled.is_set()


def test_an_optional_phase_that_fails_only_warns(caplog):
    timeline = Timeline()

    async def fail(progress):
        raise OSError("the disk hiccuped")

    phases = {"extra": Phase("io", fail, optional=True), "needed": BRIEF}
    run_graph(timeline, {"extra": (), "needed": ("extra",)}, phases)
    assert states(timeline) == {"extra": "failed", "needed": "done"}
    assert "the disk hiccuped" in caplog.text
