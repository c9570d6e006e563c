"""Holds each platform's sampler to one reference in plain Python."""

import math
import random
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

import pytest
import torch

from server.core.buffer import dtype_name, memory_of
from server.core.device import HostArrays
from server.core.protocol import Sampling
from server.core.sampler import LogprobsRequest, NewRequest, SamplerLimits, SamplingBatch
from server.platforms.device import DeviceOptions, open_device
from tests.support.buffers import to_tensors
from tests.support.cuda_targets import NEEDS_GPU

VOCAB = 301  # not a whole number of a mask's bytes
PROMPT = [3, 5, 5, 8]
FAVOURED = ((5, 4.0), (9, 6.0), (300, 5.0))  # so that tokens repeat and the penalties matter
SETTINGS = [
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=0.6, min_p=0.05),
    Sampling(top_k=7),
    Sampling(top_k=40, top_p=0.8, temperature=1.5),
    Sampling(top_p=0.99, temperature=4),
    Sampling(temperature=0, logit_bias=FAVOURED, repetition_penalty=1.4, frequency_penalty=0.6),
    Sampling(top_p=0.7, logit_bias=FAVOURED, presence_penalty=1.5),
    Sampling(logit_bias=((9, 30.0),), stop_token_ids=(9,), min_new_tokens=3),
]
LOGPROBS = {1: LogprobsRequest(), 3: LogprobsRequest(4), 6: LogprobsRequest(2, (7, 0, 300))}


@pytest.fixture(params=["cpu", "torch_native", "simulator", pytest.param("gpu", marks=NEEDS_GPU)])
def device(request):
    is_simulated = request.param in ("torch_native", "simulator")
    request.getfixturevalue("simulator" if is_simulated else "inference_mode")
    if request.param == "cpu":
        return open_device("cpu", DeviceOptions("native"))
    backend = "torch_native" if request.param == "torch_native" else "triton"
    return open_device("cuda", DeviceOptions(backend))


def to_device(device, tensor):
    host = device.ops.wrap(memory_of(tensor), dtype_name(tensor), tuple(tensor.shape))
    return device.zeros(host.shape, dtype_name(host)).copy_(host)


def reference_token(logits, sampling, generated, uniform, allowed):
    logits, counts = list(logits), Counter(generated)
    for token in {*PROMPT, *generated}:
        penalty = sampling.repetition_penalty
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token, count in counts.items():
        logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    banned = sampling.stop_token_ids if len(generated) < sampling.min_new_tokens else ()
    ranked = sorted(set(allowed) - set(banned), key=logits.__getitem__, reverse=True)
    if sampling.temperature == 0:
        return ranked[0]
    ranked = ranked[: sampling.top_k] if sampling.top_k > 0 else ranked
    weights = {t: math.exp((logits[t] - logits[ranked[0]]) / sampling.temperature) for t in ranked}
    mass = list(accumulate(weights.values()))
    nucleus = ranked[: bisect_left(mass, sampling.top_p * mass[-1]) + 1]
    kept = sorted(token for token in nucleus if weights[token] >= sampling.min_p)
    cumulative = list(accumulate(weights[token] for token in kept))
    return kept[bisect_left(cumulative, uniform * cumulative[-1])]


def assert_logprobs(tensors, row, logits, token, request):
    total = math.log(math.fsum(map(math.exp, logits)))
    top = sorted(range(VOCAB), key=logits.__getitem__, reverse=True)[: request.top_count]
    chosen, top_values, top_ids, named = (tensor[row].tolist() for tensor in tensors)
    assert top_ids[: len(top)] == top
    values = chosen + top_values[: len(top)] + named[: len(request.token_ids)]
    expected = [logits[t] - total for t in (token, *top, *request.token_ids)]
    assert values == pytest.approx(expected, abs=1e-5)


def random_logits(rows, seed):
    return (2 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(seed))).tolist()


def start(device):
    sampler = device.sampler(SamplerLimits(VOCAB, len(SETTINGS), 64))
    for index, sampling in enumerate(SETTINGS):
        sampler.add_request(NewRequest(index, sampling, None, len(PROMPT), PROMPT))
    return sampler


