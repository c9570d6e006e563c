"""From `Submit.images` to the logits: multimodal RoPE, chunks, graphs, caches and speculation."""

import hashlib
import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from launcher.worker.stepper import Stepper
from server.core.protocol import Abort, FlushCache, Pixels, PromptImage
from server.engine.batch import EncodeSlice, SchedulerOutput
from tests.support import engine
from tests.support.cuda_targets import NEEDS_GPU
from tests.support.models import tiny_hybrid
from tests.support.speculation import ReferenceMtp
from tests.support.vision import (
    FAMILIES,
    IMAGE_PAD,
    TOKEN_PIXELS,
    VISION_END,
    VISION_START,
    reference_image_logprobs,
    save_vision_model,
    tiny_vision_model,
)

pytestmark = pytest.mark.usefixtures("inference_mode")


def load_with_tower(folder, **config):
    loaded = engine.load(plan := engine.plan_for(folder), **config)
    loaded.commit_tower(plan.tower, 1, engine.ignore_progress)
    loaded.tower.verify()
    return loaded


def image_request(id, *parts, **options):
    """A part is a number of text tokens, or an image's (rows, columns, seed)."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, int):
            prompt += [(7 * at + part) % 250 for at in range(part)]
            continue
        rows, columns, _ = part
        height, width = rows * TOKEN_PIXELS, columns * TOKEN_PIXELS
        rgb = np.random.default_rng(part).bytes(3 * height * width)
        pixels = Pixels(height=height, width=width, rgb=rgb, scale=(0.01,) * 3, offset=(-1.0,) * 3)
        shape = {"start": len(prompt) + 1, "rows": rows, "columns": columns}
        images.append(PromptImage(**shape, digest=hashlib.md5(rgb).digest(), pixels=pixels))
        prompt += [VISION_START, *[IMAGE_PAD] * (rows * columns), VISION_END]
    bias = {"logit_bias": ((IMAGE_PAD, -100.0),), "max_new_tokens": 5}
    return replace(engine.request(id, prompt, **bias | options), images=tuple(images))


def patches(pixels):
    """Cut an image as transformers' processor does."""
    side, rgb = TOKEN_PIXELS // 2, torch.frombuffer(bytearray(pixels.rgb), dtype=torch.uint8)
    grid = (rgb * 0.01 - 1).view(pixels.height // TOKEN_PIXELS, 2, side, -1, 2, side, 3)
    frames = grid.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5).expand(-1, -1, -1, -1, -1, 2, -1, -1)
    return frames.reshape(-1, 3 * 2 * side * side)


def assert_right(model, request, outputs):
    tokens = [output.token for output in outputs]
    pixel_values = torch.cat([patches(image.pixels) for image in request.images])
    grids = torch.tensor([[1, 2 * image.rows, 2 * image.columns] for image in request.images])
    reference = reference_image_logprobs(model, request.prompt + tokens, pixel_values, grids)
    expected = reference[len(request.prompt) - 1 :][range(len(tokens)), tokens]
    ours = torch.tensor([output.logprobs.logprob for output in outputs])
    assert len(tokens) == request.sampling.max_new_tokens
    torch.testing.assert_close(ours, expected, atol=5e-4, rtol=0)


class Rank:
    """A stepper that records what it sends to the front and to a follower."""

    def __init__(self, loaded, **config):
        self.outputs, self.work = defaultdict(list), []
        front, follower = (
            SimpleNamespace(send=self._receive),
            SimpleNamespace(send=self.work.append),
        )
        self.stepper = Stepper(0, front, [follower])
        self.stepper.attach(loaded, replace(engine.CONFIG, **{"chunked_prefill_size": 16} | config))

    def _receive(self, result):
        self.stats = result.stats
        for output in result.outputs:
            self.outputs[output.id].append(output)

    def run(self, *messages):
        for message in messages:
            self.stepper.handle(message)
        while self.stepper.busy:
            self.stepper.step()
        return self.outputs

    @property
    def encodings(self):
        return sum(isinstance(work, EncodeSlice) and work.pixels is not None for work in self.work)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    models = {family: tiny_vision_model(family) for family in FAMILIES}
    return {
        family: (model, save_vision_model(model, tmp_path_factory.mktemp(family)))
        for family, model in models.items()
    }


