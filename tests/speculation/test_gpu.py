"""Checking and drafting through the CUDA path, on the simulator and on a GPU."""

import pytest

from tests.simulator import CUDA
from tests.support import engine
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.engine import run
from tests.support.speculation import (
    CONFIG,
    ReferenceMtp,
    assert_same_with_drafts,
    eager_core,
    greedy,
    mixed_requests,
    tokens,
)

ON_GPU = CUDA | CONFIG | {"cuda_graph_max_bs": 8}
GPUS = ["simulator", pytest.param("inference_mode", marks=NEEDS_GPU)]  # a fixture for each


@pytest.mark.parametrize("device", GPUS)
def test_on_a_gpu(plan, device, request):
    request.getfixturevalue(device)
    loaded = engine.load(plan, **ON_GPU)
    assert_same_with_drafts(loaded, mixed_requests(max_new_tokens=16)[3:4], tokens)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("algorithm", ["STANDALONE", "NEXTN"])
def test_drafts_on_a_gpu(algorithm, device, hybrid, hybrid_folder, tiny, tiny_folder, request):
    request.getfixturevalue(device)
    path = tiny_folder if algorithm == "STANDALONE" else None
    plan = engine.plan_for(
        hybrid_folder, speculative_algorithm=algorithm, speculative_draft_model_path=path
    )
    loaded = engine.load(plan, **ON_GPU)
    core = eager_core(loaded)
    run(core, [engine.request(0, range(9), max_new_tokens=5)])
    assert core.drafts
    for known, draft in core.drafts:
        count = len(draft)
        expected = (
            greedy(tiny, known, count) if path else ReferenceMtp(hybrid).draft(hybrid, known, count)
        )
        assert draft == expected
