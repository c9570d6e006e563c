"""Responses and Messages, over an engine that says what each test tells it to."""

import dataclasses
import json

import anthropic
import openai
import pydantic
import pytest

from server.frontend import limits
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.options import ChatOptions
from server.http.protocols.messages import MessagesRequest
from server.http.protocols.responses import ResponsesRequest
from tests.support import speller
from tests.support.process import wait_for
from tests.support.scripted import CONTEXT_LENGTH, ScriptedServer, error_of

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
BODIES = {
    RESPONSES: {"input": HI, "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]},
    MESSAGES: {"messages": HI, "tools": [{"name": "f", "input_schema": SCHEMA}]},
}
EVENTS = {
    RESPONSES: pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent),
    MESSAGES: pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent),
}
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "%s"}}\n</tool_call>'
EVERYTHING = "<think>\nHm.\n</think>\n\nOne moment." + CALL % "Köln" + "\n" + CALL % "Oslo"


@pytest.fixture(scope="module")
def shared_server(byte_tokenizer):
    template = ChatTemplate(speller.TEMPLATE, "test", {})
    options = ChatOptions(reasoning_parser="qwen3")
    tokenizer = dataclasses.replace(byte_tokenizer, chat_template=template, chat_options=options)
    server = ScriptedServer(tokenizer)
    yield server
    server.close()


def post(server, path, **body):
    return server.http.post(path, json=BODIES[path] | body)


def stream(server, path, **body):
    """The events, each checked against the SDK's own type."""
    *frames, rest = post(server, path, stream=True, **body).text.split("\n\n")
    events = []
    for frame in frames:
        name, data = frame.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, rest) == (f"event: {event['type']}", "")
        if (path, event["type"]) != (MESSAGES, "error"):
            EVENTS[path].validate_python(event)
    return events


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(each) for each in value]
    if not isinstance(value, dict):
        return value
    unique = ("id", "call_id", "signature", "created_at")
    return {key: without_ids(each) for key, each in value.items() if key not in unique}


def anthropic_error(response, status):
    assert response.status_code == status, response.text
    body = response.json()
    assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    assert body["request_id"] == response.headers.get("request-id")
    return body["error"]


def test_a_response_is_the_same_whole_and_streamed(server):
    tokens = server.say(EVERYTHING)
    whole, events = post(server, RESPONSES).json(), stream(server, RESPONSES)
    openai.types.responses.Response.model_validate(whole)
    thought, message, *calls = whole["output"]
    assert [each["content"][0]["text"] for each in (thought, message)] == ["Hm.", "One moment."]
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Köln", "Oslo"]
    assert len({call["call_id"] for call in calls}) == 2
    assert 0 < whole["usage"]["output_tokens_details"]["reasoning_tokens"] < len(tokens)
    assert (whole["status"], whole["usage"]["output_tokens"]) == ("completed", len(tokens))

    final = events[-1]["response"]
    assert without_ids(final) == without_ids(whole)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    for item in final["output"]:
        deltas = [e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_a_message_is_the_same_whole_and_streamed(server):
    server.say(EVERYTHING)
    whole = post(server, MESSAGES).json()
    anthropic.types.Message.model_validate(whole)
    assert without_ids(whole["content"]) == [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "name": "f", "input": {"city": "Köln"}},
        {"type": "tool_use", "name": "f", "input": {"city": "Oslo"}},
    ]
    assert whole["stop_reason"] == "tool_use"
    assert stream(server, MESSAGES)[-1] == {"type": "message_stop"}
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
        client.messages.stream(model="any", max_tokens=999, **BODIES[MESSAGES]) as events,
    ):
        assembled = events.get_final_message()
    assert assembled.content[0].signature
    expected = anthropic.types.Message.model_validate(whole).model_dump(exclude_none=True)
    assert without_ids(assembled.model_dump(exclude_none=True)) == without_ids(expected)


@pytest.mark.parametrize(
    ("more", "limit"), [({}, 3), ({"max_output_tokens": None}, 3), ({"max_output_tokens": 5}, 5)]
)
def test_max_tokens_limits_a_response_without_max_output_tokens(server, more, limit):
    server.say("One moment.")
    reply = post(server, RESPONSES, max_tokens=3, **more).json()
    assert (reply["usage"]["output_tokens"], reply["max_output_tokens"]) == (limit, limit)


