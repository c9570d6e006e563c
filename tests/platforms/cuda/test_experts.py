import math

import pytest

from tests.support.experts import mixture
from tests.support.triton_experts import routed_experts


def arguments(target, tokens, count, top_k, hidden=24, width=10, shared=False):
    x, logits = target.randn(tokens, hidden), target.randn(tokens, count + shared)
    gate_up = target.randn(count, 2 * width, hidden) / hidden**0.5
    down = target.randn(count, hidden, width) / width**0.5
    extra = target.randn(tokens, hidden) if shared else None
    return [x, logits, extra, gate_up, down, top_k, not shared]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 2),
        (3, 5, 3, 70, 37, True),
        pytest.param((18, 2, 2), marks=pytest.mark.slow),
        pytest.param((260, 3, 2, 136, 72), marks=pytest.mark.exhaustive),
    ],
    ids=["one-token", "odd-sizes-and-shared", "several-tiles-for-an-expert", "prefill"],
)
def test_experts_match_a_plain_loop(target, shape):
    inputs = arguments(target, *shape)
    target.assert_close(target.run(routed_experts, *inputs), mixture(*inputs))


def test_more_choices_than_a_block_of_the_grouping(target):
    inputs = arguments(target, 17, 2, 1)
    target.assert_close(target.run(in_small_blocks, *inputs), mixture(*inputs))


def in_small_blocks(*inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("server.platforms.cuda.kernels.experts._GROUP_BLOCK", 4)
        return routed_experts(*inputs)


def test_logits_that_are_not_finite_stay_in_bounds_and_in_their_own_rows(target):
    inputs = arguments(target, 5, 3, 2, shared=True)
    logits = inputs[1]
    logits[0], logits[1, 2], logits[2, 0], logits[3, 3] = math.nan, math.inf, -math.inf, math.inf
    out = target.run(routed_experts, *inputs)
    assert out[:4].isnan().all()
    target.assert_close(out[4], mixture(*inputs)[4])
