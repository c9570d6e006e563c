import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from server.core.buffer import memory_of
from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import MAX_NAMED_TOKENS, NewRequest, SamplerLimits, SamplingBatch
from server.frontend import limits
from server.platforms.cpu.library import usable_instruction_sets
from tests.support import engine
from tests.support.buffers import to_tensors
from tests.support.devices import device_with

LOGITS = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) * 2
HISTORY = LOGITS[0].topk(4).indices.tolist()
DRAWS = 2000


def sample(logits, requests, uniforms, *, kernels=None):
    """One step, in which each row is its request's last token so far."""
    device, arrays = device_with(kernels) if kernels else engine.cpu(), HostArrays()
    sampler = device.sampler(SamplerLimits(logits.shape[1], 8, 64))
    for request in set(requests):
        sampler.add_request(request)
    indices = [request.index for request in requests]
    seq_lens = [len(request.history) for request in requests]
    plan = sampler.prepare(SamplingBatch(indices, seq_lens, uniforms, {}, {}), arrays)
    arrays.int32["input_ids"] = [0]  # a step's upload is never empty
    logits = logits.expand(len(requests), -1).clone()
    logits = device.ops.wrap(memory_of(logits), "float32", tuple(logits.shape))
    return to_tensors(sampler.sample(logits, plan, device.upload(arrays), {}).tokens).tolist()


def request(sampling, history=HISTORY, prompt_length=4, index=0):
    return NewRequest(index, sampling, None, prompt_length, tuple(history))


def distribution(request, **options):
    """Evenly spaced uniforms, so that the frequencies are the probabilities to within 1/DRAWS."""
    uniforms = [(i + 0.5) / DRAWS for i in range(DRAWS)]
    tokens = sample(LOGITS, [request] * DRAWS, uniforms, **options)
    return torch.tensor(tokens).bincount(minlength=600) / DRAWS


@pytest.mark.parametrize("kernels", [*usable_instruction_sets(), "unbuilt"])
@pytest.mark.parametrize(
    ("sampling", "processors"),
    [
        (Sampling(), []),
        (Sampling(temperature=0.5), [TemperatureLogitsWarper(0.5)]),
        (Sampling(top_k=5), [TopKLogitsWarper(5)]),
        (Sampling(top_k=10**9), []),
        (Sampling(top_p=0.6), [TopPLogitsWarper(0.6)]),
        (Sampling(top_p=1e-9), [TopKLogitsWarper(1)]),
        (Sampling(top_p=0.9, temperature=9), [TemperatureLogitsWarper(9.0), TopPLogitsWarper(0.9)]),
        (Sampling(top_k=20, top_p=0.7), [TopKLogitsWarper(20), TopPLogitsWarper(0.7)]),
        (Sampling(min_p=0.1), [MinPLogitsWarper(0.1)]),
        (Sampling(repetition_penalty=1.5), [RepetitionPenaltyLogitsProcessor(1.5)]),
    ],
)
def test_the_distribution_is_the_one_that_transformers_defines(sampling, processors, kernels):
    expected = LOGITS.clone()
    for processor in processors:
        expected = processor(torch.tensor([HISTORY]), expected)
    got = distribution(request(sampling), kernels=kernels)
    torch.testing.assert_close(got, expected[0].softmax(0), atol=1.1 / DRAWS, rtol=0)
    assert not got[expected[0].isinf()].any()


@pytest.mark.parametrize("kernels", usable_instruction_sets())
@pytest.mark.parametrize("spread", [0.01, 3, 12])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(2, 1), (50, 1), (30000, 1), (-1, 0.5), (-1, 0.999), (30000, 0.9)]
)
def test_the_last_token_kept_in_a_large_vocabulary(kernels, spread, top_k, top_p):
    """The logits descend, so a uniform of 1 picks the least likely token that is kept."""
    logits = torch.randn(50021, generator=torch.Generator().manual_seed(1)).mul(spread).unique()
    logits = logits.flip(0)[None]
    mass = logits[0, : top_k if top_k > 0 else None].double().softmax(0).cumsum(0)
    (last,) = sample(logits, [request(Sampling(top_k=top_k, top_p=top_p))], [1], kernels=kernels)
    assert mass[last] >= top_p - 1e-6
    assert last == 0 or mass[last - 1] < top_p + 1e-6


