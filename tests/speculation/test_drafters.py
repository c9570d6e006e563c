"""A drafter's faults cost only speed, so no output shows them. These compare the drafts."""

import random

import pytest

from server.engine.speculation.estimates import HitRate
from server.engine.speculation.ngram import Lookup
from tests.support import engine
from tests.support.engine import run
from tests.support.models import save_model, tiny_hybrid
from tests.support.speculation import (
    CONFIG,
    ReferenceMtp,
    eager_core,
    greedy,
    mixed_requests,
    said,
    tokens,
)


def lookup():
    return Lookup([HitRate(0.5, memory=8) for _ in range(12)])


def test_lookup_takes_the_longest_match_and_then_the_latest():
    rng = random.Random(0)
    for _ in range(300):
        text = [rng.choice([0, 0xD800, 200_000]) for _ in range(rng.randint(1, 40))]
        ends = [
            (size, end)
            for end in range(1, len(text))
            for size in range(1, min(end, 12) + 1)
            if text[end - size : end] == text[-size:]
        ]
        after = text[max(ends)[1] :] if ends else []
        assert lookup().guess(text, 6) == (after * 6)[:6]


def test_lookup_stays_with_a_match_and_learns_from_it():
    text, following = [*range(50), 0, 1], lookup()
    following.follow(text)
    before = following.chances(3)
    for token in range(2, 30):
        assert following.guess(text, 2) == [token, token + 1]
        text.append(token)
    assert min(following.chances(3)) > max(before)
    assert following.guess([*text, 99], 2) == following.chances(2) == []


def test_lookup_in_the_engine(tiny_folder):
    loaded, requests = engine.load(engine.plan_for(tiny_folder), **CONFIG), mixed_requests()
    core = eager_core(loaded)
    assert said(run(core, requests)) == said(engine.generate(loaded, *requests))
    assert core.stats().drafts.drafted


def assert_drafts(loaded, reference, **options):
    """Under preemption, and then from cached pages."""
    requests = mixed_requests(max_new_tokens=24)[2:6]
    core = eager_core(loaded, chunked_prefill_size=20, **options)
    outputs = run(core, requests)
    assert core.stats().preemptions
    last = [*requests[-1].prompt, *tokens(outputs)[-1]]
    assert run(core, [engine.request(9, last)])[0][0].cached_tokens
    assert len(core.drafts) > 15
    for known, draft in core.drafts[::6] + core.drafts[-2:]:
        assert draft == reference(known, len(draft))
    assert said(outputs) == said(engine.generate(loaded, *requests))


@pytest.mark.parametrize("kind", ["tiny", "hybrid"])
def test_a_draft_model_drafts_as_transformers_does(kind, tiny_folder, request):
    model, folder = map(request.getfixturevalue, (kind, f"{kind}_folder"))
    plan = engine.plan_for(tiny_folder, speculative_draft_model_path=folder)
    loaded = engine.load(plan, max_total_tokens=128, mapped=True, **CONFIG)
    assert_drafts(loaded, lambda known, count: greedy(model, known, count))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_an_mtp_layer_drafts_as_transformers_parts_do(family, tmp_path):
    model = tiny_hybrid(family)
    save_model(model, tmp_path)
    ReferenceMtp(model, seed=1).save(tmp_path)
    (mtp := ReferenceMtp(model)).save(tmp_path, index=1)
    plan = engine.plan_for(tmp_path, draft_model_idx=1)
    loaded = engine.load(plan, max_total_tokens=128, on=engine.cpu(asynchronous=True), **CONFIG)
    assert_drafts(loaded, lambda known, count: mtp.draft(model, known, count))


def test_a_draft_model_does_not_run_a_cached_prefix_again(tiny_folder):
    plan = engine.plan_for(tiny_folder, speculative_draft_model_path=tiny_folder)
    loaded, positions = engine.load(plan, **CONFIG), []
    launch_draft = loaded.runner.launch_draft

    def recording_launch(batch):
        positions.extend(row.position for row in batch.rows)
        return launch_draft(batch)

    loaded.runner.launch_draft = recording_launch
    core = eager_core(loaded)
    for id, first in enumerate((0, 64, 0)):
        positions.clear()
        run(core, [engine.request(id, range(70), max_new_tokens=20)])
        assert min(positions) == first
        if id:
            core.flush()
    drafts = core.stats().drafts
    assert drafts.accepted == drafts.drafted  # it is the same model