def test_a_call_that_is_cut_short_is_text_and_is_never_run(server):
    server.say(CALL % "Oslo")
    cut = (CALL % "Oslo").partition("lo")[0]
    whole = post(server, RESPONSES, max_output_tokens=len(cut)).json()
    last = stream(server, RESPONSES, max_output_tokens=len(cut))[-1]
    assert (last["type"], without_ids(last["response"])) == (
        "response.incomplete",
        without_ids(whole),
    )
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(each["status"], each["content"][0]["text"]) for each in whole["output"]] == [
        ("incomplete", cut)
    ]
    message = post(server, MESSAGES, max_tokens=len(cut)).json()
    assert (message["stop_reason"], message["content"][0]["text"]) == ("max_tokens", cut)


def test_why_a_message_stopped(server):
    def stop(**body):
        reply = server.http.post(MESSAGES, json={"messages": HI} | body).json()
        return reply["stop_reason"], reply["stop_sequence"]

    server.say("one two " * 9)
    assert stop() == ("end_turn", None)
    assert stop(stop_sequences=["tw"]) == ("stop_sequence", "tw")
    long = [{"role": "user", "content": "a" * (CONTEXT_LENGTH - 64)}]
    assert stop(messages=long, max_tokens=999) == ("model_context_window_exceeded", None)


def test_a_response_can_be_aborted_by_its_id(server):
    server.limit_steps(1)
    running = server.in_background(post, server, RESPONSES, rid="mine")
    wait_for(lambda: server.engine.running)
    server.http.post("/abort_request", json={"rid": "mine"})
    assert running.result().json()["status"] == "incomplete"


@pytest.mark.parametrize("fail_at", [0, 1])
def test_a_failure_ends_a_stream_so_that_the_sdks_raise(server, fail_at):
    server.engine.fail_at = fail_at
    kinds = [event["type"] for event in stream(server, RESPONSES)]
    assert (kinds[0], kinds[-2:]) == ("response.created", ["error", "response.failed"])
    with (
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
        pytest.raises(openai.APIError, match="not finite"),
    ):
        list(client.responses.create(model="any", input="Hi", stream=True))
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
        pytest.raises(anthropic.APIError, match="not finite"),
    ):
        list(client.messages.create(model="any", max_tokens=9, messages=HI, stream=True))


def test_counted_tokens_are_those_that_are_sent(server):
    body = BODIES[MESSAGES] | {"system": "Be brief.", "thinking": {"type": "adaptive"}}
    counted = server.http.post(COUNT, json=body).json()["input_tokens"]
    assert server.http.post(MESSAGES, json=body).json()["usage"]["input_tokens"] == counted
    assert len(server.engine.submitted[0].prompt) == counted


def test_a_final_assistant_message_is_continued(server):
    post(server, MESSAGES, messages=[*HI, {"role": "assistant", "content": "It is"}])
    assert server.tokenizer.decode(server.engine.submitted[0].prompt).endswith("|>It is")


