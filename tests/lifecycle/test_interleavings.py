"""Whatever happens to a server, each reply equals a fresh server's, or is a clear error.

Hypothesis chooses the actions, and sends requests just before each, so that they are in flight
during it. `Driver` performs the actions, and `ModelOracle` says which outcomes are allowed.
INTERLEAVINGS_SEED chooses other actions, and INTERLEAVINGS_EXAMPLES sets the long run's length.
"""

import os
import sys
from contextlib import closing

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.interleavings.catalog import (
    ADAPTERS,
    BAD_ADAPTERS,
    BAD_CHECKPOINTS,
    CHECKPOINTS,
    FILES,
    QUESTIONS,
    Catalog,
)
from tests.support.interleavings.driver import Driver, Layout
from tests.support.interleavings.oracle import Ask
from tests.support.serving import metric_value

SEED = int(os.environ.get("INTERLEAVINGS_SEED", "4"))  # With 4, the short run uses every rule.
LONG_EXAMPLES = int(os.environ.get("INTERLEAVINGS_EXAMPLES", "14"))
STEPS_PER_EXAMPLE = 10
LAYOUTS = {
    "one": Layout(("a",)),
    "idle": Layout(("a",), releases_idle=True),
    "several": Layout(("a", "b", "c"), releases_idle=True),
}

MODEL = st.runner().flatmap(lambda machine: st.sampled_from(machine.driver.layout.models))
ADAPTER_NAME = st.sampled_from(("x", "y"))
QUESTION = st.sampled_from(list(QUESTIONS))
ASK = st.builds(Ask, MODEL, st.sampled_from((None, "x", None, "x", "y")), QUESTION, st.booleans())
# The requests to send before an action, and the seconds by which they lead it.
TRAFFIC = st.tuples(st.lists(ASK, min_size=2, max_size=4), st.sampled_from((0.01, 0, 0.003, 0.04)))


class Interleavings(RuleBasedStateMachine):
    """All examples share one server, since a start costs more than an example does.

    No rule has a precondition, so the seed alone decides which rules run, and timing does not.
    """

    def __init__(self, driver, failures):
        if failures:  # Hypothesis replays a failed example, but the server has moved on.
            raise failures[0]
        super().__init__()
        self.driver, self.failures = driver, failures

    @rule(
        traffic=TRAFFIC,
        model=MODEL,
        checkpoint=st.sampled_from(CHECKPOINTS),
        is_named=st.booleans(),
        aborts=st.booleans(),
    )
    def update(self, traffic, model, checkpoint, is_named, aborts):
        self.driver.begin_step(*traffic)
        self.driver.update(model, checkpoint, is_named=is_named, aborts=aborts)

    @rule(traffic=TRAFFIC, model=MODEL, checkpoint=st.sampled_from(BAD_CHECKPOINTS))
    def update_badly(self, traffic, model, checkpoint):
        self.driver.begin_step(*traffic)
        self.driver.update(model, checkpoint)

    @rule(traffic=TRAFFIC, model=MODEL)
    def release_or_resume(self, traffic, model):
        self.driver.begin_step(*traffic)
        if self.driver.models[model].is_asleep:
            self.driver.resume(model)
        else:
            self.driver.release(model)

    @rule(traffic=TRAFFIC, model=MODEL)
    def repair(self, traffic, model):
        self.driver.begin_step(*traffic)
        self.driver.repair(model)

    @rule(
        traffic=TRAFFIC,
        model=MODEL,
        name=ADAPTER_NAME,
        adapter=st.sampled_from(ADAPTERS * 2 + BAD_ADAPTERS),
        afterwards=st.sampled_from(("keep", "delete", "replace")),
        unloads_first=st.booleans(),
    )
    def load_adapter(self, traffic, model, name, adapter, afterwards, unloads_first):
        self.driver.begin_step(*traffic)
        if unloads_first:
            self.driver.unload_adapter(model, name)
        self.driver.load_adapter(model, name, adapter, afterwards)

    @rule(traffic=TRAFFIC, model=MODEL, name=ADAPTER_NAME)
    def unload_adapter(self, traffic, model, name):
        self.driver.begin_step(*traffic)
        self.driver.unload_adapter(model, name)

    @rule(traffic=TRAFFIC)
    def go_idle(self, traffic):
        self.driver.begin_step(*traffic)
        self.driver.wait_until_idle()

    @rule(
        traffic=TRAFFIC,
        model=MODEL,
        checkpoint=st.sampled_from(CHECKPOINTS),
        in_place=st.booleans(),
        when_idle=st.booleans(),
    )
    def replace_files(self, traffic, model, checkpoint, in_place, when_idle):
        self.driver.begin_step(*traffic)
        if when_idle:
            self.driver.wait_until_idle()
        self.driver.replace_files(model, checkpoint, in_place=in_place)

    @rule(traffic=TRAFFIC, model=MODEL, file=st.sampled_from(FILES))
    def delete_file(self, traffic, model, file):
        self.driver.begin_step(*traffic)
        self.driver.delete_file(model, file)

    @rule(traffic=TRAFFIC, model=MODEL)
    def stop_grammar_process(self, traffic, model):
        self.driver.begin_step(*traffic)
        self.driver.stop_grammar_process(model)

    @rule(traffic=TRAFFIC, model=MODEL)
    def stop_prefetch_child(self, traffic, model):
        self.driver.begin_step(*traffic)
        self.driver.stop_prefetch_child(model)

    @invariant()
    def outcomes_are_allowed(self):
        self.driver.finish_step()

    def teardown(self):
        """Check the last replies, and that every model can serve again for the next example."""
        try:
            if isinstance(failure := sys.exception(), Exception):
                raise failure
            for model in self.driver.models:
                self.driver.repair(model)
            self.driver.wait_for_replies()
        except Exception as error:
            error.add_note(self.driver.report())
            self.failures.append(error)
            raise


@pytest.fixture(scope="module")
def catalog(tiny, tmp_path_factory):
    return Catalog(tiny, tmp_path_factory.mktemp("catalog"))


def run(layout, examples, catalog, tmp_path):
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=STEPS_PER_EXAMPLE,
        phases=[hypothesis.Phase.generate],  # Shrinking would need a new server for each try.
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    failures = []
    with closing(Driver(layout, catalog, tmp_path)) as driver:
        driver.server.wait_ready()
        factory = hypothesis.seed(SEED)(lambda: Interleavings(driver, failures))
        try:
            run_state_machine_as_test(factory, settings=settings)
        except hypothesis.errors.Flaky:
            if not failures:
                raise
            raise failures[0] from None
        finally:
            print(dict(driver.counts))
        if layout.has_draft:
            drafted = metric_value(driver.server, "draft_tokens_total")
            assert metric_value(driver.server, "draft_accepted_tokens_total") > drafted / 4
    assert driver.counts["exact replies"] > driver.counts["steps"] / 2


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "examples"), [pytest.param("one", 3, marks=pytest.mark.exhaustive), ("several", 6)]
)
def test_every_reply_is_exact_or_a_clear_error(name, examples, catalog, tmp_path):
    run(LAYOUTS[name], examples, catalog, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.timeout(0)  # The length is a setting, and every wait has its own deadline.
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_long_run_with_two_ranks_and_a_draft_model(name, catalog, tmp_path):
    layout = LAYOUTS[name]._replace(tp_size=2, has_draft=True)
    run(layout, LONG_EXAMPLES, catalog, tmp_path)
