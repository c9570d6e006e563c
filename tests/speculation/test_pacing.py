"""How much is drafted, on a made-up machine whose clock is the test's."""

import random
from types import SimpleNamespace

import pytest

from server.engine.batch import IN_FLIGHT, RowResult
from server.engine.scheduler import Scheduler
from server.engine.speculation.core import SpeculativeCore
from server.engine.speculation.model import DraftModel, ModelDrafter
from server.engine.speculation.ngram import NgramDrafter
from tests.support import engine
from tests.support.engine import run

PROMPT = list(range(100))


class Machine:
    """A step reads the weights, or computes its rows, whichever takes longer. Both are noisy."""

    def __init__(self, text, *, right=0.0, share=0.0, free_rows=4):
        self.text, self.right, self.share, self.free_rows = text, right, share, free_rows
        self.now, self.random = 0.0, random.Random(0)

    def launch(self, batch):
        size = sum(len(row.tokens) for row in batch.rows)
        seconds = (self.free_rows**2 + size**2) ** 0.5 * self.random.uniform(0.9, 1.1)
        self.now += seconds * (self.share if batch.for_draft else 1)
        results = []
        for row in batch.rows:
            token = self.text(row.request_index, row.position + len(row.tokens))
            is_wrong = batch.for_draft and self.random.random() > self.right
            if row.samples or not batch.for_draft:
                results.append(RowResult(token=token + is_wrong))
            assert batch.for_draft or row.tokens != [IN_FLIGHT]
        return SimpleNamespace(wait=lambda: results)

    launch_draft = launch

    def sample(self, outputs, masks):
        return outputs

    def serve(self, drafter, streams):
        """How many times as fast as with no drafts, once it has seen the draft model's cost."""
        requests = [engine.request(id, PROMPT, max_new_tokens=300) for id in range(streams)]
        seconds = []
        for rows in (256, 0, 256):
            scheduler = Scheduler(
                1024, max_running_requests=32, chunked_prefill_size=4096, prefix_cache=False, seed=0
            )
            options = {"run_ahead": False, "max_rows": rows, "clock": lambda: self.now}
            core, began = SpeculativeCore(scheduler, self, drafter, **options), self.now
            run(core, requests)
            seconds.append(self.now - began)
        return seconds[1] / seconds[2], core.stats().drafts


def quoting(index, position):
    return position % 100


def rambling(index, position):
    return hash((index, position, 1)) % 10007 % 150


def with_model(streams, **machine):
    made = Machine(rambling, **machine)
    model = DraftModel(is_mtp=False, relative_cost=0.3, vocab_size=1000)
    drafter = ModelDrafter(
        model, made, max_tokens=4, chunked_prefill_size=256, clock=lambda: made.now
    )
    return made.serve(drafter, streams)


def test_lookup_drafts_much_while_it_is_right():
    gain, drafts = Machine(quoting, free_rows=16).serve(NgramDrafter(15), 1)
    assert gain > 5 and drafts.length > 10 and drafts.acceptance == 1


@pytest.mark.parametrize("streams", [1, 8, 32])
def test_lookup_that_is_wrong_costs_little(streams):
    gain, drafts = Machine(rambling).serve(NgramDrafter(15), streams)
    assert gain > 0.97 and drafts.length < 0.3


def test_drafts_shorten_as_they_go_wrong():
    lengths = [with_model(1, right=p, share=0.1, free_rows=16)[1].length for p in (0.95, 0.5, 0)]
    assert lengths[0] > 3.5 > lengths[1] > 1 > 0.2 > lengths[2]


def test_drafts_shorten_under_load():
    (gain, alone), (_, loaded) = (with_model(n, right=0.8, share=0.1, free_rows=8) for n in (1, 32))
    assert gain > 1.6 and alone.length > 2 and loaded.length < 0.1


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize(("right", "share"), [(0, 0.1), (0.4, 0.4), (0.7, 0.4), (0.9, 1)])
def test_a_draft_model_that_does_not_pay_costs_little(streams, right, share):
    assert with_model(streams, right=right, share=share)[0] > 0.95
