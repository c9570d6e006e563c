"""Thinking budgets, and schemas that are not strict, on each protocol."""

import dataclasses

import pytest

from server.frontend.text.chat_template import ChatTemplate
from tests.support.scripted import ScriptedServer

TEMPLATE = (
    "{{ messages[-1].content }}{{ '<think></think>' if enable_thinking is false else '<think>' }}"
)
MESSAGES = [{"role": "user", "content": "Hi"}]
THINKING = {"type": "enabled", "budget_tokens": 5}


@pytest.fixture(scope="module")
def shared_server(byte_tokenizer):
    template = ChatTemplate(TEMPLATE, "test", {})
    server = ScriptedServer(dataclasses.replace(byte_tokenizer, chat_template=template))
    yield server
    server.close()


@pytest.mark.parametrize(
    ("path", "body", "is_open"),
    [
        ("/v1/messages", {"messages": MESSAGES, "thinking": THINKING}, True),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_thinking_tokens": 5, "n": 2}, True),
        ("/v1/responses", {"input": "Hi", "max_thinking_tokens": 5}, True),
        ("/v1/completions", {"prompt": "<think>a</think>b", "max_thinking_tokens": 5}, False),
        ("/generate", {"text": "Hi<think>\nSo", "max_thinking_tokens": 5}, True),
        ("/generate", {"text": "Say <think></s>", "max_thinking_tokens": 5}, False),
    ],
)
def test_each_sequence_gets_the_budget_and_no_grammar(server, path, body, is_open):
    server.http.post(path, json=body).raise_for_status()
    budgets = [submit.thinking_budget for submit in server.engine.submitted]
    assert [(one.max_tokens, one.is_open) for one in budgets] == [(5, is_open)] * body.get("n", 1)
    assert not any(submit.grammar for submit in server.engine.submitted)


@pytest.mark.parametrize(
    "keys",
    [
        {"thinking": THINKING | {"type": "disabled"}},
        {"thinking": THINKING | {"budget_tokens": 10**30}},
        {"thinking": THINKING, "max_tokens": 5},
        {"thinking": {"type": "adaptive"}},
    ],
)
def test_a_budget_that_cannot_be_reached_is_not_sent(server, keys):
    server.http.post("/v1/messages", json={"messages": MESSAGES} | keys).raise_for_status()
    assert server.engine.submitted[0].thinking_budget is None


@pytest.mark.parametrize("strict", [None, False, True])
def test_only_a_strict_format_is_refused_for_what_no_grammar_has(server, strict):
    schema = {"type": "array", "uniqueItems": True, "items": {"pattern": "(?!a)"}}
    named = {"name": "tags", "schema": schema, "strict": strict}
    typed, chat = {"type": "json_schema"}, {"messages": MESSAGES}
    for path, body in [
        ("/v1/chat/completions", chat | {"response_format": typed | {"json_schema": named}}),
        ("/v1/responses", {"input": "Hi", "text": {"format": typed | named}}),
        ("/v1/messages", chat | {"output_config": {"format": typed | named}}),
    ]:
        response = server.http.post(path, json=body)
        assert response.status_code == (400 if strict else 200), response.text
        assert ("uniqueItems" in response.text.partition("cannot be used")[2]) == bool(strict)
