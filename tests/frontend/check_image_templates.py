"""Images are where Qwen's published templates put them. `make test-templates` runs this."""

import os
import re
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.image_requests import (
    PLACEHOLDER,
    noise,
    part_of,
    scripted_vision_server,
    text_part,
)
from tests.support.vision import IMAGE_PAD, save_vision_model, tiny_vision_model

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}


@pytest.mark.parametrize("add_vision_id", [False, True])
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_the_prompt_equals_transformers(tmp_path, name, add_vision_id):
    template = Path(os.environ["CHAT_TEMPLATES"], f"{name}.jinja")
    folder = save_vision_model(tiny_vision_model(), tmp_path)
    wide, tall = part_of(noise(24, 16)), part_of(noise(16, 32))
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [wide, text_part(f" Is it {PLACEHOLDER}? "), tall]},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": [text_part("Here:"), wide]},
    ]
    variables = {"add_vision_id": add_vision_id}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, TOOLS, None, template.read_text(), True, tokenize=False, **variables
    )
    with closing(scripted_vision_server(folder, str(template))) as server:
        body = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": variables}
        server.http.post("/v1/chat/completions", json=body).raise_for_status()
        (submit,) = server.engine.submitted
    text = server.tokenizer.decode(submit.prompt, skip_special_tokens=False)
    assert re.sub(r"(<\|image_pad\|>)+", r"\1", text) == expected
    assert [image.stop - image.start for image in submit.images] == [6, 8, 6]
    assert submit.prompt.count(IMAGE_PAD) == 20
