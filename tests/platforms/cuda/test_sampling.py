"""The sampling kernels against a sort in float64."""

import math

import pytest
import torch

from server.core.protocol import Sampling
from server.platforms.cuda.kernels.sampling import row_settings, select_tokens
from server.platforms.cuda.selector import pack_masks
from tests.support.cuda_targets import NEEDS_GPU, Gpu, Interpreter

VOCAB = 9001  # more groups than a tile or top-p's first candidates, and a last group that is short
SETTINGS = [
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=0.6, min_p=0.05),
    Sampling(top_k=7),
    Sampling(top_k=40, top_p=0.8, min_p=0.1, temperature=1.5),
    Sampling(top_p=0.3),
    Sampling(top_p=0.9, temperature=3),
]
EXTREMES = [
    Sampling(top_k=5000),
    Sampling(top_k=3000, top_p=0.9),
    Sampling(top_p=0.999, min_p=0.001),
    Sampling(top_p=1e-300),
    Sampling(min_p=1),
    Sampling(temperature=1e-4, top_k=50),
    Sampling(temperature=1e300),
]


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=NEEDS_GPU)])
def target(request):
    """Logits are always float32."""
    if request.param == "cuda":
        return Gpu(torch.float32)
    return Interpreter(torch.float32, request.getfixturevalue("interpreter"))


def select(target, logits, settings, uniforms, allowed=None):
    rows = [row_settings(sampling, logits.shape[1]) for sampling in settings]
    rows = [row._replace(uniform=uniform) for row, uniform in zip(rows, uniforms, strict=True)]
    values, masks = torch.tensor(rows, dtype=torch.float64, device=target.device), None
    if allowed:
        size = -(-logits.shape[1] // 8)
        bits = {row: sum(1 << token for token in tokens) for row, tokens in allowed.items()}
        masks = {row: number.to_bytes(size, "little") for row, number in bits.items()}
        masks = pack_masks(masks, *logits.shape).to(target.device, copy=True)
    return target.run(select_tokens, logits.to(target.device, copy=True), values, masks).tolist()


def kept_weights(logits, sampling):
    logits = logits.cpu().double()
    if not sampling.temperature:
        return (torch.arange(len(logits)) == logits.argmax()).double()
    weights = ((logits - logits.max()) / sampling.temperature).exp()
    ranked = weights.sort(descending=True).values
    if sampling.top_k > 0:
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]  # a tie keeps both tokens
    mass = ranked.cumsum(0)
    cutoff = ranked[torch.searchsorted(mass, sampling.top_p * mass[-1])]
    return weights * (weights >= max(cutoff, sampling.min_p, 1e-34))


def assert_inverts(tokens, logits, settings, uniforms):
    for token, row, sampling, uniform in zip(tokens, logits, settings, uniforms, strict=True):
        weights = kept_weights(row, sampling)
        before, total = weights[:token].sum(), weights.sum()
        assert weights[token] > 0, sampling
        assert before / total - 1e-6 < uniform < (before + weights[token]) / total + 1e-6, sampling


@pytest.mark.parametrize(
    ("settings", "vocab", "spread", "dtype"),
    [
        (SETTINGS, VOCAB, 3, torch.bfloat16),
        pytest.param(EXTREMES, VOCAB, 3, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(SETTINGS + EXTREMES, VOCAB, 0, torch.float32, marks=pytest.mark.exhaustive),
        pytest.param(SETTINGS + EXTREMES, VOCAB, 1, torch.float32, marks=pytest.mark.exhaustive),
        pytest.param(SETTINGS + EXTREMES, 50, 20, torch.float32, marks=pytest.mark.exhaustive),
        pytest.param(SETTINGS * 9, 151936, 3, torch.bfloat16, marks=NEEDS_GPU),
        pytest.param(SETTINGS + EXTREMES, 248320, 1, torch.bfloat16, marks=NEEDS_GPU),
    ],
)
def test_each_row_inverts_its_own_distribution(target, settings, vocab, spread, dtype):
    if vocab > VOCAB and target.device == "cpu":
        pytest.skip("takes minutes in the interpreter")
    settings = [sampling for sampling in settings if sampling.top_k < vocab]
    logits = (spread * target.randn(len(settings), vocab)).to(dtype).float()
    uniforms = (1 - torch.rand(len(settings), generator=target.generator)).tolist()
    assert_inverts(select(target, logits, settings, uniforms), logits, settings, uniforms)


def test_the_extreme_uniforms_select_the_first_and_last_tokens_that_are_kept(target):
    logits = target.randn(700).mul(2).sort(descending=True).values
    settings = [Sampling(top_k=130), Sampling(top_p=0.9), Sampling(min_p=0.01)]
    counts = [int(kept_weights(logits, sampling).count_nonzero()) for sampling in settings]
    rows = torch.cat((logits.expand(3, -1), logits.flip(0).expand(3, -1)))
    tokens = select(target, rows, settings * 2, [1] * 3 + [2**-53] * 3)
    assert tokens == [count - 1 for count in counts] + [700 - count for count in counts]


def test_a_mask_limits_only_its_own_row(target):
    logits, settings = target.randn(5, 301), [SETTINGS[index] for index in (0, 1, 1, 3, 5)]
    allowed = {4: range(31, 301, 3), 0: [63, 64, 300], 1: range(200, 301), 3: range(0, 99, 9)}
    tokens = select(target, logits, settings, [0.4] * 5, allowed)
    for row, kept in allowed.items():
        logits[row, sorted(set(range(301)) - set(kept))] = -math.inf
    assert_inverts(tokens, logits, settings, [0.4] * 5)


def test_a_mask_that_allows_nothing_still_gives_a_token(target):
    assert select(target, target.randn(1, 301), SETTINGS[5:6], [0.5], {0: []}) == [0]


def test_a_logit_that_is_not_finite_fails_its_row_even_if_masked(target):
    logits = target.randn(4, 301)
    logits[0, 300], logits[1, 70], logits[2, 0] = math.nan, math.inf, -math.inf
    allowed = {row: [5] for row in range(4)}
    assert select(target, logits, SETTINGS[:4], [0.5] * 4, allowed) == [-1, -1, -1, 5]
    assert target.run(select_tokens, logits, None, None).tolist()[:3] == [-1, -1, -1]


def test_greedy_takes_the_first_of_equal_logits_and_changes_none(target):
    logits = target.randn(2, 301) - 9
    logits[0, [70, 75, 200]], logits[1, 300] = 1, -1
    original = logits.clone()
    assert target.run(select_tokens, logits, None, None).tolist() == [70, 300]
    assert torch.equal(logits, original)