def sample(device, sampler, logits, batch, masks):
    plan = sampler.prepare(batch, arrays := HostArrays())
    on_device = to_device(device, torch.tensor(logits))
    return to_tensors(sampler.sample(on_device, plan, device.upload(arrays), masks))


@pytest.mark.parametrize("has_masks", [False, True])
def test_tokens_and_logprobs_over_several_steps(device, has_masks):
    sampler, rng, rows = start(device), random.Random(0), list(range(len(SETTINGS)))
    generated = [[] for _ in rows]
    for step in range(8):
        logits, uniforms = random_logits(len(rows), step), [1 - rng.random() for _ in rows]
        masked = rng.sample(rows, 5) if has_masks else ()
        allowed = {row: rng.sample(range(VOCAB), 100) for row in masked}
        masks = {
            row: sum(1 << token for token in tokens).to_bytes(-(-VOCAB // 8), "little")
            for row, tokens in allowed.items()
        }
        batch = SamplingBatch(rows, [len(PROMPT) + step] * len(rows), uniforms, {}, LOGPROBS)
        output = sample(device, sampler, logits, batch, masks)
        tokens = output.tokens.tolist()
        for row, sampling in enumerate(SETTINGS):
            candidates = allowed.get(row, range(VOCAB))
            expected = reference_token(
                logits[row], sampling, generated[row], uniforms[row], candidates
            )
            assert tokens[row] == expected, (step, sampling)
            generated[row].append(expected)
        for number, (row, request) in enumerate(LOGPROBS.items()):
            assert_logprobs(output.logprobs, number, logits[row], tokens[row], request)


@pytest.mark.parametrize("accepted", [0, 1, 2])
def test_only_the_accepted_tokens_of_a_draft_are_counted(device, accepted):
    sampler, index, logits = start(device), 6, random_logits(1, 0)[0]
    logits[5], logits[9], logits[300] = 9, 7.2, 7.5  # close enough that each count changes a token
    truth = []
    for _ in range(8):
        truth.append(reference_token(logits, SETTINGS[index], truth, 1, range(VOCAB)))
    draft = [*truth[:accepted], 9 if truth[accepted] == 5 else 5, 300][:2]
    seq_lens = [len(PROMPT) + offset for offset in range(3)]
    batch = SamplingBatch([index] * 3, seq_lens, [1] * 3, dict(enumerate(draft, 1)), {})
    tokens = sample(device, sampler, [logits] * 3, batch, {}).tokens.tolist()[: accepted + 1]
    while len(tokens) < len(truth):
        batch = SamplingBatch([index], [len(PROMPT) + len(tokens)], [1], {}, {})
        tokens += sample(device, sampler, [logits], batch, {}).tokens.tolist()
    assert tokens == truth


def test_scoring_a_prompt(device):
    logits, targets, request = random_logits(3, 0), [4, 300, 0], LOGPROBS[6]
    output = start(device).score(
        to_device(device, torch.tensor(logits)),
        to_device(device, torch.tensor(targets).int()),
        request.top_count,
        to_device(device, torch.tensor(request.token_ids).int()),
    )
    output = to_tensors(output)
    assert output.tokens.tolist() == [row.index(max(row)) for row in logits]
    for row, target in enumerate(targets):
        assert_logprobs(output.logprobs, row, logits[row], target, request)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_only_a_row_that_is_not_finite_gets_no_token(device, value):
    rows, logits = [*range(len(SETTINGS))] * 2, random_logits(2 * len(SETTINGS), 0)
    for row in logits[: len(SETTINGS)]:
        row[9] = value
    batch = SamplingBatch(rows, [len(PROMPT)] * len(rows), [0.5] * len(rows), {}, {})
    tokens = sample(device, start(device), logits, batch, {}).tokens.tolist()
    assert set(tokens[: len(SETTINGS)]) == {-1}
    assert min(tokens[len(SETTINGS) :]) >= 0
