"""Real clients send images to a real server, whose log-probabilities equal transformers'."""

import io
import json

import anthropic
import pytest
from PIL import Image

from launcher import Engine
from tests.support.image_reference import FILES, Reference
from tests.support.image_requests import (
    PLACEHOLDER,
    base64_of,
    part_of,
    text_part,
    url_of,
)
from tests.support.openai_client import connect
from tests.support.process import ServerProcess, run_command
from tests.support.vision import (
    IMAGE_PAD,
)

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(
    scope="module", params=["qwen3_vl", pytest.param("qwen3_5", marks=pytest.mark.exhaustive)]
)
def reference(request, tmp_path_factory):
    return Reference(request.param, tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def server(reference):
    flags = ["--device", "cpu", "--chunked-prefill-size", 64, "--context-length", 1024]
    with ServerProcess(reference.folder, *flags) as server:
        yield server.wait_ready()


def complete(server, messages):
    return connect(server).chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=6,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True, "logit_bias": {IMAGE_PAD: -100}},
    )


def assert_reply_matches(reference, reply, text, files):
    (choice,) = reply.choices
    prompt, expected = reference.score(text, files, choice.token_ids)
    assert reply.prompt_token_ids == prompt
    served = [entry.logprob for entry in choice.logprobs.content]
    assert served == pytest.approx(expected[len(prompt) - 1 :], abs=1e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_a_chat_equals_transformers(server, reference, count):
    parts = [part for file in FILES[:count] for part in (part_of(file), text_part("What?"))]
    messages = [{"role": "user", "content": parts}]
    text = reference.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert_reply_matches(reference, complete(server, messages), text, FILES[:count])


def test_a_batch_on_generate_scores_its_prompts_as_transformers_does(server, reference):
    texts, files = [f"a{PLACEHOLDER}b", f"{PLACEHOLDER}c{PLACEHOLDER}d"], [FILES[:1], FILES[1:]]
    body = {
        "input_ids": [reference.tokenizer.encode(text, add_special_tokens=False) for text in texts],
        "image_data": [list(map(base64_of, entry)) for entry in files],
        "sampling_params": {"max_new_tokens": 1, "n": 2},
    }
    body |= {"return_logprob": True, "logprob_start_len": 1}
    replies = server.http.post("/generate", json=body).raise_for_status().json()
    assert len(replies) == 4
    for index, reply in enumerate(replies):
        served = [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"]]
        _, expected = reference.score(texts[index // 2], files[index // 2])
        assert served == pytest.approx(expected, abs=1e-3)


def test_each_sdk_sends_an_image_in_a_message_and_in_a_tools_result(server, reference):
    asked, seen = FILES[:2]
    messages = [
        {"role": "user", "content": [part_of(asked)]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": [part_of(seen)]},
    ]
    reply = complete(server, messages)
    text = reference.tokenizer.decode(reply.prompt_token_ids)
    while "<|image_pad|>" * 2 in text:
        text = text.replace("<|image_pad|>" * 2, "<|image_pad|>")
    assert f"<tool_response>\n{PLACEHOLDER}\n</tool_response>" in text
    assert_reply_matches(reference, reply, text, [asked, seen])
    expected = reply.choices[0].message.content, reply.usage.prompt_tokens
    extra = {"logit_bias": {IMAGE_PAD: -100}, "temperature": 0}

    first, second = ([{"type": "input_image", "image_url": url_of(f)}] for f in (asked, seen))
    items = [
        {"role": "user", "content": first},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": second},
    ]
    response = connect(server).responses.create(
        model="m", input=items, max_output_tokens=6, extra_body=extra
    )
    assert (response.output_text, response.usage.input_tokens) == expected
    assert response.usage.input_tokens_details.cached_tokens > expected[1] - 64

    first, second = (
        [{"type": "image", "source": {"type": "base64", "media_type": kind, "data": base64_of(f)}}]
        for f, kind in [(asked, "image/png"), (seen, "image/jpeg")]
    )
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    turns = [
        {"role": "user", "content": first},
        {"role": "assistant", "content": [call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": second}],
        },
    ]
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        message = client.messages.create(model="m", messages=turns, max_tokens=6, extra_body=extra)
    assert (
        "".join(block.text for block in message.content),
        message.usage.input_tokens,
    ) == expected
    assert base64_of(asked)[99:139] not in server.log


@pytest.mark.slow
def test_an_engine_takes_base64_bytes_and_pillow_images(reference):
    text, files = f"a{PLACEHOLDER}b{PLACEHOLDER}c", FILES[:2]
    ids = reference.tokenizer.encode(text, add_special_tokens=False)
    options = {"return_logprob": True, "logprob_start_len": 1, "progress_bar": False}
    opened = [Image.open(io.BytesIO(file)) for file in files]
    with Engine(reference.folder, device="cpu") as engine:
        sampling = {"max_new_tokens": 1}
        replies = [
            engine.generate(ids, sampling, image_data=list(map(base64_of, files)), **options),
            *engine.generate([ids, ids], sampling, image_data=[files, opened], **options),
        ]
        assert len(engine.generate(["a", "b"], sampling, image_data=[], **options)) == 2
    for reply in replies:
        served = [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"]]
        assert served == pytest.approx(reference.score(text, files)[1], abs=1e-3)


@pytest.mark.exhaustive
def test_a_batch_file_may_have_images(server, reference, tmp_path):
    messages = [{"role": "user", "content": [part_of(FILES[0])]}]
    body = {
        "messages": messages,
        "max_tokens": 6,
        "temperature": 0,
        "logit_bias": {IMAGE_PAD: -100},
    }
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (source := tmp_path / "in.jsonl").write_text(json.dumps(line))
    run_command("run-batch", "--model", reference.folder, "-i", source, "-o", tmp_path / "out")
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == complete(server, messages).choices[0].message.content