def mixed_requests():
    return [
        image_request(0, 3, (2, 3, 0), 4),
        image_request(1, 9, (5, 7, 1), 2, (3, 1, 2), (1, 1, 3), 6),  # The first spans three chunks.
        image_request(2, (1, 9, 4)),
        image_request(3, 14, (1, 2, 5), max_new_tokens=40),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_equal_transformers_in_any_chunks(checkpoints, family):
    model, folder = checkpoints[family]
    loaded, requests = load_with_tower(folder), mixed_requests()
    outputs = Rank(loaded).run(*requests, engine.request(9, range(30)))
    for request in requests:
        assert_right(model, request, outputs[request.id])
    for size in (1, 7, 256):
        again = Rank(loaded, chunked_prefill_size=size).run(*requests)
        for id in again:
            assert [out.logprobs for out in again[id]] == [out.logprobs for out in outputs[id]]


@pytest.mark.parametrize(
    "backend", ["torch_native", "simulator", pytest.param("gpu", marks=NEEDS_GPU)]
)
def test_other_kernels(checkpoints, backend, request):
    model, folder = checkpoints["qwen3_vl"]
    config = {"attention_backend": backend}
    if backend == "simulator":
        request.getfixturevalue("simulator")
    if backend != "torch_native":
        config = {"device": "cuda", "attention_backend": "triton"}
    outputs = Rank(load_with_tower(folder, **config)).run(*(requests := mixed_requests()[:3]))
    for each in requests:
        assert_right(model, each, outputs[each.id])


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_preemption_and_running_ahead(checkpoints, family):
    model, folder = checkpoints[family]
    loaded = load_with_tower(folder, max_total_tokens=112, on=engine.cpu(asynchronous=True))
    requests = [image_request(id, 2, (4, 5, id), 3, max_new_tokens=40) for id in range(3)]
    outputs = (rank := Rank(loaded)).run(*requests)
    assert rank.stats.preemptions
    for request in requests:
        assert_right(model, request, outputs[request.id])


def test_drafts_are_verified_at_the_shifted_positions(checkpoints, monkeypatch):
    model, folder = checkpoints["qwen3_vl"]
    loaded = load_with_tower(folder, draft_tokens=4)
    request = image_request(0, 2, (3, 4, 0), 2, max_new_tokens=20)
    answer = [output.token for output in Rank(loaded).run(request)[0]]
    rank = Rank(loaded, draft_tokens=4)

    def draft(load, _):
        return [answer[len(seq.tokens) - len(request.prompt) :][:3] for seq in load.sequences]

    monkeypatch.setattr(rank.stepper._core._drafter, "plan", lambda load: [3] * len(load.sequences))
    monkeypatch.setattr(rank.stepper._core._drafter, "draft", draft)
    monkeypatch.setattr(rank.stepper._core._drafter, "learn", lambda *_: None)
    assert_right(model, request, rank.run(request)[0])
    assert rank.stats.drafts.accepted > 8


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_mtp_layer_drafts_after_images(tmp_path, device, request, monkeypatch):
    folder = save_vision_model(model := tiny_vision_model("qwen3_5"), tmp_path)
    ReferenceMtp(tiny_hybrid("qwen3_5_text")).save(folder)
    config = {"draft_tokens": 3, "cuda_graph_max_bs": 16}
    if device == "cuda":
        request.getfixturevalue("simulator")
        config |= {"device": "cuda", "attention_backend": "triton"}
    plan = engine.plan_for(folder, speculative_algorithm="NEXTN")
    loaded = engine.load(plan, **config)
    loaded.commit_tower(plan.tower, 1, engine.ignore_progress)
    loaded.tower.verify()
    rank = Rank(loaded, **config)
    pacer = rank.stepper._core._drafter._pacer
    monkeypatch.setattr(pacer, "plan", lambda _, wanted: [entry.max_tokens for entry in wanted])
    outputs = rank.run(*(requests := mixed_requests()))
    assert rank.stats.drafts.drafted > 20
    for sent in requests:
        assert_right(model, sent, outputs[sent.id])


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_the_cache_knows_an_image_by_its_content_and_encodes_it_once(checkpoints, family):
    model, folder = checkpoints[family]
    rank, image = Rank(load_with_tower(folder)), (6, 7, 0)
    requests = [image_request(id, 20, image, 30 + id) for id in range(3)]
    requests.append(image_request(3, 20, (6, 7, 1), 30))
    requests.append(replace(requests[0], id=4, images=()))  # the same tokens, as text
    requests.append(replace(requests[0], id=5, cache_salt="another"))
    encodings = [(rank.run(request), rank.encodings)[1] for request in requests]
    assert encodings == [1, 1, 1, 2, 2, 3]
    cached = [rank.outputs[id][0].cached_tokens for id in range(6)]
    assert cached[2] >= 64 and max(cached[3:]) <= 21
    for request in requests[:4]:
        assert_right(model, request, rank.outputs[request.id])
    rank.run(FlushCache(), replace(requests[0], id=6))
    assert rank.encodings == 4 and len(rank.stepper._encoder.features) == 1


def test_samples_of_one_prompt_share_its_encoding_and_its_pages(checkpoints):
    rank = Rank(load_with_tower(checkpoints["qwen3_vl"][1]))
    outputs = rank.run(*(image_request(id, 3, (7, 7, 0), 3) for id in range(4)))
    assert rank.encodings == 1 and min(outputs[id][0].cached_tokens for id in (1, 2, 3)) >= 48


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_text_overtakes_the_samples_that_wait_for_an_image(checkpoints, family):
    model, folder = checkpoints[family]
    rank = Rank(load_with_tower(folder))
    samples = [image_request(id, 3, (9, 9, 0), 3) for id in range(2)]
    outputs = rank.run(*samples, engine.request(2, range(4), max_new_tokens=2))
    assert list(outputs) == [2, 0, 1] and outputs[1][0].cached_tokens >= 64
    assert_right(model, samples[1], outputs[1])


def test_a_stream_gets_a_token_between_any_two_slices(checkpoints):
    model, folder = checkpoints["qwen3_vl"]
    rank, request = Rank(load_with_tower(folder)), image_request(1, (12, 12, 0), 1)
    rank.run(engine.request(0, range(4), max_new_tokens=400), request)
    slices = [index for index, work in enumerate(rank.work) if isinstance(work, EncodeSlice)]
    assert len(slices) > 20
    for index in slices:
        assert isinstance(step := rank.work[index + 1], SchedulerOutput) and step.rows[0].samples
    assert_right(model, request, rank.outputs[1])


def test_an_abort_ends_the_encoding_and_features_keep_to_their_room(checkpoints):
    model, folder = checkpoints["qwen3_vl"]
    rank = Rank(load_with_tower(folder, context_length=96))
    rank.stepper.handle(image_request(9, (8, 8, 9)))
    for _ in range(3):
        rank.stepper.step()
    requests = [image_request(id, (7, 8, id), 2) for id in range(3)]
    for message in (Abort(9), *requests):
        rank.stepper.handle(message)
    while rank.stepper.busy:
        rank.stepper.step()
        assert sum(map(len, rank.stepper._encoder.features.values())) <= 96
    assert rank.encodings == 4 and 9 not in rank.outputs
    for request in requests:
        assert_right(model, request, rank.outputs[request.id])


def random_request(id, rng):
    """Draw from few parts, so that prompts often share a prefix or an image."""
    images = [(1, 1, 0), (2, 7, 1), (5, 6, 2), (5, 6, 3), (6, 6, 4)]
    parts = [rng.choice([0, 15, 20]), rng.choice(images), rng.choice([0, 1, 14])]
    parts += rng.sample(images, rng.randint(0, 1))
    options = {"max_new_tokens": rng.choice([1, 4, 20]), "frequency_penalty": rng.choice([0, 0.5])}
    return replace(image_request(id, *parts, **options), priority=rng.randint(0, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_any_order_of_requests_aborts_and_flushes(checkpoints, family, seed):
    (model, folder), rng = checkpoints[family], random.Random(seed)
    drafts, device = {"draft_tokens": 4 * (seed % 4 // 2)}, engine.cpu(asynchronous=bool(seed % 2))
    sizes = {"context_length": 144, "max_total_tokens": rng.choice([160, 400])}
    loaded = load_with_tower(folder, on=device, **sizes, **drafts)
    chunks = {"chunked_prefill_size": rng.choice([5, 64]), "disable_chunked_prefill": seed == 7}
    rank, kept = Rank(loaded, **chunks, **drafts), {}
    for id in range(24):
        rank.stepper.handle(kept.setdefault(id, random_request(id, rng)))
        for _ in range(rng.choice([0, 1, 3, 30])):
            if rank.stepper.busy:
                rank.stepper.step()
        if rng.random() < 0.3:
            rank.stepper.handle(Abort(kept.pop(rng.choice(list(kept)[-4:])).id))
        if rng.random() < 0.15:
            rank.stepper.handle(FlushCache())
    outputs = rank.run()
    assert rank.stats.kv_tokens_used == 0
    for id, request in kept.items():
        assert_right(model, request, outputs[id])