def test_both_histories_become_the_same_chat():
    def text(kind, *texts):
        return [{"type": kind, "text": each, "unknown": 1} for each in texts]

    items = [
        {"role": "developer", "content": "Really."},
        {"type": "message", "role": "user", "content": text("input_text", "a", "b")},
        {"type": "reasoning", "id": "rs", "summary": [], "content": text("reasoning_text", "Hm")},
        {"role": "assistant", "status": "completed", "content": text("output_text", "c")},
        *({"type": "function_call", "call_id": i, "name": "f", "arguments": "{}"} for i in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "d"},
        {
            "type": "function_call_output",
            "call_id": "2",
            "output": text("input_text", "Error:", "e"),
        },
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        *HI,
    ]
    reply = [
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        *text("text", "c"),
        *({"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "12"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": text("text", "d")},
        {"type": "tool_result", "tool_use_id": "2", "content": "e", "is_error": True},
    ]
    messages = [
        {"role": "user", "content": text("text", "a", "b")},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": results + text("text", "Hi")},
    ]
    bodies = (
        (ResponsesRequest, {"instructions": "Be brief.", "input": items}, "{}"),
        (
            MessagesRequest,
            {"system": text("text", "Be brief.", "Really."), "messages": messages},
            {},
        ),
    )
    for schema, body, arguments in bodies:
        function = {"name": "f", "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in "12"]
        assert schema.model_validate(body).generation.prompt.messages == [
            {"role": "system", "content": "Be brief.\nReally."},
            {"role": "user", "content": "a\nb"},
            {"role": "assistant", "content": "c", "reasoning_content": "Hm", "tool_calls": calls},
            {"role": "tool", "content": "d", "tool_call_id": "1"},
            {"role": "tool", "content": "Error:\ne", "tool_call_id": "2"},
            *HI,
        ]


@pytest.mark.parametrize(
    ("path", "body", "thinks"),
    [
        (RESPONSES, {}, False),
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (RESPONSES, {"reasoning": {"effort": "high", "summary": "auto"}}, True),
        (MESSAGES, {}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
    ],
)
def test_the_templates_switch(server, path, body, thinks):
    post(server, path, **body)
    assert ("<|think_" in server.tokenizer.decode(server.engine.submitted[0].prompt)) == thinks


@pytest.mark.parametrize("path", BODIES)
def test_sampling_keys_count_and_unknown_ones_do_not(server, path):
    unknown = {"store": True, "prompt_cache_key": "a", "metadata": {"user_id": "b"}, "new": [1]}
    assert post(server, path, temperature=0.5, top_k=3, stop="", **unknown).is_success
    sampling = server.engine.submitted[0].sampling
    assert (sampling.temperature, sampling.top_k) == (0.5, 3)


def user(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}, {"type": "functon"}]}, "tools[1]"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": user({"type": "input_image", "image_url": "x"})}, "input"),
        ({"input": user({"type": "input_image", "file_id": "x"})}, "input[0].content[0].file_id"),
        ({"input": user({"type": "input_file", "file_data": "x"})}, "input[0].content[0]"),
        ({"input": [{"type": "reasoning"}]}, "input"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_responses_refuses_what_would_change_the_answer(server, body, param):
    assert error_of(post(server, RESPONSES, **body), 400)["param"] == param


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"messages": user({"type": "image", "source": {}})}, "content[0].source: This"),
        ({"messages": user({"type": "image", "source": {"type": "url", "url": "x"}})}, "only text"),
        ({"messages": user({"type": "text", "text": 1})}, "messages[0].content[0].text: "),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]: This"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"tool_choice": {"type": "tool"}}, "name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages_refuses_what_would_change_the_answer(server, body, said):
    error = anthropic_error(post(server, MESSAGES, **body), 400)
    assert (error["type"], said in error["message"]) == ("invalid_request_error", True), error


@pytest.mark.parametrize("depth", [300, 900, 960, 990, 3000])
def test_deep_nesting_is_no_server_error(server, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    for path, rest in (
        (RESPONSES, '"input": "a", "metadata": %s'),
        (RESPONSES, '"input": "a", "tools": [{"type": "function", "name": "f", "parameters": %s}]'),
        (MESSAGES, f'"messages": {json.dumps(HI)}, "tools": [{{"name": "f", "input_schema": %s}}]'),
    ):
        assert server.http.post(path, content=f"{{{rest % deep}}}").status_code in (200, 400)


def test_errors_from_before_the_route_have_anthropics_shape(start, monkeypatch):
    server = start(api_key="secret")
    monkeypatch.setattr(limits, "BODY_BYTES", 100)

    def kind(status, path=MESSAGES, method="POST", headers=None, **body):
        headers = {"x-api-key": "secret"} | (headers or {})
        response = server.http.request(method, path, json={"messages": HI} | body, headers=headers)
        return anthropic_error(response, status)["type"]

    assert kind(401, COUNT, headers={"x-api-key": "wrong"}) == "authentication_error"
    assert kind(404, f"{MESSAGES}/batches") == "not_found_error"
    assert kind(405, method="PUT") == "invalid_request_error"
    assert kind(413, system="a" * 100) == "request_too_large"
    assert kind(431, f"{MESSAGES}?beta=true", headers={"a": "a" * 2**16}) == "invalid_request_error"
    server.call(server.lifecycle.become, "sleeping")
    assert kind(503, stream=True) == "overloaded_error"
    server.call(server.drain)
    assert kind(503) == "overloaded_error"


def test_first_requests_that_come_together_all_find_their_routes(start):
    server = start()
    bodies = [(RESPONSES, {"input": HI}), (MESSAGES, {"messages": HI})] * 3
    first = [server.in_background(server.http.post, path, json=body) for path, body in bodies]
    assert all(each.result().is_success for each in first)
    assert {RESPONSES, MESSAGES, COUNT} <= server.http.get("/openapi.json").json()["paths"].keys()