def test_a_penalty_that_overflows_never_lets_a_masked_token_through():
    sampler = (device := engine.cpu()).sampler(SamplerLimits(20, 1, 64))
    sampler.add_request(request(Sampling(repetition_penalty=1e38), [17], 1))
    plan = sampler.prepare(SamplingBatch([0], [1], [0.5], {}, {}), HostArrays())
    logits, only_17 = device.zeros((1, 20), "float32").fill_(-9), (1 << 17).to_bytes(3, "little")
    assert to_tensors(sampler.sample(logits, plan, {}, {0: only_17}).tokens).tolist() == [17]


def test_frequency_and_presence_penalties_count_only_the_output():
    first, second, third, _ = HISTORY
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=1, logit_bias=((3, 4.0),))
    expected = LOGITS[0].clone()
    expected[[second, third, 3]] += torch.tensor([-2, -1.5, 4])
    got = distribution(request(sampling, [first, second, second, third], prompt_length=1))
    torch.testing.assert_close(got, expected.softmax(0), atol=1.1 / DRAWS, rtol=0)


@pytest.mark.parametrize("temperature", [0, 1e-30, 1e-5, 1e-3])
@pytest.mark.parametrize("uniform", [2**-53, 1.0])
def test_a_temperature_near_zero_is_greedy(temperature, uniform):
    assert sample(LOGITS, [request(Sampling(temperature=temperature))], [uniform]) == HISTORY[:1]


def test_an_extreme_penalty_still_draws_a_token_that_it_favours():
    assert sample(LOGITS, [request(Sampling(repetition_penalty=1e-40))], [0.5])[0] in HISTORY


def test_a_stop_token_is_barred_until_the_minimum_length():
    sampling = Sampling(temperature=0, stop_token_ids=(HISTORY[0], 10**6), min_new_tokens=2)
    requests = [request(sampling, prompt_length=3), request(sampling, prompt_length=2, index=1)]
    assert sample(LOGITS, requests, [1, 1]) == [HISTORY[1], HISTORY[0]]


@pytest.mark.parametrize("kernels", [*usable_instruction_sets(), "unbuilt"])
def test_a_row_draws_the_same_token_beside_rows_of_every_other_kind(kernels):
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 9},
        {"min_p": 0.01},
        {"top_k": 3},
        {"top_k": 400, "top_p": 0.9, "logit_bias": ((0, 5.0), (7, 5.0))},
        {"top_p": 0.5, "presence_penalty": 2},
        {"top_p": 0.99, "temperature": 3},
    ]
    requests = [request(Sampling(**kind), prompt_length=2, index=i) for i, kind in enumerate(kinds)]
    requests, uniforms = requests * 10, [(i + 1) / 70 for i in range(70)]
    alone = [
        sample(LOGITS, [r], [u], kernels=kernels)[0]
        for r, u in zip(requests, uniforms, strict=True)
    ]
    assert sample(LOGITS, requests, uniforms, kernels=kernels) == alone


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_gets_no_token(bad):
    logits = LOGITS.repeat(2, 1)
    logits[0, 77] = bad
    for kind in ({"temperature": 0}, {"top_p": 0.01, "logit_bias": ((77, -1.0),)}):
        assert sample(logits, [request(Sampling(**kind))] * 2, [1, 1]) == [-1, HISTORY[0]]


def test_the_penalty_lists_have_room_for_what_a_request_may_name():
    end_tokens = 1024
    assert limits.LOGIT_BIASES + limits.STOP_TOKEN_IDS + end_tokens <= MAX_NAMED_TOKENS
