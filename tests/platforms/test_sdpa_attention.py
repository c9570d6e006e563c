"""torch_native attends in pieces, so that no batch can make it run out of memory."""

import pytest

from server.engine.batch import Row
from server.platforms.torch_ops import attention as sdpa_attention
from tests.simulator import CUDA
from tests.support import engine
from tests.support.devices import TorchDevice
from tests.support.models import reference_logprobs

pytestmark = pytest.mark.usefixtures("inference_mode")


def test_small_pieces_give_transformers_logprobs(tiny, tiny_folder, monkeypatch):
    monkeypatch.setattr(sdpa_attention, "GATHERED_TOKENS", 40)
    monkeypatch.setattr(sdpa_attention, "MASK_ELEMENTS", 200)
    loaded = engine.load(engine.plan_for(tiny_folder), on=TorchDevice())
    requests = [engine.request(i, range(i, i + n)) for i, n in enumerate([1, 5, 70, 3, 9, 33])]
    results = engine.generate(loaded, *requests, chunked_prefill_size=32)
    for request, outputs in zip(requests, results, strict=True):
        tokens = request.prompt + [output.token for output in outputs]
        expected = reference_logprobs(tiny, tokens)[len(request.prompt) - 1 : -1].amax(1)
        assert [o.logprobs.logprob for o in outputs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_short_rows_are_not_padded_to_a_long_one(tiny_folder, simulator):
    options = CUDA | {"attention_backend": "torch_native"}
    runner = engine.load(engine.plan_for(tiny_folder), **options).runner

    def scratch(rows):
        batch = engine.forward_batch(rows, runner)
        simulator.peak = simulator.used
        engine.run_eagerly(runner, batch)
        return simulator.peak - simulator.used

    long, short = Row([1], 32767, [2] * 2048), Row([1], 9, [2])
    assert scratch([short] * 64 + [long] + [short] * 63) < 1.5 * scratch([long])
    assert scratch([long] * 4) < 1.5 * scratch([long])
