"""The official client, over a real socket. Strict validation holds each reply to its types."""

import dataclasses

import openai
import pytest

from tests.support.openai_client import connect, prompt_text
from tests.support.scripted import EOS

# The client marks its method for /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def client(shared_server):
    with connect(shared_server, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def lenient_client(shared_server):
    """The client's types lack the nulls that OpenAI itself sends in echoes and streams."""
    with connect(shared_server) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 8192
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")


def test_chat(server, client):
    reply = client.chat.completions.create(model="default", messages=HELLO, n=2)
    assert prompt_text(server) == "<|user|>Hi</s><|assistant|>"
    assert (reply.model, reply.id[:9]) == ("tiny", "chatcmpl-")
    got = [(choice.index, choice.message.content, choice.finish_reason) for choice in reply.choices]
    assert got == [(0, "ok", "stop"), (1, "ok", "stop")]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 6, 30)


def test_a_reply_can_go_back_into_the_history(server, client):
    answer = client.chat.completions.create(model="tiny", messages=HELLO).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "{{ 1 + 1 }}"}]
    history = [{"role": "developer", "content": "S"}, answer, answer.model_dump()]
    client.chat.completions.create(
        model="tiny", messages=[*history, {"role": "user", "content": parts}]
    )
    assert prompt_text(server) == (
        "<|system|>S</s><|assistant|>ok</s><|assistant|>ok</s>"
        "<|user|>a\n{{ 1 + 1 }}</s><|assistant|>"
    )


def test_chat_stream(server, client):
    server.say("é!")
    options = {"stream_options": {"include_usage": True}, "logprobs": True, "top_logprobs": 2}
    *chunks, last = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == "é!"
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries) == "é!</s>".encode()
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 4
    assert (entries[-1].token, entries[-1].logprob) == ("</s>", -EOS)
    assert (last.choices, last.usage.completion_tokens) == ([], 4)


def test_the_clients_stream_helper_rebuilds_the_reply(server, client):
    with client.chat.completions.stream(model="tiny", messages=HELLO, n=2) as stream:
        final = stream.get_final_completion()
    assert [choice.message.content for choice in final.choices] == ["ok", "ok"]


@pytest.mark.parametrize(
    "limit", [{"max_tokens": 1}, {"max_completion_tokens": 1, "max_tokens": 9}]
)
def test_chat_length(server, client, limit):
    (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, **limit).choices
    assert (choice.message.content, choice.finish_reason) == ("o", "length")


def test_an_error_in_a_stream_raises(server, client):
    server.engine.fail_at = 1
    with pytest.raises(openai.APIError, match="not finite"):
        list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True))


def test_completions(server, client):
    server.say("a", then=())
    reply = client.completions.create(model="tiny", prompt=[[1, 2], [3]], n=2, seed=7)
    assert [(choice.index, choice.text) for choice in reply.choices] == [*enumerate(["a" * 16] * 4)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 64)
    assert server.engine.submitted[0].sampling.seed == 7


def test_completions_stream(server, lenient_client):
    server.say("one. two")
    chunks = list(
        lenient_client.completions.create(
            model="tiny", prompt="Say ", stop=". t", echo=True, logprobs=0, stream=True
        )
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == "Say one"
    assert [at for choice in choices for at in choice.logprobs.text_offset] == [*range(10)]
    assert choices[-1].finish_reason == "stop"


def test_echo_scores_a_prompt_without_generating(server, lenient_client):
    a, *rest = ids = server.tokenizer.encode("aéb")
    (choice,) = lenient_client.completions.create(
        model="tiny", prompt=ids, max_tokens=0, echo=True, logprobs=2
    ).choices
    assert (choice.text, choice.finish_reason) == ("aéb", "length")
    assert choice.logprobs.tokens == ["a", "\\xc3", "\\xa9", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2]
    assert choice.logprobs.token_logprobs == [None, *(-token for token in rest)]
    assert choice.logprobs.top_logprobs[::3] == [None, {"b": -a - 1, "c": -a - 2}]


def test_echoed_offsets_count_a_special_token_that_was_typed(lenient_client):
    (choice,) = lenient_client.completions.create(
        model="tiny", prompt="<s>ab", max_tokens=0, echo=True, logprobs=0
    ).choices
    assert (choice.text, choice.logprobs.text_offset[-2:]) == ("<s>ab", [3, 4])


def test_defaults_come_from_the_checkpoint_for_openai_routes_only(start, byte_tokenizer):
    defaults = {"temperature": 0.6, "top_k": 20, "presence_penalty": 1.5}
    server = start(dataclasses.replace(byte_tokenizer, sampling_defaults=defaults))
    with connect(server) as client:
        client.chat.completions.create(model="tiny", messages=HELLO, temperature=None)
        client.completions.create(model="tiny", prompt="a", temperature=1, presence_penalty=0)
    server.generate()
    sent = [(each.sampling.temperature, each.sampling.top_k) for each in server.engine.submitted]
    assert sent == [(0.6, 20), (1, 20), (1, -1)]
    assert [each.sampling.presence_penalty for each in server.engine.submitted] == [1.5, 0, 0]


def test_neutral_values_pass(server, client):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}}
    neutral |= {"store": False, "audio": None, "stop": None, "user": "someone", "logit_bias": {}}
    reply = client.chat.completions.create(model="tiny", messages=HELLO, **neutral)
    assert reply.choices[0].message.content == "ok"
    reply = client.completions.create(model="tiny", prompt="a", best_of=1, suffix=None)
    assert reply.choices[0].text == "ok"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"min_tokens": 2, "max_tokens": 1}, "min_tokens"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
        ({"messages": [{"role": "<|system|>", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].image_url.url",
        ),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(server, client, body, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=body)
    assert caught.value.param == param
    assert not server.engine.submitted


@pytest.mark.parametrize("body", [{"suffix": "end"}, {"best_of": 2}, {"prompt": []}])
def test_completions_refuse_by_name_too(server, client, body):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", **{"prompt": "a"} | body)
    assert caught.value.param in body
