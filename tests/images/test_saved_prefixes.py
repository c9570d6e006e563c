"""A saved prefix with an image, at two ranks too, where the front's and the ranks' parts meet."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from launcher import Engine
from tests.support.prefixes import FAULTS
from tests.support.vision import save_vision_model, tiny_vision_model


def ask(engine, seed, question):
    pixels = np.random.default_rng(seed).integers(256, size=(70, 93, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    sampling = {"max_new_tokens": 3, "temperature": 0}
    reply = engine.chat([{"role": "user", "content": content}], sampling, logprobs=True)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return cached, [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize("tp_size", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_later_process_finds_the_same_image_and_no_other(tmp_path, monkeypatch, tp_size):
    (tmp_path / "patient").touch()
    monkeypatch.setenv("FAULT_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(FAULTS)
    folder = save_vision_model(tiny_vision_model(), tmp_path / "model")
    settings = {"prefix_cache_dir": tmp_path / "store", "tp_size": tp_size}
    question = "What does this picture show?"
    with Engine(folder, **settings) as engine:
        _, expected = ask(engine, 0, question)
    with Engine(folder, **settings) as engine:
        assert ask(engine, 1, question)[0] < 16  # The image begins in the first page.
        cached, answer = ask(engine, 0, question)
        assert cached > 9 * 12 + 16 and answer == expected
